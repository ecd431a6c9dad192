"""Whether a model can count a scene, and that how the scene was saved changes nothing."""

import json

import msgspec
import numpy as np
import pytest
import rasterio.shutil
import shapely
import torch
from affine import Affine
from click.testing import CliRunner
from safetensors.torch import save

import countgeo
from countgeo.cli.main import cli
from countgeo.errors import InputError
from countgeo.inputs.options import Inputs
from countgeo_models.card import Imagery
from countgeo_pipeline.imagery.grid import Scale
from tests.support import (
    TRANSFORM,
    difference,
    noise,
    read_layer,
    write_dots,
    write_fields,
    write_raster,
)

PIXELS = noise(150, 200)
DEEP = PIXELS.astype("uint16")
IMAGERY = Imagery((128.0,) * 3, (64.0,) * 3, 250, True, False, 0.5, True)


def open_for(path, imagery=IMAGERY, **options):
    (scene,), _, scale = Inputs(**options).open_for(imagery, path)
    return scene, scale


def test_the_same_ground_counts_the_same_however_it_was_saved(tmp_path, lively_model):
    south_up = TRANSFORM @ Affine.translation(0, 150) @ Affine.scale(1, -1)
    plain = write_raster(tmp_path / "a.tif", PIXELS)
    rasterio.shutil.copy(plain, tmp_path / "b.vrt", driver="VRT")
    write_raster(tmp_path / "c.png", PIXELS, driver="PNG")
    write_raster(tmp_path / "d.tif", DEEP * 257)
    write_raster(tmp_path / "e.tif", PIXELS[:, ::-1], south_up)
    write_raster(
        tmp_path / "f.tif", PIXELS.repeat(2, 1).repeat(2, 2), TRANSFORM @ Affine.scale(0.5)
    )
    write_raster(tmp_path / "g.tif", np.concatenate([PIXELS, np.full_like(PIXELS[:1], 255)]))
    shapes = [shapely.box(0, 0, 70, 150), shapely.Point(140, 70).buffer(50)]
    fields, out = write_fields(tmp_path / "f.gpkg", shapes), tmp_path / "counts.gpkg"

    countgeo.infer(
        tmp_path, out, model=lively_model, fields=fields, overlap="separate", precision="fp32"
    )
    counts = [rows["count"] for _, rows in read_layer(out, "counts").groupby("scene")]
    assert len(counts) == 7
    assert max(difference(counts[0], other) for other in counts) < 1e-4


class TestValues:
    @pytest.mark.parametrize(
        ("pixels", "wrong", "right"),
        [
            (DEEP * 16, None, (0, 4095)),
            (DEEP * 128, None, (0, 32767)),
            (DEEP * 160, None, (0, 65535)),
            (DEEP * 190, None, (0, 48450)),
            (DEEP * 220, None, (0, 56100)),
            (DEEP * 8, None, (0, 2047)),
            (DEEP, None, (0, 255)),
            (DEEP * 16, (0, 255), (0, 4095)),
            (PIXELS / 255, None, (0, 1)),
            (PIXELS / 255, (0, 255), (0, 1)),
        ],
    )
    def test_a_range_is_asked_for_and_never_guessed(self, tmp_path, pixels, wrong, right):
        path = write_raster(tmp_path / "a.tif", pixels)
        with pytest.raises(InputError, match=r"a\.tif .* Pass --value-range"):
            open_for(path, value_range=wrong)
        assert open_for(path, value_range=right)[0].bands.value_range == right

    def test_a_range_in_the_metadata_that_the_data_does_not_fill(self, tmp_path):
        path = write_raster(tmp_path / "a.tif", DEEP * 6, nbits=12)
        with pytest.raises(InputError, match=r"only part of its range.*With 0 15\d\d"):
            open_for(path)
        assert open_for(path, value_range=(0, 4095))

    def test_a_darker_scene_in_a_range_that_is_known_to_be_right(self, tmp_path):
        assert open_for(write_raster(tmp_path / "a.tif", DEEP * 4 // 5 * 257))
        assert open_for(write_raster(tmp_path / "d.tif", DEEP * 13, nbits=12))
        trained_on_16_bits = msgspec.structs.replace(IMAGERY, bright=250.3)
        assert open_for(write_raster(tmp_path / "b.tif", DEEP * 200), trained_on_16_bits)

    def test_half_the_range_suits_only_a_model_that_learned_it(self, tmp_path):
        path = write_raster(tmp_path / "a.tif", DEEP * 128)
        with pytest.raises(InputError, match="only part of the 16-bit range"):
            open_for(path, msgspec.structs.replace(IMAGERY, bright=150))
        assert open_for(path, msgspec.structs.replace(IMAGERY, bright=125))

    @pytest.mark.parametrize("tiled", [True, False])
    def test_data_that_misses_every_sample_is_checked(self, tmp_path, tiled):
        edge = np.zeros((4, 1200, 1200), dtype="uint8")
        edge[:, -20:, -200:] = noise(20, 200, 4)
        with pytest.raises(InputError, match="has 4 bands, and"):
            open_for(write_raster(tmp_path / "a.tif", edge, tiled=tiled, nodata=0))
        with pytest.raises(InputError, match="Pass --value-range"):
            open_for(write_raster(tmp_path / "b.tif", edge[:3].astype("uint16") * 16, tiled=tiled))

    def test_a_dark_8_bit_scene_is_only_dark(self, tmp_path):
        scene, _ = open_for(write_raster(tmp_path / "a.tif", PIXELS // 20))
        assert scene.bands.value_range == (0, 255)

    def test_a_model_of_raw_values_takes_them_as_stored(self, tmp_path):
        raw = msgspec.structs.replace(IMAGERY, scaled=False, bright=10_000)
        scene, _ = open_for(write_raster(tmp_path / "a.tif", DEEP * 40), raw)
        assert scene.bands.value_range is None
        with pytest.raises(InputError, match="times the brightness"):
            open_for(write_raster(tmp_path / "b.tif", PIXELS / 255), raw)

    def test_training_checks_the_range_too(self, tmp_path):
        path = write_raster(tmp_path / "a.tif", DEEP * 16)
        with pytest.raises(InputError, match="far above the range 0 to 255"):
            Inputs(value_range=(0, 255)).open_labelled(path, write_dots(tmp_path / "a.shp", [9, 9]))


class TestResolution:
    def test_far_too_coarse(self, tmp_path):
        with pytest.raises(InputError, match=r"resolution of 10 m.*too coarse"):
            open_for(write_raster(tmp_path / "a.tif", PIXELS, TRANSFORM @ Affine.scale(20)))

    def test_only_the_model_has_one(self, tmp_path):
        path = write_raster(tmp_path / "a.png", PIXELS, None, None, "PNG")
        with pytest.raises(InputError, match="Pass --resolution"):
            open_for(path)
        scene, scale = open_for(path, resolution=0.25)
        assert scale.pixels_of(scene) == (2, 2)

    def test_only_the_scene_has_one(self, tmp_path):
        in_pixels = msgspec.structs.replace(IMAGERY, pixel_size=2, in_metres=False)
        path = write_raster(tmp_path / "a.tif", PIXELS)
        with pytest.raises(InputError, match="Pass --resolution"):
            open_for(path, in_pixels)
        assert open_for(path, in_pixels, resolution=0.3)[1] == Scale(0.6, in_metres=True)


@pytest.mark.parametrize(
    ("stored", "driver", "wanted", "advice"),
    [(1, "GTiff", 3, "1,1,1"), (5, "GTiff", 3, "1,2,3"), (4, "PNG", 4, "1,2,3,4")],
)
def test_the_bands_that_a_refusal_suggests_are_accepted(tmp_path, stored, driver, wanted, advice):
    path = write_raster(tmp_path / "a.tif", noise(20, 20, stored), driver=driver)
    imagery = msgspec.structs.replace(IMAGERY, mean=(128,) * wanted, spread=(64,) * wanted)
    with pytest.raises(InputError, match=rf"the model takes {wanted}.*--bands {advice}\.$"):
        open_for(path, imagery)
    assert open_for(path, imagery, bands=json.loads(f"[{advice}]"))[0].bands.count == wanted


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("infer gone.tif", "gone.tif does not exist"),
        ("infer cut.tif", "cut.tif is cut short"),
        ("infer cut.png", "cut.png cannot be read"),
        ("infer cut.jpg", "cut.jpg cannot be read"),
        ("infer huge.vrt", "huge.vrt claims 2,000,000,000 x 2,000,000,000 pixels"),
        ("infer a.tif --bands 1,2", "a.tif has 2 bands, and the model takes 3"),
        ("infer a.tif --model a.tif", "a.tif is not a model file"),
        ("infer a.tif --model foreign.safetensors", "foreign.safetensors is not a countgeo model"),
        ("infer a.tif --model newer.safetensors", "newer.safetensors has format 999"),
        ("infer a.tif --fields far.gpkg", "No polygon in far.gpkg lies on any scene"),
        ("evaluate a.tif --labels far.gpkg", "No label in far.gpkg lies on any scene"),
        ("train a.tif --labels far.gpkg", "No label in far.gpkg lies on any scene"),
    ],
)
def test_bad_input_gets_one_message_and_no_output(
    tmp_path, monkeypatch, lively_model, command, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COUNTGEO_MODEL", str(lively_model))
    write_raster("a.tif", PIXELS)
    for suffix, driver in (("tif", "GTiff"), ("png", "PNG"), ("jpg", "JPEG")):
        cut = write_raster(tmp_path / f"cut.{suffix}", PIXELS, driver=driver)
        cut.write_bytes(cut.read_bytes()[:9000])
    (tmp_path / "huge.vrt").write_text(
        '<VRTDataset rasterXSize="2000000000" rasterYSize="2000000000">'
        '<VRTRasterBand dataType="Byte" band="1"/></VRTDataset>'
    )
    for name, metadata in (("foreign", None), ("newer", {"countgeo_format": "999"})):
        (tmp_path / f"{name}.safetensors").write_bytes(save({"weight": torch.ones(1)}, metadata))
    write_fields("far.gpkg", [shapely.box(9000, 0, 9100, 100)])
    before = set(tmp_path.iterdir())

    result = CliRunner().invoke(cli, command.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"Error: {message}")
    assert len(result.stderr.splitlines()) == 1
    assert set(tmp_path.iterdir()) == before


def test_true_alpha_is_not_suggested_as_data(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.concatenate([PIXELS, np.full_like(PIXELS[:1], 255)]))
    with pytest.raises(InputError, match=r"besides its alpha.*--bands 1,2,3,3\.$"):
        open_for(path, msgspec.structs.replace(IMAGERY, mean=(128,) * 4, spread=(64,) * 4))
