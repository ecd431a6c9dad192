import pickle

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from pyproj import CRS as Projection

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.crs import areas_m2
from countgeo_pipeline.imagery.scene import SceneOptions, open_scene
from tests.support import CRS, TRANSFORM, noise, write_raster

FOOT = 1200 / 3937


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        (CRS, TRANSFORM),
        (CRS, TRANSFORM @ Affine.rotation(40)),
        (CRS, TRANSFORM @ Affine.scale(1, -1)),
        (f"{CRS}+5773", TRANSFORM),
        ("EPSG:2229", Affine(0.5 / FOOT, 0, 6_500_000, 0, -0.5 / FOOT, 1_850_000)),
        ("EPSG:3857", Affine(1, 0, 0, 0, -1, 8_399_738)),
        ("EPSG:4326", Affine(0.5 / 55_800, 0, 10, 0, -0.5 / 111_412, 60)),
    ],
    ids=["utm", "rotated", "south-up", "vertical part", "feet", "web mercator", "degrees"],
)
def test_resolution_and_area_are_on_the_ground(tmp_path, crs, transform):
    scene = open_scene(str(write_raster(tmp_path / "a.tif", noise(20, 20), transform, crs)))
    assert scene.pixel_m == pytest.approx((0.5, 0.5), rel=0.011)
    area_m2 = areas_m2(np.array([scene.footprint(scene.crs)]), scene.crs)
    assert area_m2 == pytest.approx([100], rel=0.005)


@pytest.mark.parametrize(("driver", "name"), [("PNG", "a.png"), ("JPEG", "a.jpg")])
def test_a_world_file_takes_its_crs_from_the_option_or_a_prj(tmp_path, driver, name):
    path = str(write_raster(tmp_path / name, noise(20, 20), driver=driver, worldfile=True))
    (tmp_path / f"{name}.aux.xml").unlink()
    assert (open_scene(path).transform, open_scene(path).crs) == (TRANSFORM, None)
    assert open_scene(path, SceneOptions(scene_crs=CRS)).crs == CRS
    (tmp_path / "a.prj").write_text(Projection(CRS).to_wkt("WKT1_ESRI"))
    assert open_scene(path).crs == CRS


def test_a_plain_image_lies_where_qgis_draws_it(tmp_path):
    path = str(write_raster(tmp_path / "a.png", noise(20, 30), None, None, "PNG"))
    assert open_scene(path).footprint(None).bounds == (0, -20, 30, 0)
    assert open_scene(path).resolution_m is None
    assert open_scene(path, SceneOptions(resolution=0.15)).resolution_m == 0.15


@pytest.mark.parametrize(
    ("name", "date"),
    [
        ("f_2024-06-01.tif", "2024-06-01"),
        ("20240601_a.tif", "2024-06-01"),
        ("5202406011.tif", None),
    ],
)
def test_the_date_in_a_name(tmp_path, monkeypatch, name, date):
    monkeypatch.chdir(tmp_path)
    assert open_scene(write_raster(name, noise(4, 4))).date == date


def test_the_version_follows_a_mask_file(tmp_path):
    path = str(write_raster(tmp_path / "a.tif", noise(20, 20)))
    before = open_scene(path)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as file:
        file.write_mask(np.eye(20, dtype=bool))
    after = open_scene(path)
    assert after.bands.has_mask
    assert pickle.loads(pickle.dumps(after)) == after != before


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"value_range": (9, 1)}, "--value-range"),
        ({"value_range": (0, np.inf)}, "--value-range"),
        ({"resolution": 0}, "--resolution"),
        ({"scene_crs": "utm"}, "not a CRS"),
    ],
)
def test_impossible_options(options, named):
    with pytest.raises(InputError, match=named):
        SceneOptions(**options)


def test_metres_that_claim_to_be_degrees(tmp_path):
    path = write_raster(tmp_path / "a.tif", noise(4, 4), crs="EPSG:4326")
    with pytest.raises(InputError, match=r"a\.tif has coordinates that its CRS"):
        open_scene(str(path))


def test_a_given_crs_replaces_a_local_one(tmp_path):
    path = write_raster(tmp_path / "a.tif", noise(4, 4), crs='LOCAL_CS["site",UNIT["metre",1]]')
    assert open_scene(str(path)).crs is None
    assert open_scene(str(path), SceneOptions(scene_crs=CRS)).crs == CRS


def test_the_version_follows_nested_sources(tmp_path):
    inner, outer = tmp_path / "in.vrt", tmp_path / "out.vrt"
    rasterio.shutil.copy(write_raster(tmp_path / "a.tif", noise(20, 20)), inner, driver="VRT")
    outer.write_text(inner.read_text().replace("a.tif", "in.vrt"))
    before = open_scene(str(outer))
    assert open_scene(str(outer)) == before
    write_raster(tmp_path / "a.tif", noise(20, 20, seed=1), compress="lzw")
    assert open_scene(str(outer)) != before


def test_side_files_matter_only_where_they_change_the_pixels(tmp_path):
    path = str(write_raster(tmp_path / "a.tif", noise(20, 20, 1)))
    before = open_scene(path)
    write_raster(tmp_path / "a.tif.ovr", noise(10, 10, 1))
    with rasterio.open(path) as file:
        file.stats()
    assert open_scene(path) == before

    scenes = {before}
    band = '<PAMRasterBand band="1">{}</PAMRasterBand>'.format
    for value in (1, 2):
        entry = f'<Entry c1="{value}" c2="0" c3="0" c4="255"/>'
        for setting in (
            band(f"<ColorInterp>Palette</ColorInterp><ColorTable>{entry}</ColorTable>"),
            band(f"<NoDataValue>{value}</NoDataValue>"),
            f'<Metadata><MDI key="NODATA_VALUES">{value}</MDI></Metadata>',
        ):
            (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{setting}</PAMDataset>")
            scenes.add(open_scene(path))
    assert len(scenes) == 7
