import geopandas as gpd
import pytest

import countgeo
from countgeo.errors import ModelError
from countgeo.inputs.model_store import open_model
from tests.support import noise, write_raster


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_tree_model_counts_four_bands_and_rgb_with_intervals(tmp_path, caplog):
    scenes = [write_raster(tmp_path / f"{bands}.tif", noise(96, 96, bands)) for bands in (3, 4)]
    result = countgeo.infer(scenes, model="trees", overlap="separate")
    counts = gpd.read_file(result.out, layer="counts")
    assert counts.coverage.tolist() == pytest.approx([1, 1])
    assert (counts.count_high > counts["count"]).all()
    assert "3.tif, are read as RGB" in caplog.text


def test_it_is_listed_and_never_chosen_unasked():
    with pytest.raises(ModelError, match=r"bundled model \(trees\)"):
        open_model(None)


def test_a_file_of_its_name_comes_first(tmp_path, lively_model):
    assert open_model("trees").name == "trees"
    (tmp_path / "trees").write_bytes(lively_model.read_bytes())
    assert open_model("trees").data == lively_model.read_bytes()
