"""Fine-tuning never writes a model that is worse than the one it began from."""

from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import countgeo
from countgeo.cli.main import cli
from countgeo.inputs.model_store import open_model
from tests.support import discs, elsewhere, read_layer, scatter, write_dots, write_raster


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_harmful_run_leaves_the_weights_and_prints_both_scores(disc_model, labelled_folder):
    images = labelled_folder(images=5)
    Path("wild.toml").write_text("training = {learning_rate = 1, batch = 2, patch_px = 64}")
    options = ["--init", str(disc_model), "--recipe", "wild.toml", "--steps", "12"]
    result = CliRunner().invoke(cli, ["train", str(images), *options])
    assert result.stdout.count("Points within") == 2
    assert "no better than the model of --init" in result.stderr

    before, after = (open_model(path).model for path in (disc_model, "model.safetensors"))
    torch.testing.assert_close(after.network.state_dict(), before.network.state_dict())
    assert after.card.calibration.threshold == pytest.approx(before.card.calibration.threshold)
    assert after.card.calibration.gsp_scale == pytest.approx(before.card.calibration.gsp_scale)
    assert after.card.calibration.margin


def test_new_imagery_is_learned_and_the_old_stays_familiar(disc_model):
    for seed in range(4):
        dots = scatter(192, 192, seed=seed)
        write_raster(f"{seed}.tif", 255 - discs(192, 192, dots, seed=seed), elsewhere(seed))
        write_dots(f"{seed}.geojson", dots, elsewhere(seed))
    result = countgeo.train([f"{seed}.tif" for seed in range(4)], init=disc_model, steps=400)
    assert result.init_validation.points.f < 0.6 < 0.8 < result.validation.points.f

    old = write_raster("old.tif", discs(256, 256, scatter(256, 256)), elsewhere(9))
    flags = read_layer(countgeo.infer([old, "0.tif"]).out, "counts").flag
    assert not np.any(flags.fillna("").str.contains("unlike"))


def test_only_new_labels_are_scored_or_else_the_intervals_stay(labelled_folder):
    first, more = labelled_folder(), labelled_folder("more", images=2, seed=10)
    parent = countgeo.train(first, out="parent", steps=30, patch_size=64).out
    assert countgeo.train([first, more], init=parent, steps=1).validation.samples == 2

    again = countgeo.train(first, out="again", init=parent, steps=8).out
    before, after = (open_model(path).model.card.calibration for path in (parent, again))
    assert after.margin == before.margin


def test_folds_that_learned_nothing_do_not_bias_the_model(disc_model, labelled_folder):
    images = labelled_folder(side=384)
    result = countgeo.train(images, init=disc_model, working_resolution="1.5m", steps=8)
    assert result.init_validation is None  # The starting model counts at another resolution.
    assert abs(countgeo.evaluate(images).count.percent_bias) < 25
