"""Imagery that is dotted only in places."""

import numpy as np
import pytest
import shapely
from affine import Affine

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import read_regions
from countgeo_pipeline.geometry.shapes import transform_shapes, transform_xy
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.synthetic import draw_trial
from tests.pipeline.labels.support import load
from tests.support import (
    TRANSFORM,
    discs,
    elsewhere,
    scatter,
    write_dots,
    write_fields,
    write_raster,
)

QUESTION = r"has no labels.*--regions.*--unlabelled unknown.*--unlabelled empty"
PARTS = {
    "left 40%": lambda xy: xy[:, 0] < 0.4,
    "left 60%": lambda xy: xy[:, 0] < 0.6,
    "corner": lambda xy: (xy < 0.5).all(axis=1),
}


def images(folder, count, side, dotted, drawn=lambda xy: xy[:, 0] >= 0, share=0.8):
    """Images of discs. The functions choose among positions, given as fractions of the side."""
    scenes = []
    for at in range(count):
        dots = scatter(side, side, share=share, seed=at)
        pixels = discs(side, side, dots[drawn(dots / side)], seed=at)
        scenes.append(open_scene(str(write_raster(folder / f"{at}.tif", pixels, elsewhere(at)))))
        write_dots(folder / f"{at}.geojson", dots[dotted(dots / side)], elsewhere(at))
    return scenes


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(("count", "side"), [(1, 256), (1, 1000), (5, 288), (8, 144)])
def test_partly_dotted_images(tmp_path, part, count, side):
    scenes = images(tmp_path, count, side, PARTS[part])
    with pytest.raises(InputError, match=QUESTION):
        load(scenes, None)
    assert {area.region.area for area in load(scenes, None, unlabelled="empty")} == {side**2}
    assert all(
        area.region.bounds[2] < 0.7 * side for area in load(scenes, None, unlabelled="unknown")
    )


def test_photographs_that_are_half_bare(tmp_path):
    scenes = images(tmp_path, 5, 288, PARTS["left 40%"], drawn=PARTS["left 40%"])
    assert [area.region.area for area in load(scenes, None)] == [288**2] * 5


def test_images_that_are_listed_as_empty_but_hold_objects(tmp_path):
    scenes = images(tmp_path, 5, 192, lambda xy: xy[:, 0] >= 0)
    for at in (1, 3):
        (tmp_path / f"{at}.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    with pytest.raises(InputError, match="looks as if it holds objects"):
        load(scenes, None)
    assert len(load(scenes, None, unlabelled="unknown")) == 3


def test_no_data_needs_no_dots(tmp_path):
    dots = scatter(400, 120, share=0.9)
    pixels = discs(400, 400, dots)
    pixels[:, :, 120:] = 0
    scene = open_scene(str(write_raster(tmp_path / "a.tif", pixels, nodata=0)))
    assert load([scene], write_dots(tmp_path / "a.gpkg", dots))[0].count == len(dots)


def test_dots_that_end_inside_a_tile_of_a_mosaic(tmp_path):
    dots, scenes = scatter(192, 5 * 192, share=0.9), []
    for at, pixels in enumerate(np.split(discs(192, 5 * 192, dots), 5, axis=2)):
        corner = TRANSFORM @ Affine.translation(192 * at, 0)
        scenes.append(open_scene(str(write_raster(tmp_path / f"{at}.tif", pixels, corner))))
    path = write_dots(tmp_path / "dots.gpkg", dots[dots[:, 0] < 3.5 * 192])
    assert load(scenes, path, unlabelled="unknown")[-1].region.bounds[2] < 110


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """A scene, and its plots and plants in pixels."""
    drawn = draw_trial(2, 5, seed=0)
    path = write_raster(tmp_path_factory.mktemp("trial") / "a.tif", drawn.pixels)
    plots = transform_shapes(~drawn.transform, drawn.plots)
    return open_scene(str(path)), plots, transform_xy(~drawn.transform, drawn.plants)


@pytest.mark.parametrize("dotted", [3, 5, 7])
def test_some_plots_of_a_trial(tmp_path, trial, dotted):
    scene, plots, plants = trial
    chosen = shapely.union_all(np.random.default_rng(0).permutation(plots)[:dotted])
    path = write_dots(tmp_path / "dots.gpkg", plants[shapely.contains_xy(chosen, plants)])
    regions = read_regions(write_fields(tmp_path / "plots.gpkg", plots))
    with pytest.raises(InputError, match=QUESTION):
        load([scene], path)
    with pytest.raises(InputError, match=f"{10 - dotted} of the 10 regions"):
        load([scene], path, regions)
    assert load([scene], path, regions, unlabelled="unknown")[0].region.area == pytest.approx(
        chosen.area
    )
    (around,) = load([scene], path, unlabelled="unknown")
    assert shapely.contains_xy(around.region, plants).sum() == around.count


def test_a_whole_trial_with_its_alleys(tmp_path, trial):
    scene, _, plants = trial
    assert load([scene], write_dots(tmp_path / "dots.gpkg", plants))[0].region.equals(scene.frame)


def test_a_whole_trial_with_wide_alleys_and_a_border(tmp_path):
    plot = scatter(96, 96, spacing=12, share=0.95)
    dots = np.vstack([plot + 176 * np.array(at) + 80 for at in np.ndindex(5, 5)])
    scene = open_scene(str(write_raster(tmp_path / "a.tif", discs(960, 960, dots))))
    assert load([scene], write_dots(tmp_path / "a.gpkg", dots))[0].region.equals(scene.frame)


@pytest.mark.parametrize("count", [1, 3])
def test_a_few_small_images_that_are_half_bare(tmp_path, count):
    scenes = images(tmp_path, count, 288, PARTS["left 40%"], drawn=PARTS["left 40%"])
    assert [area.region.area for area in load(scenes, None)] == [288**2] * count


def test_a_mosaic_with_a_wide_gap_is_asked_about_however_that_looks(tmp_path):
    scenes = images(tmp_path, 1, 600, PARTS["left 40%"], drawn=PARTS["left 40%"])
    with pytest.raises(InputError, match=QUESTION):
        load(scenes, None)


def test_the_dotted_part_keeps_its_empty_areas(tmp_path):
    scenes = images(tmp_path, 1, 1000, PARTS["left 40%"], share=0.15)
    (kept,) = load(scenes, None, unlabelled="unknown")
    assert 0.3 < kept.region.area / 1000**2 < 0.42


def test_a_field_that_is_dotted_in_part(tmp_path):
    scenes = images(tmp_path, 1, 500, PARTS["left 40%"])
    fields = read_regions(write_fields(tmp_path / "f.gpkg", [shapely.box(0, 0, 500, 400)]))
    with pytest.raises(InputError, match=QUESTION):
        load(scenes, None, fields=fields)
    assert load(scenes, None, fields=fields, unlabelled="unknown")[0].region.bounds[2] < 220
    narrow = read_regions(write_fields(tmp_path / "n.gpkg", [shapely.box(0, 0, 200, 400)]))
    assert load(scenes, None, fields=narrow)[0].region.area == pytest.approx(200 * 400)
