import json

import numpy as np
import pytest
import shapely
from affine import Affine
from click.testing import CliRunner

import countgeo
from countgeo.cli.main import cli
from tests.support import (
    TRANSFORM,
    discs,
    noise,
    read_layer,
    scatter,
    write_dots,
    write_fields,
    write_raster,
)


@pytest.fixture
def images(tmp_path):
    """Three images, one of them empty, with their labels beside them."""
    folder = tmp_path / "images"
    folder.mkdir()
    for seed, share in enumerate([0.3, 0.6, 0]):
        dots = scatter(200, 200, share=share, seed=seed)
        write_raster(folder / f"{seed}.tif", discs(200, 200, dots))
        write_dots(folder / f"{seed}.geojson", dots)
    return folder


def test_it_scores_the_counts_that_infer_writes(images, tmp_path, lively_model):
    out = countgeo.infer(images, tmp_path / "c.gpkg", model=lively_model, overlap="separate").out
    counts, accuracy = read_layer(out, "counts"), countgeo.evaluate(images, model=lively_model)
    true = np.array([len(scatter(200, 200, share=s, seed=i)) for i, s in enumerate([0.3, 0.6, 0])])
    for kind in ("count", "gsp_count", "point_count"):
        errors, metrics = counts[kind].to_numpy() - true, getattr(accuracy, kind)
        assert metrics.mae == pytest.approx(np.abs(errors).mean(), rel=1e-3)
        assert metrics.percent_mae == pytest.approx(
            100 * np.abs(errors[:2] / true[:2]).mean(), rel=1e-3
        )


def test_the_table_and_the_json_agree(images, disc_model):
    command = ["evaluate", str(images), "--model", str(disc_model), "--radius", "2m"]
    table = CliRunner().invoke(cli, command).stdout
    result = json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout)
    assert result["samples"] == 3
    assert f"F {result['points']['f']:.3f}" in table
    assert f"{result['gsp_count']['rmse']:.2f}" in table


def test_a_radius_in_metres_is_that_many_pixels(images, disc_model):
    metres, pixels = (
        countgeo.evaluate(images, model=disc_model, radius=r).points for r in ("0.5m", "1px")
    )
    assert metres.f == pixels.f
    assert metres.position_error == pytest.approx(pixels.position_error / 2)


def test_fields_are_scored_one_by_one(images, tmp_path, disc_model):
    halves = write_fields(
        tmp_path / "f.gpkg", [shapely.box(0, 0, 96, 200), shapely.box(96, 0, 200, 200)]
    )
    whole, by_field = (
        countgeo.evaluate(images, model=disc_model, fields=f, unlabelled="empty")
        for f in (None, halves)
    )
    assert (by_field.samples, by_field.objects) == (6, whole.objects)
    assert by_field.gsp_count.percent_bias == pytest.approx(whole.gsp_count.percent_bias, abs=1e-3)


def test_a_wrong_band_count_is_refused(images, lively_model):
    write_raster(images / "0.tif", noise(200, 200, bands=5))
    with pytest.raises(countgeo.InputError, match="5 bands"):
        countgeo.evaluate(images / "0.tif", model=lively_model)


def test_only_some_fields_are_dotted(tmp_path, lively_model):
    dots = scatter(96, 192, share=1)
    scene = write_raster(tmp_path / "a.tif", discs(96, 192, dots))
    plots = [shapely.box(left, 0, left + 48, 96) for left in range(0, 192, 48)]
    fields = write_fields(tmp_path / "plots.gpkg", plots, plot=["A", "B", "C", "D"])
    write_dots(tmp_path / "a.geojson", dots[dots[:, 0] < 96])
    options = ["--model", lively_model, "--fields", fields, "--id-column", "plot"]
    command = list(map(str, ["evaluate", scene, *options]))
    assert "2 of the 4 regions" in CliRunner().invoke(cli, command).output
    command += ["--unlabelled", "unknown"]
    rows = json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout)["rows"]
    assert [(row["name"], row["true"]) for row in rows] == [("A", 8), ("B", 8)]
    printed = CliRunner().invoke(cli, command).stdout.splitlines()
    assert printed[2].split() == ["B", "8", f"{rows[1]['count']:.2f}"]


@pytest.mark.parametrize("overlap", [0, 48])
@pytest.mark.parametrize("labels", ["dots.gpkg", "counts.csv"])
def test_a_field_across_two_images_is_scored_once(tmp_path, disc_model, overlap, labels):
    dots = scatter(96, 384, share=1)
    pixels, tiles = discs(96, 384, dots), [tmp_path / "a.tif", tmp_path / "b.tif"]
    write_raster(tiles[0], pixels[:, :, : 192 + overlap])
    write_raster(tiles[1], pixels[:, :, 192:], TRANSFORM @ Affine.translation(192, 0))
    plots = [shapely.box(96, 0, 288, 96), shapely.box(192, 0, 216, 96)]
    fields = write_fields(tmp_path / "plots.gpkg", plots, field_id=[7, 8])
    write_dots(tmp_path / "dots.gpkg", dots)
    (tmp_path / "counts.csv").write_text("plot,count\n7,32\n8,4")
    result = countgeo.evaluate(tiles, tmp_path / labels, model=disc_model, fields=fields)
    assert sorted((row.name, row.true) for row in result.rows) == [("7", 32), ("8", 4)]
    assert (result.samples, result.count.mae < 2) == (2, True)
