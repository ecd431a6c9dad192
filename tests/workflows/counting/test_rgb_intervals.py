"""A model of four bands that also counts RGB has intervals for each."""

import numpy as np
import pytest
from affine import Affine
from msgspec.structs import replace

import countgeo
from countgeo.counting.counter import blend_for
from countgeo.inputs.compatibility import as_rgb
from countgeo.inputs.options import Inputs
from countgeo_models.model_file import Model
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.reader import read_window
from tests.support import TRANSFORM, random_model, read_layer, save_model, write_dots, write_raster
from tests.workflows.streets import streets

MARGINS = {
    "margin": (1e-3, 2.0, 0.0, 0.0),
    "gsp_margin": (2e-3, 0.0, 0.0, 0.0),
    "rgb_margin": (4e-3, 1.0, 0.0, 0.0),
    "rgb_gsp_margin": (8e-3, 0.0, 0.0, 0.0),
}
MIXED = (4e-3, 2.0, 0.0, 0.0)
SIDE = 128


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Work in a folder that holds the model, `rgb.tif`, and the same imagery in `four.tif`."""
    monkeypatch.chdir(tmp_path)
    pixels = streets()[0][:, :SIDE, :SIDE]
    write_raster("four.tif", pixels, TRANSFORM @ Affine.translation(1024, 0))
    write_raster("rgb.tif", pixels[:3])
    model = random_model(bands=4)
    imagery = replace(model.card.imagery, takes_rgb=True)
    calibration = replace(model.card.calibration, **MARGINS)
    card = replace(model.card, imagery=imagery, calibration=calibration)
    save_model(tmp_path / "model.safetensors", Model(card, model.network))
    return card


def prepared(card, names, **options):
    return Inputs(**options).open_for(card.imagery, names)[0]


@pytest.mark.parametrize(
    ("names", "points", "expected"),
    [
        (["four.tif"], True, MARGINS["margin"]),
        (["four.tif"], False, MARGINS["gsp_margin"]),
        (["rgb.tif"], True, MARGINS["rgb_margin"]),
        (["rgb.tif"], False, MARGINS["rgb_gsp_margin"]),
        (["four.tif", "rgb.tif"], True, MIXED),
    ],
)
def test_the_scenes_choose_the_margin(card, names, points, expected):
    assert blend_for(card, points, prepared(card, names)).margin == expected


def test_a_margin_that_the_model_lacks(card):
    rgb, mixed = prepared(card, "rgb.tif"), prepared(card, ["rgb.tif", "four.tif"])
    no_rgb = replace(card, calibration=replace(card.calibration, rgb_margin=None))
    assert blend_for(no_rgb, scenes=rgb) == blend_for(no_rgb, scenes=mixed) == blend_for(card)
    only_rgb = replace(card, calibration=replace(card.calibration, margin=None))
    assert blend_for(only_rgb, scenes=mixed).margin is None


def test_as_rgb_gives_the_pixels_and_margin_of_an_rgb_file(card):
    reduced = as_rgb(prepared(card, "four.tif")[0], 4)
    for rgb in (*prepared(card, "rgb.tif"), *prepared(card, "four.tif", bands=(1, 2, 3))):
        pixels = [read_window(scene, Box(0, 0, SIDE, SIDE))[0] for scene in (reduced, rgb)]
        assert np.array_equal(*pixels)
        assert blend_for(card, scenes=[rgb]) == blend_for(card, scenes=[reduced])


def assert_intervals(out, factors):
    counts = read_layer(out, "counts")
    expected = np.sqrt(factors[0] * SIDE**2 + factors[1] * counts["count"].abs())
    np.testing.assert_allclose(counts.count_high - counts["count"], expected, rtol=1e-3)
    return counts


def test_every_command_uses_them_and_a_scene_of_the_other_kind_changes_no_count(card, caplog):
    out = countgeo.infer("rgb.tif").out
    alone = assert_intervals(out, MARGINS["rgb_margin"]).iloc[0]
    read_layer(out, "scenes")[["geometry"]].to_file("fields.gpkg")
    assert_intervals(countgeo.recount(out, "fields.gpkg").out, MARGINS["rgb_margin"])
    write_dots("dots.geojson", np.array([(20, 20), (100, 30), (30, 100), (100, 100)]))
    scored = countgeo.evaluate("rgb.tif", "dots.geojson", unlabelled="empty")
    assert scored.intervals.width == pytest.approx(alone.count_high - alone.count_low, rel=1e-2)
    assert "Takes RGB too, and has intervals for it" in countgeo.inspect().model

    together = assert_intervals(countgeo.infer(["rgb.tif", "four.tif"]).out, MIXED)
    assert together.set_index("scene")["count"]["rgb.tif"] == pytest.approx(alone["count"])
    assert "read as RGB" not in caplog.text
