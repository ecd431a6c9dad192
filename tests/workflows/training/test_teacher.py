"""The teacher, with one random block in place of DINOv2, which is enough to find discs."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch

import countgeo
from countgeo.inputs.model_store import open_model
from countgeo.training import teacher, teaching, token_cache
from countgeo.training.learning import Learning
from countgeo.training.recipe import load_recipe
from countgeo.training.start import teacher_if_kept
from countgeo.training.unlabelled import draw_squares
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.statistics.metrics import matched_distances
from tests.support import discs, elsewhere, scatter, write_dots, write_fields, write_raster

DOTTED = shapely.box(0, 0, 256, 256)


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """A scene whose left half is dotted, and another scene with no dots. Returns their discs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("countgeo"), "propagate", True)
    truth = {"a.tif": scatter(256, 512), "b.tif": scatter(200, 250, seed=1)}
    write_raster("a.tif", discs(256, 512, truth["a.tif"]))
    write_raster("b.tif", discs(200, 250, truth["b.tif"]), elsewhere(1))
    write_dots("dots.gpkg", truth["a.tif"][truth["a.tif"][:, 0] < 256])
    write_fields("dotted.gpkg", [DOTTED])
    (tmp_path / "small.toml").write_text(
        'base = "teacher"\ntrunk.depth = 1\ntraining.pretrained = ""\ntraining.batch = 4'
    )
    (tmp_path / "taught.toml").write_text('training.teacher = "small.toml"\ntraining.batch = 1')
    return truth


def train(**options):
    return countgeo.train("a.tif", "dots.gpkg", regions="dotted.gpkg", device="cpu", **options)


def test_the_fast_network_learns_from_the_teachers_points_on_unlabelled_imagery(trial, monkeypatch):
    monkeypatch.setattr(teacher, "MIN_STEPS", 100)
    pooled, pool = [], Learning._read
    monkeypatch.setattr(
        Learning, "_read", lambda self, areas: pooled.append(areas) or pool(self, areas)
    )
    model = open_model(train(recipe="taught.toml", adapt_to="b.tif", steps=12).out).model
    labelled, inferred = pooled[-1][:-2], pooled[-1][-2:]
    assert pooled[1] == inferred  # The stage that the folds share sees no labelled area.

    assert model.card.architecture.trunk.name == "compact"
    assert model.card.training["inferred_objects"] == sum(area.count for area in inferred)
    assert [DOTTED.contains(area.region) for area in labelled] == [True, True]  # Half the area.
    assert [area.scene.name for area in inferred] == ["b.tif", "a.tif"]
    assert not (inferred[1].region & DOTTED).area  # Neither trained nor validated areas.
    for area in inferred:
        true = trial[area.scene.name]
        true = true[shapely.contains_xy(area.region, true)]
        assert 2 * len(matched_distances(area.dots, true, 3)) / (area.count + len(true)) > 0.9


def test_a_recipe_can_keep_its_teacher_whose_cache_stays_bounded(trial, monkeypatch):
    held, draw = [], token_cache.TokenStream.draw

    def note_size(stream, parts):
        makers = draw(stream, parts)
        held.append(len(stream.windows))
        return makers

    monkeypatch.setattr(token_cache, "MAX_BYTES", 15 * 2**20)  # Nine windows.
    monkeypatch.setattr(token_cache.TokenStream, "draw", note_size)
    Path("kept.toml").write_text('training = {teacher = "small.toml", keep_teacher = true}')
    first, second = (
        open_model(train(recipe="kept.toml", steps=14, out=name).out).model for name in "xy"
    )
    assert (held[0], max(held)) == (8, 9)
    assert (first.card.architecture.trunk.name, first.card.imagery.pixel_size) == ("dinov2", 0.25)
    assert first.network.trunk.token_mean.any()
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict())
    assert countgeo.infer("b.tif", model="x").rows == 1


def test_a_crowd_gets_the_recipes_own_trunk(trial):
    scene, variants = open_scene("a.tif"), load_recipe("accurate")
    for spacing, trunk in ((24, "dinov2"), (6, "resnet18")):
        dots = 3 + spacing * np.argwhere(np.ones((10, 10))).astype(float)
        chosen = teacher_if_kept(variants, [LabelledArea(scene, scene.frame, dots)], "1px")
        assert chosen.usual.trunk.name == trunk


def test_with_no_connection_training_carries_on_and_says_what_that_costs(trial, caplog):
    out = train(steps=1).out
    assert open_model(out).model.card.training["inferred_objects"] == 0
    assert "without a teacher" in caplog.text
    assert "less accurate" in caplog.text


def test_there_is_no_teacher_where_everything_is_labelled(trial, monkeypatch):
    monkeypatch.setattr(teaching, "pretrained_weights", lambda _: pytest.fail("It was downloaded."))
    assert countgeo.train("a.tif", write_dots("all.gpkg", trial["a.tif"]), steps=1).steps == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapt_to": "b.tif", "recipe": "compact"}, "--adapt-to needs a teacher"),
        ({"adapt_to": "missing.tif"}, "missing.tif does not exist"),
        ({"adapt_to": "grey.tif"}, "grey.tif has 2"),
    ],
)
def test_imagery_that_cannot_be_adapted_to_is_refused(trial, options, message):
    write_raster("grey.tif", np.full((2, 64, 64), 99, np.uint8), elsewhere(2))
    with pytest.raises(countgeo.InputError, match=message):
        train(steps=1, **options)


def test_a_teacher_that_has_had_no_time_to_learn_is_not_used(trial, caplog):
    out = train(recipe="taught.toml", adapt_to="b.tif", max_time="1s").out
    assert open_model(out).model.card.training["inferred_objects"] == 0
    assert "Pass a longer --max-time" in caplog.text


def test_no_data_around_the_labels_is_not_unlabelled_imagery(trial, monkeypatch):
    pixels = discs(256, 512, trial["a.tif"])
    pixels[:, :, 256:] = 0
    write_raster("a.tif", pixels, nodata=0)
    monkeypatch.setattr(teaching, "pretrained_weights", lambda _: pytest.fail("It was downloaded."))
    options = {"regions": "dotted.gpkg", "adapt_to": "a.tif", "steps": 1}
    assert countgeo.train(iter(["a.tif"]), "dots.gpkg", **options).steps == 1


def test_squares_are_drawn_from_a_vast_area_without_listing_them(trial):
    scene = replace(open_scene("a.tif"), width=10**6, height=10**6)
    groups = [[LabelledArea(scene, scene.frame)] * 1000, [LabelledArea(scene, DOTTED)]]
    first, second, *rest = draw_squares(groups, Scale(0.25, in_metres=True), seed=0)
    assert (first.region.area, second.region.bounds) == (256**2, DOTTED.bounds)
    assert len({square.region.bounds for square in rest}) > 4000
