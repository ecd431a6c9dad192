import json

import pytest
import shapely
from affine import Affine
from click.testing import CliRunner

import countgeo
from countgeo.cli.main import cli
from tests.support import TRANSFORM, noise, scatter, write_dots, write_fields, write_raster


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster("a.tif", noise(100, 200), nodata=0)
    write_raster(
        "b.tif", noise(200, 200), TRANSFORM @ Affine.translation(200, 0) @ Affine.scale(0.5)
    )
    write_fields("plots.gpkg", [shapely.box(150, 10, 250, 90), None], plot=["1", "2"])


def test_what_it_sees_and_what_infer_would_do(lively_model, tmp_path):
    before = set(tmp_path.iterdir())
    result = CliRunner().invoke(
        cli, ["inspect", ".", "--fields", "plots.gpkg", "--model", lively_model]
    )
    assert result.exit_code == 0
    for line in (
        "a.tif: 200 x 100 px, 0.5 m, EPSG:32631, bands 1,2,3, uint8 from 0 to 255, no-data 0",
        "plots.gpkg: 2 rows, EPSG:32631",
        "Takes 3 bands at 0.5 m",
        "1 of 2 scenes would be resampled",
        "2 rows, in which count is",
        "1 rows have no area",
        "No problems found.",
    ):
        assert result.output.count(line) == 1
    assert set(tmp_path.iterdir()) == before


def test_every_problem_at_once(lively_model):
    write_raster("again.tif", noise(100, 200))
    write_raster("grey.tif", noise(50, 50, 1), TRANSFORM @ Affine.translation(0, 500))
    write_fields("far.gpkg", [shapely.box(9000, 0, 9100, 50)])
    arguments = ["inspect", ".", "gone.tif", "*.jpg", "--fields", "far.gpkg", "--json"]
    result = CliRunner().invoke(cli, [*arguments, "--model", lively_model])
    assert result.exit_code == 2
    causes = ["does not exist", "holds no images", "lies on any", "repeat flights", "has 1 bands"]
    problems = json.loads(result.stdout)["problems"]
    assert [cause in problem for cause, problem in zip(causes, problems, strict=True)] == [True] * 5


def test_labels_and_a_model_together(lively_model):
    dots = scatter(100, 200)
    write_dots("dots.gpkg", [*dots, dots[0]])
    found = countgeo.inspect("a.tif", "dots.gpkg", model=lively_model, bands=[1])
    assert found.labels[0].startswith(f"{len(dots)} objects, as dots, on 1 of 1 images")
    assert found.labels[1].startswith("train would work at")
    assert found.warnings == ["Left out 1 labels that are duplicates, first in dots.gpkg."]
    assert ["has 1 bands" in problem for problem in found.problems] == [True]


def test_a_model_or_fields_alone(lively_model):
    assert countgeo.inspect(model=lively_model).model
    assert countgeo.inspect(fields="plots.gpkg").fields[1] == "Columns: plot"
    assert "There is no model" in countgeo.inspect().problems[0]
    assert "Give those too" in countgeo.inspect(labels="plots.gpkg").problems[0]


@pytest.mark.parametrize(
    ("shape", "dotted"),
    [((200, 500), 200), ((48, 24), 24)],
    ids=["partly dotted", "too little to hold out"],
)
def test_labels_are_refused_as_train_refuses_them(shape, dotted):
    write_raster("c.tif", noise(*shape))
    write_dots("c.gpkg", scatter(shape[0], dotted, share=1))
    with pytest.raises(countgeo.InputError) as refusal:
        countgeo.train("c.tif", "c.gpkg", steps=1)
    assert countgeo.inspect("c.tif", "c.gpkg").problems == [str(refusal.value)]
