"""The figures that `infer` prints and returns, and that its report shows."""

import csv
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import shapely

import countgeo
from tests.support import noise, read_layer, write_fields, write_raster
from tests.workflows.rig import run_cli


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch, lively_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COUNTGEO_MODEL", str(lively_model))
    for seed, date in enumerate(("june", "may")):
        Path(date).mkdir()
        write_raster(f"{date}/a.tif", noise(96, 96, seed=seed))
    write_fields("fields.gpkg", [shapely.box(0, 0, 50, 50)], rate=[0.123456])


def report_text():
    page = countgeo.report(chips=0).out.read_text()
    return " ".join(re.sub("<[^>]*>", " ", page).split())


@pytest.mark.parametrize(
    "options", [["--group-by", "folder", "--fields", "fields.gpkg"], ["--overlap", "separate"]]
)
def test_dates_are_never_summed(options):
    printed = run_cli("infer", "june", "may", *options).stdout
    result = json.loads(run_cli("infer", "june", "may", *options, "--json").stdout)
    rows, report = read_layer("counts.gpkg", "counts"), report_text()

    assert (result["count"], result["points"], result["rows"]) == (None, None, 2)
    assert len(re.findall(r"count \d", printed)) == len(result["groups"]) == 2
    for group, (_, row) in zip(result["groups"], rows.iterrows(), strict=True):
        name, count, points = row.get("group", row.get("scene")), row["count"], row.point_count
        assert (group["name"], group["count"], group["points"]) == (name, count, points)
        assert f"{name}: count {count:.0f}, rows 1, points {points}" in printed
        assert f"{name} {count:.0f} 1 {group['rows_flagged']} 0 {points}" in report


def test_points_outside_the_fields_are_told_apart():
    result = countgeo.infer("may", fields="fields.gpkg")
    assert result.points == read_layer(result.out, "counts").point_count[0]
    assert result.points_outside == len(read_layer(result.out, "points")) - result.points > 0
    assert f"{result.points} points and {result.points_outside} outside" in report_text()

    stored = {"count": 1, "rows": 1, "rows_not_covered": 0, "rows_flagged": 0, "points": 999}
    with closing(sqlite3.connect(result.out)) as database, database:  # As 0.1.0 wrote them.
        text = json.dumps(stored | {"has_intervals": False})
        database.execute("UPDATE run SET value = ? WHERE setting = 'totals'", [text])
    assert countgeo.infer("may", fields="fields.gpkg").points == result.points


def test_there_is_no_number_where_nothing_was_seen():
    pixels = noise(96, 96)
    pixels[:, :60, :60] = 0
    write_raster("masked.tif", pixels, nodata=0)
    arguments = "infer", "masked.tif", "--fields", "fields.gpkg"
    assert "no count (nothing is covered), rows 1, in" in run_cli(*arguments).stdout
    result = json.loads(run_cli(*arguments, "--json").stdout)
    assert (result["count"], result["points"]) == (None, None)
    assert "\N{EN DASH} counted nothing is covered" in report_text()


def test_a_huge_field_gets_the_count_of_its_covered_part():
    write_fields("huge.gpkg", [shapely.box(-3e5, -3e5, 3e5, 3e5)])
    whole = countgeo.infer("may")
    for result in (
        countgeo.infer("may", "in.gpkg", fields="huge.gpkg"),
        countgeo.recount(whole.out, "huge.gpkg"),
    ):
        assert (result.count, result.points) == pytest.approx((whole.count, whole.points), rel=1e-3)
        [row] = read_layer(result.out, "counts").itertuples()
        assert row.coverage == pytest.approx(96**2 / 6e5**2)
        assert "partly covered" in row.flag


def test_counts_in_a_csv_have_two_decimals():
    result = countgeo.infer("may", fields="fields.gpkg", csv="a.csv")
    [row] = csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines())
    assert (row["count"], row["rate"]) == (f"{np.round(result.count, 2):.2f}", "0.123456")
    assert re.fullmatch(r"-?\d+\.\d\d", row["gsp_count"])
