import sqlite3
import subprocess
import sys
from contextlib import closing

import geopandas as gpd
import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine
from pandas.testing import assert_frame_equal

import countgeo
from countgeo.api import recount
from tests.support import CRS, TRANSFORM, discs, read_layer, scatter, write_fields, write_raster

SEEDS = shapely.multipoints(np.random.default_rng(0).random((30, 2)) * (420, 200))
PARCELS = shapely.get_parts(shapely.voronoi_polygons(SEEDS)) & shapely.box(-30, -9, 480, 230)
BESIDE = TRANSFORM @ Affine.translation(200, 0)


def lay_out(kind):
    """Two scenes, one of them with a cloud and a hole, and the options that count them."""
    first, second = (discs(200, 220, scatter(200, 220, seed=seed)) for seed in (1, 2))
    first[:, :90, :90], first[:, 141:170, 53:100] = 240, 0
    if kind == "plain":
        write_fields("new.gpkg", PARCELS, Affine.scale(1, -1), None, name=range(30))
        write_raster("scenes/a.tif", first, None, None, nodata=0)
        write_raster("scenes/b.tif", second, None, None)
        return {"resolution": 0.5}
    write_fields("new.gpkg", PARCELS, name=range(30))
    write_raster("scenes/a.tif", first, nodata=0)
    if kind == "mosaic":
        write_raster("scenes/b.tif", second, BESIDE @ Affine.rotation(9) @ Affine.scale(0.8))
        gpd.read_file("new.gpkg").to_crs(4326).to_file("new.gpkg")
        return {}
    write_raster("scenes/b.tif", second, BESIDE)
    return {"group_by": r"(\w)\.tif", "points": kind == "groups"}


@pytest.mark.filterwarnings("ignore:'crs' was not provided", "ignore:Dataset has no geotransform")
@pytest.mark.parametrize("kind", ["mosaic", "groups", "no points", "plain"])
def test_it_equals_a_fresh_run(job, disc_model, kind):
    options = lay_out(kind) | {"model": disc_model, "precision": "fp32"}
    countgeo.infer("scenes", tile_size=128, **options)
    reading = {"fields": "new.gpkg", "id_column": "name"}
    fresh = countgeo.infer("scenes", "fresh.gpkg", **reading, **options).out
    again = countgeo.recount("counts.gpkg", **reading).out
    counts = read_layer(again, "counts")
    assert_frame_equal(counts, read_layer(fresh, "counts"), rtol=1e-3, atol=1e-3)
    assert counts.count_low.notna().any()
    assert counts.flag.str.contains("unlike").any()
    points, expected = (
        read_layer(path, "points").dropna(subset="field_id").round(2) for path in (again, fresh)
    )
    assert points.crs == expected.crs
    assert sorted(points.field_id) == sorted(expected.field_id)
    assert_frame_equal(*(read_layer(p, "scenes").drop(columns="seconds") for p in (again, fresh)))


def test_skipped_ground_is_not_covered_until_infer_counts_it(job):
    write_fields("small.gpkg", [shapely.box(0, 0, 50, 50)])
    countgeo.infer("scenes", fields="small.gpkg")
    out = countgeo.recount("counts.gpkg", "fields.gpkg").out
    counts = read_layer(out, "counts")
    assert 0 < counts.coverage[0] < 0.3
    assert counts.flag.str.split(";").str[0].tolist() == ["partly covered", "not covered"]
    assert counts["count"].isna().tolist() == [False, True]
    countgeo.infer("scenes", out, fields="fields.gpkg")
    assert read_layer(out, "counts").coverage.tolist() == [1, 1]


def test_nothing_is_lost(job, calm):
    source = job / "counts.gpkg"
    source.write_bytes(calm.out.read_bytes())
    notes = gpd.GeoDataFrame(geometry=[shapely.Point(TRANSFORM @ (9, 9))], crs=CRS)
    notes.to_file(source, layer="notes")
    pyogrio.write_dataframe(notes, source, layer="points", append=True)
    before = source.read_bytes()

    result = countgeo.recount(source, "fields.gpkg")
    assert result.out == job / "counts-recount.gpkg"
    assert read_layer(result.out, "notes").equals(notes)
    added = read_layer(result.out, "counts").point_count - read_layer(source, "counts").point_count
    assert added.tolist() == [1, 0]
    with pytest.raises(countgeo.InputError, match="would be lost"):
        countgeo.recount(source, "fields.gpkg")
    with pytest.raises(countgeo.InputError, match="one of the inputs"):
        countgeo.recount(source, "fields.gpkg", source, overwrite=True)
    assert source.read_bytes() == before

    pyogrio.write_dataframe(notes, result.out, layer="points", append=True)
    edited = result.out.read_bytes()
    for _ in range(2):
        countgeo.recount(source, "fields.gpkg", overwrite=True)
    [copy] = job.glob("counts-recount.*.gpkg")
    assert copy.read_bytes() == edited


def test_bad_input_is_refused(job, calm):
    write_fields("far.gpkg", [shapely.box(9000, 0, 9100, 100)])
    for name, damage in {
        "damaged.gpkg": "UPDATE count_map SET covered = x'00'",
        "rules.gpkg": "UPDATE run SET value = 'x' WHERE setting = 'rules'",
        "names.gpkg": "ALTER TABLE scenes DROP COLUMN scene",
    }.items():
        (job / name).write_bytes(calm.out.read_bytes())
        with closing(sqlite3.connect(name)) as file, file:
            file.execute(damage)
    for counts, fields, words in [
        ("absent.gpkg", "fields.gpkg", "absent.gpkg does not exist"),
        ("far.gpkg", "fields.gpkg", "far.gpkg is not an output"),
        ("damaged.gpkg", "fields.gpkg", "damaged.gpkg is damaged"),
        ("rules.gpkg", "fields.gpkg", "run layer of rules.gpkg is damaged"),
        ("names.gpkg", "fields.gpkg", "lost the column scene"),
        ("http://127.0.0.1/c.gpkg?token=secret", "fields.gpkg", r"/c\.gpkg is a URL"),
        (calm.out, "far.gpkg", "No polygon in far.gpkg"),
        (calm.out, None, "needs --fields"),
    ]:
        with pytest.raises(countgeo.InputError, match=words):
            countgeo.recount(counts, fields, "new.gpkg")
    assert not list(job.glob("*new.gpkg*"))


def test_a_source_that_is_replaced_meanwhile_is_not_mixed_in(job, calm, monkeypatch):
    source, publish = job / "counts.gpkg", recount.publish
    source.write_bytes(calm.out.read_bytes())

    def publish_late(*arguments, **options):
        monkeypatch.setattr(recount, "publish", publish)
        countgeo.recount(calm.out, "fields.gpkg", source, overwrite=True)
        return publish(*arguments, **options)

    monkeypatch.setattr(recount, "publish", publish_late)
    with pytest.raises(countgeo.InputError, match="changed while it was read"):
        countgeo.recount(source, "fields.gpkg")
    assert not (job / "counts-recount.gpkg").exists()


def test_the_command_needs_no_torch_model_or_scene(tmp_path, calm):
    fields = write_fields(tmp_path / "f.gpkg", [shapely.box(0, 0, 500, 400)])
    command = ["countgeo", "recount", calm.out, "--fields", fields, "--out", "new.gpkg"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert f"rows 1, points {calm.points:,}" in done.stdout
    assert not {"torch", "distributed"} & set(done.stderr.split())
