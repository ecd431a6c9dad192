import geopandas as gpd
import pytest
from affine import Affine

import countgeo
from countgeo.errors import ModelError
from countgeo.inputs.model_store import open_model
from countgeo_pipeline.statistics.metrics import matched_distances
from tests.support import noise, read_layer, write_raster
from tests.workflows.streets import streets


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_tree_model_counts_four_bands_and_rgb_with_intervals(tmp_path):
    scenes = [write_raster(tmp_path / f"{bands}.tif", noise(96, 96, bands)) for bands in (3, 4)]
    result = countgeo.infer(scenes, model="trees", overlap="separate")
    counts = gpd.read_file(result.out, layer="counts")
    assert counts.coverage.tolist() == pytest.approx([1, 1])
    assert (counts.count_high > counts["count"]).all()


@pytest.mark.parametrize("bands", [4, 3])
def test_it_finds_drawn_trees(bands):
    pixels, trees = streets()
    scene = write_raster("a.tif", pixels[:bands], Affine(0.6, 0, 480_000, 0, -0.6, 5_400_000))
    out = countgeo.infer(scene, model="trees", precision="fp32").out
    counts, points = read_layer(out, "counts"), read_layer(out, "points")
    errors_px = matched_distances(points[["col", "row"]].to_numpy(), trees, 5)
    assert 2 * len(errors_px) / (len(points) + len(trees)) > 0.95  # The F-score.
    assert counts["count"][0] == pytest.approx(len(trees), rel=0.05)


def test_it_is_listed_and_never_chosen_unasked():
    with pytest.raises(ModelError, match=r"bundled model \(trees\)"):
        open_model(None)


def test_a_file_of_its_name_comes_first(tmp_path, lively_model):
    assert open_model("trees").name == "trees"
    (tmp_path / "trees").write_bytes(lively_model.read_bytes())
    assert open_model("trees").data == lively_model.read_bytes()
