"""Files that version 0.1.0 wrote still open whole. `make.py` says what each of them holds."""

import gzip
import json
import shutil
import struct
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch
from affine import Affine
from pandas.testing import assert_frame_equal

import countgeo
from countgeo.inputs.options import Inputs
from countgeo_models.model_file import Model, SavedModel
from countgeo_pipeline.output.journal import open_journal
from countgeo_pipeline.statistics.metrics import matched_distances
from tests.support import TRANSFORM, discs, read_layer, scatter, write_raster

RELEASE = Path(__file__).with_name("0.1.0")
OUTPUT = RELEASE / "counts.gpkg"
WEIGHTS = json.loads(gzip.decompress((RELEASE / "weights.json.gz").read_bytes()))
PLOTS = {"fields": "plots.geojson", "id_column": "plot"}
ADDED_PX = np.array([(144, 48), (168, 96)])
"""The user added these two points to plot B, and deleted one from plot A."""
EDITED_COUNTS = [17 - 1, 18 + 2]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "trial"))


def infer(scenes, out):
    return countgeo.infer(scenes, out, tile_size=128, precision="fp32", **PLOTS)


def assert_same_rows(new, old, **tolerance):
    """Later versions may add columns."""
    assert_frame_equal(new[old.columns], old, **tolerance)


@pytest.fixture
def old(tmp_path):
    """Read a layer of the released output, from a copy that no command touches."""
    copy = shutil.copy(OUTPUT, tmp_path)
    return lambda layer: read_layer(copy, layer)


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_of_every_trunk_and_recipe_load(name):
    weights = {key: torch.ones(shape) for key, shape in WEIGHTS[name]["shapes"].items()}
    metadata = {"countgeo_format": "1", "card": WEIGHTS[name]["card"]}
    network = SavedModel.from_bytes(safetensors.torch.save(weights, metadata)).network
    assert all((weight == 1).all() for weight in network.parameters())


def test_a_model_of_format_1_opens_whole_and_loses_nothing_in_format_2():
    with safetensors.safe_open("model.safetensors", "pt") as file:
        metadata = file.metadata()
    assert metadata["countgeo_format"] == "1"
    model = SavedModel.from_bytes(Path("model.safetensors").read_bytes())
    again = SavedModel.from_bytes(Model(model.card, model.network).to_bytes())
    card = json.loads(msgspec.json.encode(again.card))
    stored = json.loads(metadata["card"])
    for part in ("imagery", "calibration", "validation", "training"):
        assert {name: card[part][name] for name in stored[part]} == stored[part]
    calibration = again.card.calibration
    assert (calibration.dense_apart_px, calibration.rgb_margin) == (0, None)
    weights = safetensors.torch.load_file("model.safetensors")
    torch.testing.assert_close(dict(again.network.state_dict()), weights, rtol=0, atol=0)


def test_the_model_gives_the_same_counts_and_points(old):
    out = infer("west.tif", "new.gpkg").out
    assert_same_rows(read_layer(out, "counts"), old("counts"), rtol=1e-4)
    found, recorded = read_layer(out, "points"), old("points").dropna(subset="score")
    found, recorded = (points[["col", "row"]].to_numpy() for points in (found, recorded))
    assert len(matched_distances(found, recorded, 0.01)) == len(recorded) == len(found) - 1


def test_recount_uses_the_edited_points(old):
    out = countgeo.recount("counts.gpkg", **PLOTS).out
    counts, kept = read_layer(out, "counts"), ["field_id", "variety", "gsp_count", "coverage"]
    assert counts["count"][:2].tolist() == EDITED_COUNTS
    assert (counts.count_low < counts["count"])[:2].all()
    assert_same_rows(counts, old("counts")[[*kept, "flag"]], rtol=1e-3)
    assert_same_rows(read_layer(out, "points"), old("points")[["score", "geometry"]])
    assert_same_rows(read_layer(out, "count_map"), old("count_map"))
    assert_same_rows(read_layer(out, "notes"), old("notes"))
    assert Path("counts.gpkg").read_bytes() == OUTPUT.read_bytes()


def test_report_shows_every_row_and_finds_the_moved_scene():
    report = countgeo.report("counts.gpkg")
    assert (report.rows, report.chips, report.scenes_not_shown) == (3, 2, {})
    assert Path("counts.gpkg").read_bytes() == OUTPUT.read_bytes()


def test_train_takes_the_edited_points_as_labels():
    [labelled] = Inputs().open_labelled("west.tif", "counts.gpkg")
    assert labelled.count == sum(EDITED_COUNTS)
    assert len(matched_distances(labelled.dots, ADDED_PX, 0.01)) == len(ADDED_PX)
    tuned = countgeo.train(
        "west.tif", "counts.gpkg", "tuned.safetensors", init="model.safetensors", steps=1
    )
    assert tuned.validation.points.f > 0.8


def test_infer_extends_the_output_and_keeps_the_edited_file(old):
    east = discs(144, 96, scatter(144, 96, share=1))
    scenes = ["west.tif", write_raster("east.tif", east, TRANSFORM @ Affine.translation(384, 0))]
    extended, fresh = infer(scenes, "counts.gpkg").out, infer(scenes, "fresh.gpkg").out
    assert read_layer(extended, "counts")["count"].tolist() == [17, 18, 24]
    for layer in ("counts", "points", "count_map"):
        assert_frame_equal(read_layer(extended, layer), read_layer(fresh, layer))
    assert_same_rows(read_layer(extended, "notes"), old("notes"))
    [kept] = Path().glob("counts.*.gpkg")
    assert kept.read_bytes() == OUTPUT.read_bytes()


def saved_keys(records):
    """Today's code may give the same tiles other keys, so take them from the records' headers."""
    header, start = struct.Struct("<16sQI"), 0
    while start < len(records):
        key, length, _ = header.unpack_from(records, start)
        yield key
        start += header.size + length


def test_every_saved_tile_is_read_whole(old):
    records = (RELEASE / ".counts.gpkg.work" / "tiles").read_bytes()
    with open_journal(Path("counts.gpkg")) as journal:
        tiles = [journal.read(key) for key in saved_keys(records)]
    by_box = {tuple(tile.box): tile for tile in tiles if tile}
    assert len(by_box) == len(old("count_map"))
    for row in old("count_map").itertuples():
        tile = by_box[row.left, row.top, row.right, row.bottom]
        assert (tile.cells.tobytes(), tile.covered.tobytes()) == (row.cells, row.covered)
    assert sum(len(tile.points.xy) for tile in by_box.values()) == len(old("points")) - 1
    assert sum(tile.sums[0].sum() for tile in by_box.values()) == pytest.approx(
        old("counts").gsp_count.sum()
    )
