"""The styles, and the files that are made from an output."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from pandas.testing import assert_frame_equal

import countgeo
from countgeo_pipeline.output.geopackage import query
from tests.support import CRS, TRANSFORM, noise, read_layer, write_fields, write_raster
from tests.workflows import rig

TEXTS = {
    "=1+1": "'=1+1",
    "+N": "'+N",
    " @SUM(A1)": "' @SUM(A1)",
    "\tx": "'\tx",
    "a;=b": "a;'=b",
    "a\r\n=b": "a\r\n'=b",
    "-5": "-5",
    'Größe, "麦"\n2': 'Größe, "麦"\n2',
}


def test_tables_hold_the_counts_layer_and_no_formula(job):
    boxes = [shapely.box(x, 0, x + 90, 50) for x in range(0, 800, 100)]
    write_fields("fields.gpkg", boxes, **{"=name": list(TEXTS), "height": [-1.5] * 8})
    exports = ["--csv", "t.csv", "--parquet", "t.parquet"]
    assert rig.run_cli("infer", "scenes", "--fields", "fields.gpkg", *exports).exit_code == 0
    counts = read_layer("counts.gpkg", "counts")
    with Path("t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=name"] for row in rows] == list(TEXTS.values())
    assert {row["height"] for row in rows} == {"-1.5"}
    assert np.array_equal(
        [float(r["count"] or "nan") for r in rows], counts["count"].round(2), True
    )
    stored = gpd.read_parquet("t.parquet")
    assert_frame_equal(stored, counts)
    assert stored.crs == CRS


def test_lists_and_objects_are_text_in_the_csv(job):
    fields = write_fields(job / "f.geojson", [shapely.box(0, 0, 50, 50)])
    collection = json.loads(fields.read_text())
    collection["features"][0]["properties"] = {"sown": [1, 2], "notes": {"a": "b;=c"}}
    fields.write_text(json.dumps(collection))
    countgeo.infer("scenes", fields=fields, csv="t.csv")
    [row] = csv.DictReader(Path("t.csv").read_text("utf-8-sig").splitlines())
    assert (json.loads(row["sown"]), json.loads(row["notes"])) == ([1, 2], {"a": "b;'=c"})


def test_a_rerun_renews_an_export_and_keeps_an_edited_one(job):
    table = job / "t.csv"
    countgeo.infer("scenes")
    assert countgeo.infer("scenes", csv=table).exports == [table]
    before = table.stat().st_mtime_ns
    countgeo.infer("scenes", csv=table)
    assert table.stat().st_mtime_ns == before
    write_raster("scenes/b.tif", noise(50, 50), TRANSFORM @ Affine.translation(900, 0))
    countgeo.infer("scenes", csv=table)
    assert (len(table.read_text().splitlines()), list(job.glob("t.*.csv"))) == (3, [])
    table.write_text("my notes")
    countgeo.infer("scenes", csv=table)
    assert [copy.read_text() for copy in job.glob("t.*.csv")] == ["my notes"]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"csv": "t.xlsx"}, "must end in .csv"),
        ({"density": "scenes/a.tif"}, "one of the inputs. Choose another --density"),
        ({"density": "scenes/d.tif"}, "take it for a scene"),
    ],
)
def test_a_bad_place_is_refused_first(job, option, words):
    with pytest.raises(countgeo.InputError, match=words):
        countgeo.infer("scenes", **option)
    assert not (job / "counts.gpkg").exists()


def test_a_density_neither_replaces_a_scene_nor_joins_a_glob(job):
    scenes = [write_raster(f"trial.{month}.tif", noise(50, 50)) for month in ("may", "june")]
    with pytest.raises(countgeo.InputError, match=r"trial\.may\.tif is one of the inputs"):
        countgeo.infer(scenes, group_by="may|june", density="trial.tif")
    with pytest.raises(countgeo.InputError, match="take it for a scene"):
        countgeo.infer("scenes/*.tif", density="scenes/d.tif")


def test_the_density_adds_up_to_the_count_on_any_grids(job):
    turned = TRANSFORM @ Affine.translation(600, 0) @ Affine.rotation(20)
    write_raster("scenes/b.tif", noise(150, 150), turned)
    countgeo.infer("scenes", density="d.tif", tile_size=128)
    counts = read_layer("counts.gpkg", "counts")
    with rasterio.open("d.tif") as raster:
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (raster.crs, raster.res) == (CRS, (4, 4))
        cells, gap = raster.read(1), raster.index(*TRANSFORM @ (520, 10))[1]
    assert np.isnan(cells[:, gap]).all()
    assert np.nansum(cells[:, :gap]) == pytest.approx(counts.gsp_count[0], rel=1e-3)
    assert np.nansum(cells[:, gap:]) == pytest.approx(counts.gsp_count[1], rel=5e-3)


def test_each_flight_has_its_own_density(job):
    write_raster("scenes/b.tif", noise(100, 100))
    result = countgeo.infer("scenes", density="d.tif", overlap="separate")
    assert [path.name for path in result.exports] == ["d.scenes_a_tif.tif", "d.scenes_b_tif.tif"]
    for path, count in zip(result.exports, read_layer(result.out, "counts").gsp_count, strict=True):
        with rasterio.open(path) as raster:
            assert np.nansum(raster.read()) == pytest.approx(count, rel=1e-3)


def test_the_style_that_qgis_finds_gives_each_row_one_colour(job):
    boxes = [shapely.box(x, 0, x + x / 9 + 1, 50) for x in range(0, 560, 20)]
    out = countgeo.infer("scenes", fields=write_fields("fields.gpkg", boxes)).out
    [(qml,)] = query(
        out,
        "SELECT styleQML FROM layer_styles WHERE f_table_schema = '' AND f_table_name = 'counts' "
        "AND f_geometry_column = 'geom' AND useAsDefault",
    )
    *fills, flagged = (
        [fid for (fid,) in query(out, f"SELECT fid FROM counts WHERE {rule.get('filter')}")]
        for rule in ElementTree.fromstring(qml).iter("rule")
    )
    assert sorted(fid for fill in fills for fid in fill) == list(range(1, 29))
    assert all(fills)
    assert flagged
