"""What training makes of labelled ground: its scale, the hold-out, and the patches."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from countgeo.counting.scoring import SamplePrediction
from countgeo.errors import InputError
from countgeo.inputs.units import Length
from countgeo.training import pool
from countgeo.training.adapt import choose_scale
from countgeo.training.calibration import Calibrator, gsp_weight
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Training, load_recipe
from countgeo.training.sampler import Sampler
from countgeo_models.card import Calibration
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.chunks import plan_chunks
from countgeo_pipeline.labels.folds import folds_to_score, make_folds
from tests.support import discs, random_model, scatter, write_raster

NATIVE = Scale(0.5, in_metres=True)


def label(path, side, dots, radius=4):
    scene = open_scene(str(write_raster(path, discs(side, side, dots, radius), tiled=True)))
    return LabelledArea(scene, scene.frame, np.reshape(dots, (-1, 2)))


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Six objects in one corner of a large scene."""
    return label(
        tmp_path_factory.mktemp("sparse") / "a.tif", 2304, scatter(300, 300, 100, 0.7) + 100
    )


@pytest.mark.parametrize(
    ("radius", "spacing", "low", "high"),
    [
        (4, 24, 1, 1),
        (4, 200, 1, 1),
        (27, 120, 2.5, 3.5),
        (27, 400, 2.5, 3.5),
        (4, 530, 1, 1),
        (9, 400, 1.5, 2),
    ],
)
def test_the_scale_follows_the_size_of_objects_from_dots_alone(
    tmp_path, radius, spacing, low, high
):
    item = label(tmp_path / "a.tif", 1600, scatter(1600, 1600, spacing, share=0.9), radius)
    assert low <= choose_scale([item], Training(), None).size / 0.5 <= high


@pytest.mark.parametrize("given", ["1.5m", "150cm", "3px"])
def test_the_scale_can_be_given(sparse, given):
    assert choose_scale([sparse], Training(), given) == Scale(1.5, in_metres=True)


@settings(max_examples=15)
@given(images=st.integers(1, 20), side=st.integers(200, 2304), seed=st.integers(0, 99))
def test_held_out_ground_is_apart_and_no_dot_is_lost(sparse, images, side, seed):
    region = shapely.box(0, 0, side, side)
    labelled = [
        LabelledArea(
            sparse.scene,
            shapely.affinity.translate(region, i * side),
            scatter(side, side, 64, 1, i) + np.array([i * side, 0]),
        )
        for i in range(images)
    ]
    objects, every = sum(item.count for item in labelled), make_folds(labelled, NATIVE, seed)
    assert sum(sample.count for fold in every for sample in fold.held_out) == objects
    for fold, whole in zip(folds_to_score(labelled, NATIVE, seed), every, strict=False):
        trained, held, teachers = (
            shapely.union_all([item.region for item in side])
            for side in (fold.training, fold.held_out, whole.held_out)
        )
        assert (trained & held).area == 0
        assert teachers.covers(held)  # So the fold's teacher has not seen it either.
        assert 0.05 < held.area / (images * region.area) <= 0.5
        assert sum(item.count for item in fold.training + fold.held_out) == objects


@pytest.mark.parametrize(("plots", "folds", "scored"), [(5, 3, 5), (30, 2, 20), (120, 1, 20)])
def test_plots_are_held_out_whole_in_as_few_folds_as_give_enough(sparse, plots, folds, scored):
    shapes = [shapely.box(0, 19 * row, 900, 19 * row + 16) for row in range(plots)]
    scene = LabelledArea(sparse.scene, sparse.scene.frame, scatter(2304, 2304, 24, 1))
    found = folds_to_score([scene.within(shapely.union_all(shapes))], NATIVE, 0)
    held = [sample.region.area for fold in found for sample in fold.held_out]
    assert (len(found), held) == (folds, [900 * 16] * scored)


@pytest.mark.parametrize("counted", [False, True], ids=["dots", "counts"])
def test_a_place_is_held_out_on_every_date(sparse, counted):
    plots = [shapely.box(x, 0, x + 200, 200) for x in range(0, 2000, 250)]
    whole = LabelledArea(sparse.scene, sparse.scene.frame, scatter(2304, 2304, 64, 1))
    items = [LabelledArea(sparse.scene, plot, total=5.0) for plot in plots] if counted else [whole]
    dates = [replace(sparse.scene, name=date, source=date) for date in ("may", "june", "july")]
    flights = [replace(item, scene=date) for date in dates for item in items]
    for fold in (folds := folds_to_score(flights, NATIVE, 0)):
        sides = fold.training, fold.held_out
        trained, held = (shapely.union_all([item.region for item in side]) for side in sides)
        assert (trained & held).area < 1
        assert sum(item.region.area for item in fold.held_out) == pytest.approx(held.area)
    assert {item.scene.name for fold in folds for item in fold.held_out} == {"may", "june", "july"}


def test_sparse_objects_and_empty_ground_both_reach_the_network(sparse):
    with closing(ChunkPool(list(plan_chunks(sparse, NATIVE)), 0, None)) as held:
        sampler = Sampler(held, Training(turns="any"), random_model().network, 0)
        with_objects = np.mean([len(d) > 0 for _ in range(10) for d in sampler.draw(1)[0]().dots])
    assert 0.3 < with_objects < 0.65


def test_ground_larger_than_the_pool_passes_through_it(sparse, monkeypatch):
    places = list(plan_chunks(sparse, NATIVE))
    monkeypatch.setattr(pool, "POOL_BYTES", 2 * places[0].bytes)
    seen, most = set(), 0
    with closing(ChunkPool(places, 0, None)) as held:
        for _ in range(600):
            held.refresh()
            seen |= {h.chunk.pixels[:, 0, :20].tobytes() for h in held.loaded}
            most = max(most, len(held.loaded))
    assert len(seen) == len(places) == 9
    assert most <= 3


def test_a_recipe_changes_only_what_it_names(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('base = "accurate"\n[pet]\nheads = 4\n')
    mine, base = load_recipe(path).usual, load_recipe("accurate").usual
    assert (mine.pet.heads, mine.pet.width, mine.trunk) == (4, base.pet.width, base.trunk)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[pet]\nwidht = 8", "widht"),
        ("[pet]\nwidth = 30", "multiple"),
        ("heads = []", "one head"),
        ("[pet", "TOML"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(tmp_path, text, cause):
    path = tmp_path / "mine.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=cause):
        load_recipe(path)


@pytest.mark.parametrize(
    ("gsp_error", "points_error", "weight"), [(5, 5, 0.5), (5, 4.5, 0.5), (1, 20, 1), (20, 1, 0)]
)
def test_one_head_gives_the_count_only_when_it_is_clearly_better(
    sparse, gsp_error, points_error, weight
):
    errors = np.random.default_rng(0).normal(size=(40, 2)) * (gsp_error, points_error)
    truth = replace(sparse, dots=np.zeros((100, 2)))
    readings = [
        SamplePrediction(
            truth, gsp, Points(np.zeros((round(points), 2)), np.ones(round(points))), 1
        )
        for gsp, points in 100 + errors
    ]
    assert gsp_weight(readings) == weight


@pytest.mark.parametrize(("samples", "scale"), [(1, 0.95), (3, 0.9), (57, 0.81)])
def test_few_samples_correct_only_a_part_of_a_bias(sparse, samples, scale):
    readings = [SamplePrediction(replace(sparse, dots=np.zeros((100, 2))), 125, Points(), 1)]
    calibration = Calibrator(Calibration(), gsp=True, pet=False).fit(readings * samples)
    assert calibration.gsp_scale == pytest.approx(scale)


@pytest.mark.parametrize(("off_px", "floor"), [(0, 0), (50, 0.2)], ids=["faint", "false"])
def test_false_points_do_not_make_up_for_unseen_objects(sparse, off_px, floor):
    dots = np.column_stack([np.arange(100) * 20.0, np.zeros(100)])
    sure = np.arange(100) < 70
    points = dots + np.outer(~sure, [0, off_px])
    reading = SamplePrediction(
        replace(sparse, dots=dots), 100, Points(points, np.where(sure, 0.9, 0.15)), 1
    )
    calibrator = Calibrator(Calibration(), gsp=True, pet=True)
    assert calibrator.best_floor([reading], Length(4, in_metres=False)) == floor
