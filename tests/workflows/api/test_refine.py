import numpy as np
import pandas as pd
import pytest

import countgeo
from tests.support import discs, read_layer, scatter, write_dots, write_raster

DOTS = scatter(256, 256, spacing=32, share=0.6)
JITTERED = DOTS + np.random.default_rng(0).uniform(-3, 3, DOTS.shape)


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "a.tif", discs(256, 320, DOTS))


def test_labels_move_onto_their_objects_and_a_false_one_is_doubted(scene, tmp_path, disc_model):
    labels = write_dots(tmp_path / "labels.gpkg", np.vstack([JITTERED, [(300, 100)]]))
    before = labels.read_bytes()
    result = countgeo.refine(scene, labels, tmp_path / "refined.gpkg", model=disc_model)
    points = read_layer(result.out, "points")

    error_before, error_after = (
        np.hypot(*(xy - DOTS).T).mean() for xy in (JITTERED, points[["col", "row"]].to_numpy()[:-1])
    )
    assert error_after < error_before / 2
    assert points.doubtful.tolist() == [False] * len(DOTS) + [True]
    assert points.shift_px.iloc[-1] == 0
    assert labels.read_bytes() == before


@pytest.mark.parametrize("name", ["refined.gpkg", "refined.csv"])
def test_its_output_can_be_used_as_labels(scene, tmp_path, disc_model, name):
    labels = write_dots(tmp_path / "labels.gpkg", JITTERED)
    refined = countgeo.refine(scene, labels, tmp_path / name, model=disc_model).out
    before, after = (countgeo.evaluate(scene, path, model=disc_model) for path in (labels, refined))
    assert after.objects == len(DOTS)
    assert after.points.position_error < before.points.position_error


def test_a_file_name_stays_text_in_a_spreadsheet(scene, tmp_path, disc_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene.rename("=1+1.tif")
    countgeo.refine("=1+1.tif", write_dots(tmp_path / "l.gpkg", DOTS), "out.csv", model=disc_model)
    assert set(pd.read_csv("out.csv").scene) == {"./=1+1.tif"}


@pytest.mark.parametrize("given", ["a.gpkg", ".", None])
def test_the_labels_are_never_the_output(scene, tmp_path, disc_model, given):
    labels = write_dots(tmp_path / "a.gpkg", DOTS)
    with pytest.raises(countgeo.InputError, match="one of the inputs"):
        countgeo.refine(scene, given and tmp_path / given, labels, model=disc_model, overwrite=True)
