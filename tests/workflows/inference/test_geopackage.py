"""What `infer` writes, as docs/output.md describes it."""

import datetime as dt
import json
import os
import shutil
import sqlite3
import subprocess
import zlib
from contextlib import closing

import geopandas as gpd
import numpy as np
import pyarrow as pa
import pyogrio
import pytest
import shapely
from affine import Affine

import countgeo
from countgeo_pipeline.output import counts as counts_module
from tests.support import CRS, TRANSFORM, noise, read_layer, read_run, write_fields, write_raster

MEASURES = [
    *("count", "gsp_count", "point_count", "count_low", "count_high"),
    *("area_m2", "count_per_m2", "coverage", "flag"),
]
SYSTEM_PYTHON = "/usr/bin/python3"


def columns(path, layer):
    return pyogrio.read_info(path, layer=layer)["fields"].tolist()


def on_map(shapes):
    return gpd.GeoSeries(shapes).affine_transform(TRANSFORM.to_shapely()).to_numpy()


def write_table(path, shapes, attributes):
    table = pa.table(attributes | {"shape": pa.array(shapely.to_wkb(shapes), pa.binary())})
    names = {"FID": "key", "GEOMETRY_NAME": "shape"}
    pyogrio.write_arrow(
        table, path, geometry_name="shape", geometry_type="Unknown", crs=CRS, layer_options=names
    )


def test_layers_and_columns(calm):
    assert pyogrio.list_layers(calm.out).tolist() == [
        ["counts", "Polygon"],
        ["points", "Point"],
        ["scenes", "Polygon"],
        ["count_map", None],
        ["run", None],
        ["layer_styles", None],
    ]
    assert columns(calm.out, "counts") == ["field_id", *MEASURES]
    assert columns(calm.out, "points") == ["scene", "col", "row", "score", "field_id"]
    assert columns(calm.out, "scenes") == [
        "scene",
        "status",
        "error",
        "resolution_m",
        "seconds",
        "relative_path",
        "absolute_path",
    ]
    counts, run = read_layer(calm.out, "counts"), read_run(calm.out)
    assert counts["count"].tolist() == pytest.approx((counts.gsp_count + counts.point_count) / 2)
    assert counts.area_m2.tolist() == pytest.approx([25_000] * 2, rel=2e-3)
    assert counts.count_per_m2.tolist() == pytest.approx(counts["count"] / counts.area_m2)
    assert (calm.count, calm.points) == pytest.approx(
        (counts["count"].sum(), counts.point_count.sum())
    )
    assert set(read_layer(calm.out, "points").scene) == {"scenes/a.tif"}
    assert run["count_is"] == "0.5 x gsp_count + 0.5 x point_count"
    assert (run["format_version"], run["countgeo_version"]) == ("1", countgeo.__version__)


def test_the_count_map_decodes_as_documented(calm):
    total, ground = 0, []
    for tile in read_layer(calm.out, "count_map").itertuples():
        rows, cols = tile.bottom - tile.top, tile.right - tile.left
        cells = np.frombuffer(tile.cells, "<f2").reshape(rows // 8, cols // 8)
        covered = np.unpackbits(np.frombuffer(zlib.decompress(tile.covered), np.uint8))
        total += (cells * covered.reshape(rows // 8, 8, cols // 8, 8).mean(axis=(1, 3))).sum()
        row, col = np.nonzero(covered.reshape(rows, cols))
        ground.append(Affine(*json.loads(tile.transform)) @ (col + tile.left, row + tile.top))
    assert total == pytest.approx(read_layer(calm.out, "counts").gsp_count.sum(), rel=1e-3)
    x, y = np.hstack(ground)
    assert (len(x), x.min(), y.max()) == (400 * 500, TRANSFORM.c, TRANSFORM.f)


def test_no_points(job, calm):
    out = countgeo.infer("scenes", fields="fields.gpkg", points=False).out
    counts = read_layer(out, "counts")
    assert counts.point_count.isna().all()
    assert counts["count"].tolist() == pytest.approx(read_layer(calm.out, "counts").gsp_count)
    assert read_layer(out, "points").empty
    assert read_run(out)["count_is"] == "gsp_count"


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_plain_images_are_counted_apart_in_pixel_space(job):
    names = [write_raster(f"{n}.png", noise(90, 120, seed=n), None, None, "PNG") for n in (1, 2)]
    out = countgeo.infer(names, resolution=0.5).out
    counts, points = read_layer(out, "counts"), read_layer(out, "points")
    assert counts.scene.tolist() == names
    assert counts.total_bounds.tolist() == [0, -90, 120, 0]
    assert counts.area_m2.tolist() == [90 * 120 / 4] * 2
    assert points.scene.value_counts()[names].tolist() == counts.point_count.tolist()
    assert np.allclose(points.get_coordinates(), points[["col", "row"]] * [1, -1])


def test_geometry_is_in_the_crs_of_the_fields(job, calm):
    gpd.read_file("fields.gpkg").to_crs(4326).to_file("lonlat.geojson")
    out = countgeo.infer("scenes", fields="lonlat.geojson").out
    assert {read_layer(out, name).crs.to_epsg() for name in ("counts", "points", "scenes")} == {
        4326
    }
    counts, expected = read_layer(out, "counts"), read_layer(calm.out, "counts")
    assert counts["count"].tolist() == pytest.approx(expected["count"], rel=2e-3)
    inside = read_layer(out, "points").sjoin(counts, predicate="within")
    assert len(inside) == pytest.approx(expected.point_count.sum(), abs=3)
    assert (inside.field_id_left == inside.field_id_right).all()


@pytest.mark.parametrize(
    ("options", "column", "values"),
    [
        ({"overlap": "separate"}, "scene", ["scenes/a.tif", "scenes/b.tif"]),
        ({"group_by": r"(\w)\.tif"}, "group", ["a", "b"]),
    ],
)
def test_a_row_for_each_field_and_flight(job, options, column, values):
    write_raster("scenes/b.tif", noise(400, 250, seed=1))
    counts = read_layer(countgeo.infer("scenes", fields="fields.gpkg", **options).out, "counts")
    assert counts.field_id.tolist() == [1, 1, 2, 2]
    assert counts[column].tolist() == values * 2
    assert counts.coverage.tolist() == [1, 1, 1, 0]


def test_counts_are_written_in_batches(job, monkeypatch):
    write_raster("scenes/b.tif", noise(100, 250, seed=1))
    boxes = [shapely.box(x, 0, x + 50, 50) for x in range(0, 500, 100)]
    write_fields("fields.gpkg", boxes, name=list("vwxyz"))
    options = {"fields": "fields.gpkg", "overlap": "separate"}
    whole = read_layer(countgeo.infer("scenes", **options).out, "counts")
    (job / "counts.gpkg").unlink()
    sizes, wkb = [], counts_module._wkb
    monkeypatch.setattr(counts_module, "_BATCH_ROWS", 3)
    monkeypatch.setattr(counts_module, "_wkb", lambda s: sizes.append(len(s)) or wkb(s))
    assert read_layer(countgeo.infer("scenes", **options).out, "counts").equals(whole)
    assert sizes == [2, 2, 2, 1]


def test_the_users_columns_come_out_unchanged(job):
    theirs = {
        "plot": pa.array(["007", "010"]),
        "rep": pa.array([None, 3], pa.int32()),
        "small": pa.array([None, 3], pa.int16()),
        "barcode": pa.array([2**53 + 1, None]),
        "yield": pa.array([0.1, None]),
        "single": pa.array([0.1, None], pa.float32()),
        "sown": pa.array([dt.date(2024, 2, 29), None]),
        "flown": pa.array(
            [dt.datetime(2024, 5, 6, 7, 8, 9, 123000, dt.UTC), None], pa.timestamp("ms", "UTC")
        ),
        "watered": pa.array([False, None]),
        "variété": pa.array(["Größe 麦", ""]),
        'it\'s "odd"; --': pa.array(["'); DROP TABLE counts; --", None]),
        "photo": pa.array([b"\0\1", None]),
        "nothing": pa.array([None, None], pa.string()),
        "fid": pa.array([5, 5]),
        "geom": pa.array(["a", "b"]),
    }
    clashing = {
        "Count": pa.array([1, 2]),
        "field_id": pa.array(["x", "x"]),
        "flag": pa.array([1, 0]),
    }
    write_table("mine.gpkg", on_map([shapely.box(0, 0, 50, 50)] * 2), theirs | clashing)
    out = countgeo.infer("scenes", fields="mine.gpkg", id_column="plot").out

    def stored(path, layer):
        with closing(sqlite3.connect(path)) as file:
            kinds = file.execute("SELECT name, type FROM pragma_table_info(?)", [layer]).fetchall()
            values = zip(*file.execute(f"SELECT * FROM {layer}"), strict=True)
            return {name: (kind, its) for (name, kind), its in zip(kinds, values, strict=True)}

    before, after = stored("mine.gpkg", "mine"), stored(out, "counts")
    assert {name: after[name] for name in theirs} == {name: before[name] for name in theirs}
    assert [after[f"input_{name}"] for name in clashing] == [before[name] for name in clashing]
    assert after["field_id"] == before["plot"]
    assert set(read_layer(out, "points").field_id.dropna()) == {"007"}


def test_odd_geometry_keeps_its_row(job):
    square = on_map([shapely.box(0, 0, 50, 50)])[0]
    shapes = [shapely.force_3d(square, 12), shapely.Polygon(), None, shapely.MultiPolygon([square])]
    write_table("odd.gpkg", shapes, {"n": pa.array(range(4))})
    counts = read_layer(countgeo.infer("scenes", fields="odd.gpkg").out, "counts")
    assert counts.n.tolist() == [0, 1, 2, 3]
    assert counts["count"].isna().tolist() == [False, True, True, False]
    assert counts["count"][0] == counts["count"][3]
    assert set(shapely.get_coordinates(counts.geometry[0], include_z=True)[:, 2]) == {12}
    assert counts.geometry[1].is_empty
    assert counts.geometry[2] is None


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("kind", ["usual", "extended", "empty", "no CRS", "odd fields"])
def test_gdal_finds_no_fault(job, kind):
    if not shutil.which("ogrinfo") or subprocess.call([SYSTEM_PYTHON, "-c", "import osgeo_utils"]):
        missing = "Debian's gdal-bin and python3-gdal are not installed."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    scenes, options = ["scenes"], {}
    if kind == "extended":
        countgeo.infer(scenes)
        scenes.append("absent.tif")
    elif kind == "empty":
        write_raster("scenes/a.tif", noise(50, 50) * 0, nodata=0)
    elif kind == "no CRS":
        scenes = [write_raster("a.png", noise(50, 50), None, None, "PNG")]
        options = {"resolution": 0.5}
    elif kind == "odd fields":
        square = shapely.force_3d(on_map([shapely.box(0, 0, 50, 50)])[0], 12)
        write_table("odd.gpkg", [square, None], {"fid": pa.array([1, 1])})
        options = {"fields": "odd.gpkg"}
    else:
        options = {"fields": write_fields("f.shp", [shapely.box(0, 0, 50, 50)], name=["é"])}
    out = countgeo.infer(scenes, **options).out
    validator = [SYSTEM_PYTHON, "-m", "osgeo_utils.samples.validate_gpkg", "--warning-as-error"]
    for command in (["ogrinfo", "-ro", "-al"], [*validator, "--extra"]):
        checked = subprocess.run([*command, out], capture_output=True, text=True)
        assert (checked.returncode, checked.stderr) == (0, ""), checked.stdout[-500:]
