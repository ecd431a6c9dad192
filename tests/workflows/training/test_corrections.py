"""Points that were corrected in a GIS, as labels."""

import geopandas as gpd
import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine

import countgeo
from countgeo.inputs.options import Inputs
from tests.support import (
    CRS,
    TRANSFORM,
    discs,
    noise,
    read_layer,
    scatter,
    write_fields,
    write_raster,
)

FIELD = shapely.box(0, 0, 192, 384)


@pytest.fixture(autouse=True)
def flights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["may.tif", "june.tif"]):
        write_raster(name, discs(384, 576, scatter(384, 576, seed=seed)))
    write_fields("fields.gpkg", [FIELD])


def add_point(col, row, **columns):
    """As QGIS does: the columns that are not filled in stay NULL."""
    point = gpd.GeoDataFrame(columns or None, geometry=[shapely.Point(TRANSFORM @ (col, row))])
    pyogrio.write_dataframe(point.set_crs(CRS), "counts.gpkg", layer="points", append=True)


def test_corrected_points_go_straight_back_to_train(disc_model):
    countgeo.infer("may.tif", model=disc_model, fields="fields.gpkg")
    [found] = read_layer("counts.gpkg", "counts").point_count
    add_point(1.5, 2.5)
    [labelled] = Inputs().open_labelled("may.tif", "counts.gpkg")
    assert labelled.count == found + 1
    assert np.isclose(labelled.dots, [1.5, 2.5]).all(axis=1).any()
    assert (labelled.region ^ FIELD).area < 1  # Ground that was skipped is not taken as empty.

    tuned = countgeo.train("may.tif", "counts.gpkg", init=disc_model, steps=2, device="cpu")
    assert tuned.validation.points.f > 0.8


def test_each_flight_gets_its_own_points(disc_model):
    scenes = ["june.tif", "may.tif"]
    countgeo.infer(scenes, model=disc_model, overlap="separate")
    june, may = read_layer("counts.gpkg", "counts").point_count
    add_point(1.5, 2.5, scene=["may.tif"])
    assert [item.count for item in Inputs().open_labelled(scenes, "counts.gpkg")] == [june, may + 1]
    regions = write_fields("checked.gpkg", [FIELD])
    [checked] = Inputs(regions=regions).open_labelled("may.tif", "counts.gpkg")
    assert checked.region.area == pytest.approx(FIELD.area)

    add_point(5, 5)
    with pytest.raises(countgeo.InputError, match=r"lies on 2\. Fill in the scene column"):
        Inputs().open_labelled(scenes, "counts.gpkg")


def test_shared_ground_is_labelled_on_the_scene_that_won_it(lively_model):
    write_raster("a.tif", noise(96, 160))
    write_raster("b.tif", noise(96, 160, seed=1), TRANSFORM @ Affine.translation(96, 0))
    result = countgeo.infer(["a.tif", "b.tif"], model=lively_model)
    labelled = Inputs().open_labelled(["a.tif", "b.tif"], result.out)
    assert [item.region.area for item in labelled] == pytest.approx([96 * 96, 96 * 160])
    assert labelled[0].dots[:, 0].max() < 96


def test_a_point_finds_its_group_by_its_scene(lively_model):
    scenes = [write_raster(f"{name}.tif", noise(64, 64)) for name in "ab"]
    countgeo.infer(scenes, model=lively_model, group_by="^[ab]")
    a, b = read_layer("counts.gpkg", "counts").point_count
    add_point(1.5, 2.5, scene=["b.tif"])
    assert [item.count for item in Inputs().open_labelled(scenes, "counts.gpkg")] == [a, b + 1]


def test_an_output_without_points_or_of_other_scenes_is_refused(disc_model):
    countgeo.infer("may.tif", model=disc_model)
    with pytest.raises(countgeo.InputError, match="counted no area on any of the images"):
        Inputs().open_labelled("june.tif", "counts.gpkg")
    countgeo.infer("may.tif", model=disc_model, points=False, overwrite=True)
    with pytest.raises(countgeo.InputError, match="without --no-points"):
        Inputs().open_labelled("may.tif", "counts.gpkg")
