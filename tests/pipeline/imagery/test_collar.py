"""Unmarked fill around a map's imagery is no-data. Roofs, shadows and skies are not."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from scipy import ndimage

from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery import reader
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.imagery.scene import SceneOptions, open_scene
from tests.support import TRANSFORM, noise, write_raster

HEIGHT, WIDTH = 603, 701
FRAME = Box(0, 0, WIDTH, HEIGHT)
PIXELS = noise(HEIGHT, WIDTH) // 2 + 60
ROW, COL = np.indices((HEIGHT, WIDTH))
X, Y = COL - WIDTH / 2, ROW - HEIGHT / 2


def rotated(degrees, half_width, half_height):
    along, across = Affine.rotation(degrees) @ (X, Y)
    return (np.abs(along) < half_width) & (np.abs(across) < half_height)


FOOTPRINTS = {
    "one side": COL < 443,
    "rotated": rotated(25, 280, 200),
    "slightly rotated": rotated(1, 345, 295),
    "thin frame": rotated(0, 347, 298),
    "ragged": np.hypot(X, Y) < 290 + 35 * np.sin(13 * np.arctan2(Y, X)),
    "bay": ~((np.abs(X) < 100) & (ROW < 90)),
    "hooked bay": ~(
        ((np.abs(X) < 100) & (ROW < 90)) | ((np.abs(Y + 222) < 10) & (X > 0) & (X < 300))
    ),
    "stripe": np.abs(COL - 100) > 12,
}


def with_collar(inside, fill, pixels=PIXELS):
    """It also has a roof and a shadow of the same colour, one across the corner of four blocks."""
    pixels = np.where(inside, pixels, fill).astype(pixels.dtype)
    pixels[:, 226:300, 226:316] = pixels[:, 330:370, 340:400] = fill
    return pixels


def valid_in(path, side=None, **options):
    scene = open_scene(str(path), SceneOptions(**options))
    reader._collars.cache_clear()
    valid = np.zeros(FRAME.shape, bool)
    for box in FRAME.split(side)[::-1] if side else [FRAME]:
        valid[box.within(FRAME)] = read_window(scene, box)[1]
    return valid


@pytest.fixture
def tif(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_a_collar_of_any_outline_in_any_window(tif, footprint, fill):
    inside = FOOTPRINTS[footprint]
    whole = valid_in(write_raster(tif, with_collar(inside, fill), tiled=True))
    assert whole[inside].all()
    assert whole[~inside].sum() <= 10  # The tip of a sliver.
    assert np.array_equal(valid_in(tif, 77), whole)


@pytest.mark.parametrize(
    ("dtype", "gain", "fill", "options"),
    [
        ("uint16", 257, 65535, {}),
        ("uint16", 16, 0, {"value_range": (0, 4095)}),
        ("uint16", 16, 4095, {"value_range": (0, 4095)}),
        ("float32", 1 / 255, 1, {"value_range": (0, 1)}),
    ],
)
def test_deeper_data(tif, dtype, gain, fill, options):
    inside = FOOTPRINTS["rotated"]
    write_raster(tif, with_collar(inside, fill, PIXELS.astype(dtype) * gain))
    assert np.array_equal(valid_in(tif, **options), inside)


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize("marking", ["alpha", "mask", "nodata"])
def test_a_collar_that_the_files_own_marking_misses(tif, marking, fill):
    inside = FOOTPRINTS["rotated"]
    pixels = with_collar(inside, fill)
    if marking == "alpha":
        pixels = np.concatenate([pixels, np.full_like(pixels[:1], 255)])
    write_raster(tif, pixels, nodata=255 - fill if marking == "nodata" else None)
    if marking == "mask":
        with rasterio.open(tif, "r+") as file:
            file.write_mask(True)
    assert np.array_equal(valid_in(tif), inside)


def test_a_collar_inside_marked_no_data(tif):
    inside = rotated(0, 200, 150)
    write_raster(tif, with_collar(inside, 255) * rotated(10, 290, 240), nodata=0)
    assert np.array_equal(valid_in(tif, 200), inside)


@pytest.mark.parametrize("fill", [0, 255])
def test_a_collar_with_jpeg_noise(tif, fill):
    inside = FOOTPRINTS["rotated"]
    pixels = with_collar(inside, fill, ndimage.uniform_filter(PIXELS, (1, 3, 3)))
    write_raster(tif, pixels, compress="jpeg", photometric="ycbcr", tiled=True)
    valid = valid_in(tif)
    assert valid[inside].all()
    assert valid.mean() == pytest.approx(inside.mean(), abs=0.01)
    assert np.array_equal(valid_in(tif, 150), valid)

    write_raster(tif, with_collar(inside, fill) ^ (noise(HEIGHT, WIDTH) % 6))
    assert np.array_equal(valid_in(tif), inside)


@pytest.mark.parametrize("fill", [0, 255])
def test_a_roof_or_shadow_that_the_edge_or_a_mask_cuts(tif, fill):
    pixels = with_collar(True, fill)
    pixels[:, 400:480, :70] = fill
    pixels[:, 200:400, 280:300] = 7
    assert np.array_equal(valid_in(write_raster(tif, pixels, nodata=7)), pixels[0] != 7)


def test_dark_water_is_imagery(tif):
    water = np.where(COL < 300, PIXELS % 8 + 3, PIXELS)
    assert valid_in(write_raster(tif, water)).all()


@pytest.mark.parametrize(
    ("dtype", "bands", "background"),
    [("uint8", 3, PIXELS % 4), ("uint8", 3, 255), ("uint8", 1, 0), ("float32", 1, 0)],
    ids=["night", "snow", "thermal", "canopy height"],
)
def test_a_background_with_objects_on_it_is_imagery(tif, dtype, bands, background):
    objects = np.hypot(ROW % 150 - 60, COL % 150 - 60) < 9
    pixels = np.where(objects, PIXELS, background)[:bands].astype(dtype)
    assert valid_in(write_raster(tif, pixels), 300).all()


def test_a_collar_with_stray_fragments_of_imagery(tif):
    inside = FOOTPRINTS["one side"] | ((ROW < 200) & (COL % 200 > 190) & (ROW % 40 > 30))
    assert np.array_equal(valid_in(write_raster(tif, with_collar(inside, 255))), inside)


def test_a_wide_collar_is_not_read_twice(tif, monkeypatch):
    pixels = np.full((1, 1024, 4096), 255, "uint8")
    scene = open_scene(str(write_raster(tif, pixels, tiled=True)))
    read_window(scene, Box(0, 0, 64, 64))
    stored, boxes = reader._stored, []
    monkeypatch.setattr(reader, "_stored", lambda s, box: boxes.append(box) or stored(s, box))
    assert not read_window(scene, Box(1024, 0, 3072, 1024))[1].any()
    assert sum(box.area for box in boxes[1:]) < boxes[0].area / 4


def test_a_photograph_with_a_white_sky(tif):
    write_raster(tif, with_collar(ROW > 200, 255), None, None)
    assert valid_in(tif).all()
    assert valid_in(tif, resolution=0.5).all()


def test_a_missing_tile_in_a_merged_mosaic(tif):
    inside = ~rotated(0, 128, 128)
    assert np.array_equal(valid_in(write_raster(tif, PIXELS * inside), 100), inside)


def test_a_small_gap_between_the_sources_of_a_vrt_is_not_a_shadow(tif):
    write_raster(tif, with_collar(True, 0))
    rectangle = 'xOff="{}" yOff="{}" xSize="{}" ySize="{}"'.format
    parts = [(0, 0, 701, 50), (0, 50, 50, 40), (90, 50, 611, 40), (0, 90, 701, 513)]
    sources = "".join(
        f"<SimpleSource><SourceFilename>{tif}</SourceFilename><SrcRect {rectangle(*part)}/>"
        f"<DstRect {rectangle(*part)}/></SimpleSource>"
        for part in parts
    )
    tif.with_suffix(".vrt").write_text(
        f'<VRTDataset rasterXSize="{WIDTH}" rasterYSize="{HEIGHT}">'
        f"<GeoTransform>{str(TRANSFORM.to_gdal())[1:-1]}</GeoTransform>"
        f'<VRTRasterBand dataType="Byte" band="1">{sources}</VRTRasterBand></VRTDataset>'
    )
    expected = np.ones(FRAME.shape, bool)
    expected[50:90, 50:90] = False
    assert np.array_equal(valid_in(tif.with_suffix(".vrt")), expected)


def test_a_window_with_only_a_roof_in_it_is_read_once(tif, monkeypatch):
    scene = open_scene(str(write_raster(tif, with_collar(True, 255))))
    stored, boxes = reader._stored, []
    monkeypatch.setattr(reader, "_stored", lambda s, box: boxes.append(box) or stored(s, box))
    assert read_window(scene, Box(100, 100, 500, 500))[1].all()
    assert len(boxes) == 1
