"""A model is never shown a mask, a blank or a height in place of the band that it learned."""

import msgspec
import numpy as np
import pytest
import rasterio
from scipy.ndimage import gaussian_filter

from countgeo.errors import InputError
from countgeo.inputs import band_check
from countgeo.inputs.compatibility import check_training_scenes
from countgeo.inputs.options import Inputs
from countgeo_models.card import Imagery
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.reader import read_window
from tests.support import write_dots, write_raster

SIDE = 160
RGB_MODEL = Imagery((115.0,) * 3, (40.0,) * 3, 193, True, False, 0.5, True)
NIR_ONLY_MODEL = msgspec.structs.replace(RGB_MODEL, mean=(115.0,) * 4, spread=(40.0,) * 4)
NIR_MODEL = msgspec.structs.replace(NIR_ONLY_MODEL, takes_rgb=True)


def texture(sigma, seed):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE)), sigma)
    return values / values.std()


PLANTS = texture(2, 9)
RGB = np.array(
    [115 + 25 * texture(1, 0) - 12 * PLANTS + 6 * texture(1, seed) for seed in (1, 2, 3)]
)
RGB = RGB.clip(20, 235).round()
NIR = (115 + 25 * texture(1, 0) + 15 * PLANTS + 10 * texture(1, 4)).clip(20, 235).round()
HEIGHT = (PLANTS * 6).clip(0).round()
INSIDE = np.indices((SIDE, SIDE)).sum(axis=0) < 250


@pytest.fixture
def write(tmp_path):
    def stack(band, at=3, dtype="uint8", rest=RGB, described=None, unit=None, **profile):
        pixels = np.insert(rest, at, band, axis=0).astype(dtype)
        path = write_raster(tmp_path / "a.tif", pixels, **{"photometric": "minisblack", **profile})
        with rasterio.open(path, "r+") as file:
            file.set_band_description(at + 1, described or "")
            file.set_band_unit(at + 1, unit or "")
        return path

    return stack


def read(path, imagery=NIR_MODEL, **options):
    (scene,), _, _ = Inputs(value_range=(0, 255), **options).open_for(imagery, path)
    return read_window(scene, Box(0, 0, SIDE, SIDE))


def assert_reads(path, expected, inside=True, imagery=NIR_MODEL, **options):
    pixels, valid = read(path, imagery, **options)
    assert np.array_equal(valid, np.broadcast_to(inside, valid.shape))
    np.testing.assert_allclose(pixels[:, valid], np.array(expected)[:, valid], atol=1e-3)


@pytest.mark.parametrize("described", [None, "dataMask"])
@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize(
    ("dtype", "opaque", "clear"),
    [("uint8", 1, 0), ("uint8", 255, 0), ("uint16", 65535, 0), ("float32", 1, np.nan)],
)
def test_a_mask_masks(write, dtype, opaque, clear, at, described):
    for inside in (INSIDE, True):
        path = write(np.where(inside, opaque, clear), at, dtype, described=described)
        assert_reads(path, [*RGB, RGB[1]], inside)
        assert_reads(path, RGB, inside, RGB_MODEL)


def test_a_mask_beside_near_infrared_and_alpha(write):
    rest = np.array([*RGB, NIR, np.full_like(NIR, 255)])
    assert_reads(write(INSIDE, 5, rest=rest), [*RGB, NIR], INSIDE)


@pytest.mark.parametrize(
    ("band", "metadata", "note"),
    [
        (0, {}, "is blank"),
        (0, {"described": "NIR"}, "is blank"),
        (np.nan, {"dtype": "float32"}, "is blank"),
        (-9999, {"dtype": "int16", "nodata": -9999}, "is blank"),
        (128, {}, "is constant"),
        (RGB[0], {}, "is a copy of band 1"),
        (HEIGHT, {"described": "nDSM"}, "is described as nDSM"),
        (NIR, {"described": "canopy_height", "at": 0}, "is described as canopy_height"),
        (NIR, {"described": "NDVI"}, "is described as NDVI"),
        (~INSIDE, {"described": "cloud mask"}, "is described as cloud mask"),
        (NIR, {"unit": "metre"}, "has the unit metre"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_band_that_holds_no_imagery_is_left_out(write, tmp_path, caplog, band, metadata, note):
    path = write(band, **metadata)
    assert_reads(path, [*RGB, RGB[1]])
    assert note in caplog.text
    assert_reads(path, RGB, imagery=RGB_MODEL)
    with pytest.raises(InputError, match=rf"{note}.*--bands"):
        read(path, NIR_ONLY_MODEL)
    (area,) = Inputs().open_labelled(path, write_dots(tmp_path / "a.gpkg", [9, 9]))
    assert area.scene.bands.count == 3


@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
@pytest.mark.parametrize(
    "band",
    [
        HEIGHT,
        HEIGHT + 100,
        (HEIGHT * 12).clip(0, 255),
        (120 + 35 * texture(8, 5)).round(),
        (120 + 35 * texture(1, 5)).clip(1, 255).round(),
        RGB.mean(axis=0).round(),
        (255 * NIR / (NIR + RGB[0]) - 0.2 * (RGB[0] - 115)).round(),
    ],
    ids=["canopy", "surface", "stretched", "terrain", "unrelated", "grey", "index"],
)
def test_an_undescribed_band_that_is_not_near_infrared(write, caplog, band, photometric):
    path = write(band, photometric=photometric)
    assert_reads(path, [*RGB, RGB[1]])
    assert "band 4 is unlike the model's band 4" in caplog.text
    for imagery in (NIR_ONLY_MODEL, RGB_MODEL):
        with pytest.raises(InputError, match="--bands"):
            read(path, imagery)


@pytest.mark.parametrize("band", [0, HEIGHT], ids=["blank", "height"])
def test_such_a_band_in_the_place_of_a_colour_is_refused(write, band):
    with pytest.raises(InputError, match=r"band 1 is .*--bands"):
        read(write(band, at=0))


@pytest.mark.parametrize("band", [0, INSIDE, HEIGHT], ids=["blank", "mask", "height"])
def test_the_users_bands_always_win(write, caplog, band):
    path = write(band, described="mask")
    assert_reads(path, [*RGB, band + 0 * NIR], bands=(1, 2, 3, 4))
    assert not caplog.text


def test_a_blank_band_with_a_white_collar_is_not_a_mask(write):
    path = write(255 * ~INSIDE, rest=np.where(INSIDE, RGB, 255))
    assert_reads(path, [*RGB, RGB[1]], INSIDE)


def test_a_blank_band_that_is_tagged_as_alpha(write, caplog):
    path = write(0, photometric="rgb", alpha="yes")
    assert not read(path)[1].any()
    assert "hides the whole scene. If it is only blank, pass --bands" in caplog.text
    assert_reads(path, [*RGB, RGB[1]], bands=(1, 2, 3))


def test_a_model_that_learned_height_takes_height_and_not_near_infrared(write):
    imagery = msgspec.structs.replace(NIR_MODEL, mean=(115, 115, 115, 3), spread=(40, 40, 40, 4))
    assert_reads(write(HEIGHT), [*RGB, HEIGHT], imagery=imagery)
    assert_reads(write(NIR), [*RGB, RGB[1]], imagery=imagery)


@pytest.mark.parametrize("value", [0, 255])
def test_a_constant_band_among_three_is_refused_unless_it_was_learned(write, value):
    path = write(value, at=2, rest=RGB[:2])
    for imagery in (RGB_MODEL, NIR_MODEL):
        with pytest.raises(InputError, match=r"band 3 is unlike.*--bands 1,2,3"):
            read(path, imagery)
    expected = [*RGB[:2], value + 0 * NIR]
    assert_reads(path, expected, imagery=RGB_MODEL, bands=(1, 2, 3))
    assert_reads(path, expected, imagery=msgspec.structs.replace(RGB_MODEL, mean=(115, 115, value)))


def test_a_multispectral_model_takes_its_red_edge_and_thermal_bands(write):
    bands = [*RGB, (RGB[0] + NIR) // 2, NIR, (120 + 35 * texture(8, 5)).round()]
    imagery = msgspec.structs.replace(RGB_MODEL, mean=(115.0,) * 6, spread=(40.0,) * 6)
    assert_reads(write(bands[5], at=5, rest=np.array(bands[:5])), bands, imagery=imagery)


def test_training_asks_about_a_band_that_infer_would_leave_out(write):
    path, scale = write((120 + 35 * texture(8, 5)).round()), Scale(0.5, in_metres=True)
    with pytest.raises(InputError, match=r"--bands 1,2,3 to leave it out, or --bands 1,2,3,4"):
        check_training_scenes(Inputs().open_scenes(path)[0], NIR_MODEL, scale)
    check_training_scenes(Inputs(bands=(1, 2, 3, 4)).open_scenes(path)[0], NIR_MODEL, scale)


def test_ordinary_near_infrared_needs_no_second_sample(write, monkeypatch):
    monkeypatch.delattr(band_check, "sample_statistics")
    assert_reads(write(NIR), [*RGB, NIR])


@pytest.mark.parametrize("shore", [0, 30])
def test_near_infrared_over_water(write, shore):
    on_land = np.arange(SIDE) < shore
    rgb = np.where(on_land, RGB, 45 + RGB % 5)
    nir = np.where(on_land, NIR, 3 + NIR % 2)
    assert_reads(write(nir, rest=rgb), [*rgb, nir])


def test_a_tile_with_no_imagery_suits_any_model(write):
    for imagery in (RGB_MODEL, NIR_ONLY_MODEL):
        assert not read(write(0, rest=RGB * 0), imagery)[1].any()
