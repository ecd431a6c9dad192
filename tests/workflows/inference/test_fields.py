"""What becomes of a fields file's rows in the output."""

import datetime
import decimal

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
import pytest
import shapely

import countgeo
from tests.support import difference, noise, read_layer, write_fields, write_raster

PLOTS = [shapely.box(left, 10, left + 40, 90) for left in (100, 10, 55)]


@pytest.fixture
def count(tmp_path, lively_model):
    scene = write_raster(tmp_path / "scene.tif", noise(100, 150))

    def run(fields, **options):
        out = tmp_path / "counts.gpkg"
        countgeo.infer(
            scene,
            out,
            model=lively_model,
            fields=fields,
            precision="fp32",
            overwrite=True,
            **options,
        )
        return read_layer(out, "counts")

    return run


@pytest.fixture
def plots(tmp_path):
    return gpd.read_file(write_fields(tmp_path / "plots.gpkg", PLOTS))


def test_every_row_comes_out_in_order_with_its_attributes(count, tmp_path):
    shapes = [
        shapely.force_3d(PLOTS[0], 12),
        None,
        shapely.Polygon([(10, 10), (50, 90), (50, 10), (10, 90)]),
        shapely.MultiPolygon([PLOTS[1], PLOTS[2] - shapely.Point(75, 50).buffer(9)]),
        shapely.box(900, 0, 950, 50),
    ]
    columns = {
        "plot": ["007", "010", "1e3", "0", "é"],
        "variété": ["blé", None, "", "小麦", "a,b"],
        "block": pd.array([2**53 + 1, None, 3, 4, 5], "Int64"),
        "sown": [True, False, True, True, False],
    }
    path = write_fields(tmp_path / "f.gpkg", shapes, **columns)
    counts = count(path, id_column="plot")
    given, written = (
        pyogrio.read_arrow(file, layer=layer, columns=list(columns), read_geometry=False)[1]
        for file, layer in ((path, "f"), (tmp_path / "counts.gpkg", "counts"))
    )
    assert written.equals(given)
    assert counts.field_id.tolist() == columns["plot"]
    assert counts.coverage.tolist() == [1, 0, 1, 1, 0]
    assert counts["count"].isna().tolist() == [False, True, False, False, True]
    assert set(read_layer(tmp_path / "counts.gpkg", "points").field_id.dropna()) == {
        "007",
        "1e3",
        "0",
    }


def test_columns_that_clash_with_ours(count, plots, tmp_path):
    theirs = {"Count": [1, 2, 3], "fid": [7, 7, 8], "geom": list("abc"), "field_id": [5, 5, 6]}
    plots.assign(**theirs).to_parquet(tmp_path / "f.parquet")
    counts = count(tmp_path / "f.parquet")
    names = ["input_Count", "fid", "geom", "input_field_id"]
    assert [counts[name].tolist() for name in names] == list(theirs.values())
    assert counts.field_id.tolist() == [1, 2, 3]


def test_the_types_of_geoparquet(count, plots, tmp_path):
    plots.assign(
        line=pd.Categorical(["a", "b", "a"]),
        sown=[datetime.date(2024, 5, day) for day in (1, 2, 3)],
        price=[decimal.Decimal("1.25")] * 3,
        tags=[["a", "b"], [], None],
        nothing=None,
        notes=[{"by": "me"}] * 3,
        centre=plots.centroid,
    ).set_index(pd.Index(["p1", "p2", "p3"], name="plot")).to_parquet(tmp_path / "f.parquet")
    counts = count(tmp_path / "f.parquet", id_column="plot")
    assert counts.field_id.tolist() == ["p1", "p2", "p3"]
    assert counts.line.tolist() == ["a", "b", "a"]
    assert counts.sown.astype(str).tolist() == ["2024-05-01", "2024-05-02", "2024-05-03"]
    assert counts.price.tolist() == [1.25] * 3
    assert counts.nothing.isna().all()
    assert counts.tags[:2].tolist() == ['["a", "b"]', "[]"]
    assert counts.notes[0] == '{"by": "me"}'


@pytest.mark.parametrize("name", ["f.geojson", "f.kml"])
def test_fields_in_degrees_count_the_same(count, plots, tmp_path, name):
    plots.to_crs(4326).to_file(tmp_path / name, driver="LIBKML" if name == "f.kml" else None)
    expected, counts = count(tmp_path / "plots.gpkg"), count(tmp_path / name)
    assert difference(expected["count"], counts["count"]) < 1e-4
    assert counts.crs == "EPSG:4326"
    assert counts.area_m2.tolist() == pytest.approx([800] * 3, rel=0.002)


def test_inset_counts_the_inner_ground_and_keeps_the_outline(count, plots, tmp_path):
    inner = count(write_fields(tmp_path / "inner.gpkg", shapely.buffer(PLOTS, -4)))
    inset = count(tmp_path / "plots.gpkg", inset=2)
    assert difference(inner["count"], inset["count"]) < 1e-6
    assert inset.area_m2.tolist() == pytest.approx([16 * 36] * 3)
    assert inset.geom_equals(plots).all()


def test_narrow_plots_add_up_to_the_ground_they_fill(count, tmp_path):
    edges = np.linspace(3.3, 141.9, 43)
    shapes = [shapely.box(3.3, 10, 141.9, 90), *shapely.box(edges[:-1], 10, edges[1:], 90)]
    counts = count(write_fields(tmp_path / "f.gpkg", shapes))
    assert counts["count"][1:].sum() == pytest.approx(counts["count"][0])
    assert (counts.gsp_count > 0).all()
