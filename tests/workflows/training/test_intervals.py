"""Intervals and flags, from `train` to the `counts` layer."""

import logging

import numpy as np
import pytest
import shapely
from click.testing import CliRunner
from shapely.affinity import translate

import countgeo
from countgeo.cli.main import cli
from countgeo_pipeline.geometry.box import Box
from tests.support import (
    discs,
    elsewhere,
    noise,
    read_layer,
    read_run,
    scatter,
    write_dots,
    write_fields,
    write_raster,
)

PLOTS = [box.outline for box in Box(0, 0, 768, 768).split(85)]


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dots = scatter(792, 792, seed=99) - 12
    dots = dots[((dots > 0) & (dots < 768)).all(axis=1)]
    write_raster("a.tif", discs(768, 768, dots, seed=99))
    write_dots("a.geojson", dots)
    write_fields("plots.gpkg", PLOTS)
    return np.array([shapely.contains_xy(plot, dots).sum() for plot in PLOTS])


def test_intervals_hold_nine_true_counts_in_ten(tmp_path, disc_model):
    """Chance alone moves the share by about 0.025, with 225 plots to calibrate and 225 to test."""
    plots = np.array([box.outline for box in Box(0, 0, 1335, 1335).split(89)])
    plots = shapely.buffer(plots, -4, join_style="mitre")  # Apart, each is a validation sample.
    scenes, true = [tmp_path / f"{name}.tif" for name in ("test", "val", "train")], []
    for index, scene in enumerate(scenes):
        dots = scatter(1335, 1335, seed=index)
        write_raster(scene, discs(1335, 1335, dots, seed=index), elsewhere(index))
        write_dots(scene.with_suffix(".geojson"), dots, elsewhere(index))
        true.append(np.array([shapely.contains_xy(plot, dots).sum() for plot in plots]))
    labelled = [*(translate(plot, 2048) for plot in plots), translate(plots[0], 4096)]
    regions = write_fields(tmp_path / "regions.gpkg", labelled)
    model = countgeo.train(
        scenes[2], out=tmp_path / "model", val=scenes[1], regions=regions, init=disc_model, steps=1
    ).out

    options = {"model": model, "fields": write_fields(tmp_path / "plots.gpkg", plots)}
    for points in (True, False):
        out = countgeo.infer(scenes[0], tmp_path / f"{points}.gpkg", points=points, **options).out
        counts = read_layer(out, "counts")
        inside = ((counts.count_low <= true[0]) & (true[0] <= counts.count_high)).mean()
        assert inside > 0.83
        assert points or inside < 0.97  # Points are so often exact that any interval holds more.


@pytest.mark.parametrize("points", [True, False])
def test_intervals_are_narrow_and_evaluate_scores_them(trial, disc_model, points):
    result = countgeo.infer("a.tif", model=disc_model, fields="plots.gpkg", points=points)
    counts = read_layer(result.out, "counts")
    assert (counts.count_high - counts.count_low).mean() < 0.6 * trial.mean()
    assert counts.flag.isna().all()
    assert (result.has_intervals, read_run(result.out)["interval"]) == (True, "90%")
    if points:
        command = ["evaluate", "a.tif", "--model", str(disc_model), "--fields", "plots.gpkg"]
        inside = ((counts.count_low <= trial) & (trial <= counts.count_high)).mean()
        assert f"hold {inside:.0%} of the true counts" in CliRunner().invoke(cli, command).stdout


def test_too_little_validation_gives_none_and_says_so(trial, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("countgeo"), "propagate", True)
    write_raster("b.tif", discs(80, 80, [(40, 40)]), crs="EPSG:32632")
    write_dots("b.geojson", [(40, 40)], crs="EPSG:32632")
    trained = countgeo.train("a.tif", val="b.tif", steps=1, device="cpu")
    assert trained.validation.intervals is None
    assert "will give no count_low" in caplog.text
    counts = read_layer(countgeo.infer("b.tif").out, "counts")
    assert counts[["count_low", "count_high"]].isna().all(axis=None)
    assert "count_low and count_high are NULL" in caplog.text


def test_five_plots_give_intervals_for_the_others(trial):
    plots = shapely.buffer(np.array(PLOTS), -2, join_style="mitre")
    fields, dotted = write_fields("inset.gpkg", plots), write_fields("five.gpkg", plots[::17])
    trained = countgeo.train("a.tif", regions=dotted, recipe="compact", steps=150, patch_size=64)
    others = countgeo.evaluate("a.tif", fields=fields)
    assert trained.validation.samples == 5
    assert trained.validation.count.percent_bias != pytest.approx(0, abs=0.01)
    assert others.intervals.percent_inside >= 85


def test_flags_do_not_depend_on_the_tiles(trial, disc_model):
    pixels = discs(288, 288, scatter(288, 288))
    pixels[:, :96, 96:192] = 235 + noise(96, 96) // 64
    write_raster("a.tif", pixels)
    shapes = [
        shapely.box(x, y, x + 96, y + 96) for x, y in [(96, 0), (0, 192), (240, 192), (400, 0)]
    ]
    options = {"model": disc_model, "fields": write_fields("plots.gpkg", shapes)}
    for size in (64, 1024):
        result = countgeo.infer("a.tif", f"{size}.gpkg", tile_size=size, **options)
        cloud, *others = read_layer(result.out, "counts").flag.fillna("")
        assert "unlike the training imagery" in cloud
        assert others == ["", "partly covered", "not covered"]
        assert (result.rows_flagged, result.rows_not_covered) == (2, 1)


@pytest.mark.parametrize(("points", "flag"), [(True, "GSP and PET disagree"), (False, None)])
def test_heads_that_disagree(trial, lively_model, points, flag):
    write_raster("a.tif", noise(96, 96))
    result = countgeo.infer("a.tif", model=lively_model, points=points)
    assert read_layer(result.out, "counts").flag.tolist() == [flag]
