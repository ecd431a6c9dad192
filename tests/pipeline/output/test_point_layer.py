"""Points that are written in bulk are, to every reader, as GDAL would have written them."""

import numpy as np
import pyarrow as pa
import pyogrio
import pytest

from countgeo_pipeline.output import point_layer
from countgeo_pipeline.output.digests import ColumnsDigest, digest_columns
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer, connect, query, write_layer
from countgeo_pipeline.output.point_layer import points_wkb, write_points
from countgeo_pipeline.output.rtree import RTree, SlowRTree

CRS = "EPSG:32612"
NODE = 51
"""How many entries a node of SQLite's spatial index holds."""


def some_points(rows):
    rng = np.random.default_rng(rows)
    xy = rng.normal(size=(rows, 2)) * (100, 1e6)
    xy[:1] = 0
    columns = {
        "scene": pa.array(["é's.tif"] * rows, pa.string()),
        'a "name"': pa.array(rng.choice(np.array(["", "007", None]), rows), pa.string()),
        "score": pa.array(rng.random(rows).round(1)),
        "field_id": pa.array(2**53 + rng.integers(9, size=rows), mask=rng.random(rows) < 0.2),
        "nothing": pa.nulls(rows, pa.int32()),
        "photo": pa.array([rng.bytes(row % 3 + 1) for row in range(rows)], pa.binary()),
    }
    return xy, pa.table(columns | {GEOMETRY: points_wkb(xy)})


def in_batches(table, size, crs=CRS):
    batches = [table[start : start + size] for start in range(0, len(table), size)]
    return Layer("points", [table[:0], *batches], "Point", crs)


@pytest.mark.parametrize("crs", [CRS, None])
@pytest.mark.parametrize("rows", [0, 1, 700])
def test_the_file_is_as_gdal_writes_it(tmp_path, rows, crs):
    layer = in_batches(some_points(rows)[1], 300, crs)
    write_points(ours := tmp_path / "ours.gpkg", layer)
    write_layer(gdals := tmp_path / "gdals.gpkg", layer)
    for sql in (
        "SELECT *, typeof(score), typeof(field_id) FROM points",
        "SELECT name, sql FROM sqlite_master ORDER BY name",
        "SELECT * FROM gpkg_ogr_contents",
        "SELECT seq FROM sqlite_sequence WHERE seq",
    ):
        assert query(ours, sql) == query(gdals, sql)
    extent = "SELECT min_x, min_y, max_x, max_y FROM gpkg_contents"
    assert query(ours, extent)[0] == pytest.approx(query(gdals, extent)[0])


@pytest.mark.parametrize("filler", [RTree, SlowRTree])
@pytest.mark.parametrize("size", [40, 10_000])
@pytest.mark.parametrize("rows", [1, NODE, NODE + 1, 2 * NODE, NODE**2, NODE**2 + 1, 6000])
def test_the_index_finds_every_point_and_follows_edits(tmp_path, monkeypatch, rows, size, filler):
    monkeypatch.setattr(point_layer, "index_filler", filler)
    path, (xy, table) = tmp_path / "a.gpkg", some_points(rows)
    write_points(path, in_batches(table, size))
    check = "SELECT rtreecheck('rtree_points_geom')"
    assert query(path, check) == [("ok",)]
    bounds = np.array(query(path, "SELECT * FROM rtree_points_geom ORDER BY id"))
    assert bounds[:, 0].tolist() == list(range(1, rows + 1))
    assert ((bounds[:, 1::2] <= xy) & (xy <= bounds[:, 2::2])).all()
    found = pyogrio.raw.read(path, bbox=(0, 0, 50, 1e6), return_fids=True)[1]
    inside = ((xy >= 0) & (xy <= (50, 1e6))).all(axis=1)
    assert sorted(found) == (np.flatnonzero(inside) + 1).tolist()

    with connect(path) as database, database:
        database.execute("DELETE FROM points WHERE fid % 3 = 0")
    pyogrio.write_arrow(
        table, path, "points", geometry_name=GEOMETRY, geometry_type="Point", crs=CRS, append=True
    )
    assert query(path, check) == [("ok",)]
    assert query(path, "SELECT count(*) FROM rtree_points_geom") == [(2 * rows - rows // 3,)]


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM points WHERE fid = 9",
        "ALTER TABLE points ADD COLUMN seen DATE",
        "ALTER TABLE points RENAME COLUMN score TO mark",
    ],
)
def test_a_digest_taken_while_writing_holds_until_an_edit(tmp_path, edit):
    path, layer = tmp_path / "a.gpkg", in_batches(some_points(700)[1], 300)
    write_points(path, layer)
    digest = ColumnsDigest()
    for table in layer.batches:
        digest.add(table)
    assert digest.text() == digest_columns(path, "points")
    with connect(path) as database, database:
        database.execute(edit)
    assert digest.text() != digest_columns(path, "points")
