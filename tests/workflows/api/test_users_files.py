"""No command destroys what it did not write."""

import sqlite3
from contextlib import closing
from pathlib import Path

import geopandas as gpd
import pyogrio
import pytest
import rasterio
import shapely

import countgeo
from tests.support import CRS, noise, read_layer, write_dots, write_fields, write_raster

OUT = Path("project.gpkg")
MINE = gpd.GeoDataFrame({"note": ["gate"]}, geometry=[shapely.Point(1, 2)], crs=CRS)
LAYERS = {"plots": "plots", "refine": "points", "infer": "scenes", "recount": "counts"}


@pytest.fixture(scope="module")
def commands(tmp_path_factory, lively_model):
    folder = tmp_path_factory.mktemp("inputs")
    scene, model = write_raster(folder / "a.tif", noise(64, 64)), {"model": lively_model}
    dots = write_dots(folder / "dots.gpkg", [[9, 9], [50, 9], [9, 50], [50, 50]])
    fields = write_fields(folder / "fields.gpkg", [shapely.box(0, 0, 40, 40)])
    counts = countgeo.infer(scene, folder / "counts.gpkg", **model).out
    return {
        "plots": lambda out, **more: countgeo.plots(scene, out, grid="20m", **more),
        "refine": lambda out, **more: countgeo.refine(scene, dots, out, **model, **more),
        "infer": lambda out, **more: countgeo.infer(scene, out, **model, **more),
        "recount": lambda out, **more: countgeo.recount(counts, fields, out, **more),
        "report": lambda out, **more: countgeo.report(counts, out, chips=0, **more),
    }


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def execute(sql):
    with closing(sqlite3.connect(OUT)) as database, database:
        return database.execute(sql).fetchall()


def copies():
    return [path.read_bytes() for path in Path().glob("project.*.*")]


@pytest.mark.parametrize("command", LAYERS)
def test_layers_tiles_styles_and_tables_are_kept(commands, command):
    write_raster(OUT, noise(64, 64), driver="GPKG", RASTER_TABLE="ortho", TILE_FORMAT="PNG")
    MINE.to_file(OUT, layer="my_dots")
    execute("CREATE TABLE layer_styles AS SELECT 'my_dots' AS f_table_name")
    execute("CREATE TABLE qgis_projects AS SELECT 'trial' AS name")
    commands[command](OUT, overwrite=command in ("infer", "recount"))
    commands[command](OUT, overwrite=True)

    assert len(read_layer(OUT, LAYERS[command]))
    assert read_layer(OUT, "my_dots").equals(MINE)
    assert execute("SELECT * FROM layer_styles, qgis_projects") == [("my_dots", "trial")]
    with rasterio.open(OUT) as ortho:
        assert (ortho.read([1, 2, 3]) == noise(64, 64)).all()
    assert not copies()


def test_a_users_own_plots_are_replaced_and_kept_in_a_copy(commands):
    for layer in ("Plots", "my_dots"):
        MINE.to_file(OUT, layer=layer)
    before = OUT.read_bytes()
    commands["plots"](OUT, overwrite=True)
    assert sorted(pyogrio.list_layers(OUT).tolist()) == [["my_dots", "Point"], ["plots", "Polygon"]]
    assert copies() == [before]


@pytest.mark.parametrize(
    ("command", "as_tiles"),
    [("plots", True), ("infer", True), ("refine", False), ("infer", False), ("recount", False)],
)
def test_a_users_layer_with_one_of_our_names_is_not_replaced(commands, command, as_tiles):
    if as_tiles:
        write_raster(OUT, noise(8, 8), driver="GPKG", RASTER_TABLE=LAYERS[command])
    else:
        MINE.to_file(OUT, layer=LAYERS[command].title())
    before = OUT.read_bytes()
    with pytest.raises(countgeo.InputError, match=f"layer named {LAYERS[command]}.*Rename"):
        commands[command](OUT, overwrite=True)
    assert OUT.read_bytes() == before


def test_layers_that_were_dropped_with_sql_are_written_again(commands):
    first = commands["infer"](OUT)
    MINE.to_file(OUT, layer="my_dots")
    execute("DROP TABLE run")
    execute("DROP TABLE points")
    assert commands["infer"](OUT, overwrite=True).points == len(read_layer(OUT, "points"))
    assert read_layer(OUT, "counts")["count"][0] == first.count
    assert read_layer(OUT, "my_dots").equals(MINE)


@pytest.mark.parametrize("command", ["plots", "refine"])
def test_our_layer_needs_overwrite_and_its_edits_are_kept(commands, command):
    commands[command](OUT)
    with pytest.raises(countgeo.InputError, match=r"would be lost\. Pass --overwrite"):
        commands[command](OUT)
    edited = read_layer(OUT, LAYERS[command])[1:]
    execute(f"DELETE FROM {LAYERS[command]} WHERE fid = 1")
    before = OUT.read_bytes()
    commands[command](OUT, overwrite=True)
    assert copies() == [before]
    assert pyogrio.read_info(OUT)["features"] == len(edited) + 1


@pytest.mark.parametrize(
    ("command", "suffix"), [("report", "html"), ("refine", "csv"), ("plots", "gpkg")]
)
def test_another_programs_file_is_kept_and_ours_is_not(commands, command, suffix):
    out = Path(f"project.{suffix}")
    out.write_bytes(b"mine")
    for _ in range(2):
        commands[command](out, overwrite=True)
    assert copies() == [b"mine"]
