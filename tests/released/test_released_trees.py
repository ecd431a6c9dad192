"""The model that 0.1.0 bundled counts as it did, and its outputs outlive a new bundled model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from affine import Affine

import countgeo
from countgeo.inputs.model_store import BUNDLED
from countgeo.inputs.options import Inputs
from countgeo_pipeline.statistics.metrics import matched_distances
from tests.support import random_model, read_layer, read_run, save_model, write_raster
from tests.workflows.streets import streets

TREES = Path(__file__).with_name("0.1.0") / "trees.safetensors"
GRID = Affine(0.6, 0, 480_000, 0, -0.6, 5_400_000)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("bands", "gsp_count", "mean_score", "mean_error_px"),
    [(4, 38.072, 0.9930, 1.9674), (3, 38.814, 0.9863, 1.8539)],
)
def test_it_gives_the_recorded_figures(bands, gsp_count, mean_score, mean_error_px, caplog):
    pixels, trees = streets()
    scene = write_raster("a.tif", pixels[:bands], GRID)
    out = countgeo.infer(scene, model=TREES, precision="fp32").out
    counts, points = read_layer(out, "counts"), read_layer(out, "points")
    errors_px = matched_distances(points[["col", "row"]].to_numpy(), trees, 5)
    found = counts.gsp_count[0], points.score.mean(), np.mean(errors_px)
    assert found == pytest.approx((gsp_count, mean_score, mean_error_px), rel=1e-3)
    assert ("a.tif, are read as RGB" in caplog.text) == (bands == 3)


def test_after_the_bundled_model_changes_an_output_opens_and_is_not_extended(tmp_path, monkeypatch):
    bundled = Path(shutil.copy(TREES, tmp_path))
    monkeypatch.setitem(BUNDLED, "trees", bundled)
    pixels, _ = streets()
    scenes = [write_raster("a.tif", pixels, GRID)]
    first = countgeo.infer(scenes, model="trees")
    before = first.out.read_bytes()
    save_model(bundled, random_model(bands=4, pixel_size=0.6))

    assert countgeo.report(first.out).rows == 1
    read_layer(first.out, "scenes")[["geometry"]].to_file("fields.gpkg")
    assert countgeo.recount(first.out, "fields.gpkg").count == pytest.approx(first.count, rel=1e-2)
    assert not countgeo.inspect(scenes, first.out, model="trees").problems
    assert Inputs().open_labelled(scenes, first.out)[0].count == first.points

    more = [*scenes, write_raster("b.tif", pixels[:, :64, :64], GRID @ Affine.translation(900, 0))]
    for given in (scenes, more):
        with pytest.raises(countgeo.InputError, match=r"bundled model trees has changed.*--out"):
            countgeo.infer(given, model="trees")
    with pytest.raises(countgeo.InputError, match="another model"):
        countgeo.infer(more, model=shutil.copy(bundled, "mine.safetensors"))
    assert first.out.read_bytes() == before

    old_sha256 = read_run(first.out)["model_sha256"]
    assert countgeo.infer(more, model="trees", overwrite=True).rows == 2
    assert read_run(first.out)["model_sha256"] != old_sha256
