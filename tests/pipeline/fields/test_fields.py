import json
import sqlite3
import zipfile
from contextlib import closing

import geopandas as gpd
import numpy as np
import pyarrow as pa
import pytest
import shapely

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import read_fields
from countgeo_pipeline.geometry.crs import areas_m2
from countgeo_pipeline.imagery.scene import open_scene
from tests.support import CRS, noise, write_fields, write_raster

X, Y = 500_020, 5_399_950
PLOTS = gpd.GeoDataFrame(
    {"plot": ["007", "010", "1e3"], "variété": ["blé", "épeautre", "Ölrettich"]},
    geometry=[shapely.box(X + left, Y, X + left + 10, Y + 20) for left in (0, 10, 20)],
    crs=CRS,
)


def save(folder, name, frame=PLOTS):
    path = folder / name
    if path.suffix == ".parquet":
        frame.to_parquet(path, write_covering_bbox=True)
    elif path.suffix == ".zip":
        frame.to_file(folder / "plots.shp")
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("__MACOSX/trial/._plots.shp", "")
            for part in folder.glob("plots.*"):
                archive.write(part, f"{path.stem.removeprefix('flat')}/{part.name}".lstrip("/"))
    else:
        frame.to_file(path, driver="LIBKML" if path.suffix in (".kml", ".kmz") else None)
    return path


def field_areas_m2(fields):
    return areas_m2(fields.shapes, fields.crs).tolist()


@pytest.mark.parametrize(
    "name", ["a.gpkg", "a.shp", "flat.zip", "trial.zip", "a.geojson", "a.kml", "a.fgb", "a.parquet"]
)
def test_every_format_keeps_its_rows_and_attributes(tmp_path, name):
    fields = read_fields(save(tmp_path, name), id_column="PLOT")
    order = np.argsort(fields.ids.to_pylist()) if name == "a.fgb" else range(3)  # It sorts rows.
    rows = fields.stored.attributes.take(list(order)).to_pydict()
    assert {name: rows[name] for name in ("plot", "variété")} == PLOTS[["plot", "variété"]].to_dict(
        "list"
    )
    assert not {"bbox", "geometry", "tessellate", "fid"} & set(rows)
    assert field_areas_m2(fields) == pytest.approx([200] * 3, rel=0.002)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:2154", f"{CRS}+5773"])
def test_any_crs_lands_on_the_same_ground(tmp_path, crs):
    fields = read_fields(save(tmp_path, "a.gpkg", PLOTS.to_crs(crs)))
    rows, shapes = fields.near(shapely.box(X + 12, Y, X + 90, Y + 5), CRS)
    assert rows.tolist() == [1, 2]
    assert shapely.hausdorff_distance(shapes, PLOTS.geometry[1:].to_numpy()).max() < 0.01


@pytest.mark.parametrize("crs", [CRS, "EPSG:4326", "EPSG:3857", "+proj=utm +zone=31 +units=us-ft"])
def test_inset_is_in_metres(tmp_path, crs):
    fields = read_fields(save(tmp_path, "a.gpkg", PLOTS.to_crs(crs)), inset_m=1)
    assert field_areas_m2(fields) == pytest.approx([8 * 18] * 3, rel=0.01)
    assert shapely.equals(fields.stored.shapes, PLOTS.to_crs(crs).geometry.to_numpy()).all()


def test_inset_at_latitudes_far_apart(tmp_path):
    plots = gpd.GeoSeries([shapely.box(X, y, X + 10, y + 20) for y in (1e6, 7e6)], crs=CRS)
    fields = read_fields(save(tmp_path, "a.gpkg", plots.to_crs(4326)), inset_m=2)
    assert field_areas_m2(fields) == pytest.approx([6 * 16] * 2, rel=0.01)
    with pytest.raises(InputError, match="--inset 50 leaves nothing"):
        read_fields(fields.path, inset_m=50)


def test_odd_geometry(tmp_path, caplog):
    square = shapely.box(0, 0, 20, 20)
    shapes_and_areas = [
        (square - shapely.box(5, 5, 15, 15), 300),
        (shapely.MultiPolygon([square, shapely.box(30, 0, 40, 10)]), 500),
        (shapely.MultiPolygon([square, shapely.box(10, 0, 30, 20)]), 600),
        (
            shapely.GeometryCollection([square, shapely.box(10, 0, 30, 20), shapely.Point(0, 0)]),
            600,
        ),
        (shapely.force_3d(square, 120), 400),
        (shapely.Polygon([(0, 0), (20, 20), (20, 0), (0, 20)]), 200),
        (shapely.Polygon(), 0),
        (shapely.Point(3, 3), 0),
        (None, 0),
    ]
    shapes, areas_px = zip(*shapes_and_areas, strict=True)
    fields = read_fields(write_fields(tmp_path / "a.gpkg", shapes))
    assert field_areas_m2(fields) == pytest.approx(np.array(areas_px) / 4)
    assert shapely.is_valid(fields.shapes).all()
    assert "3 rows have no area" in caplog.text


def test_curves(tmp_path):
    arc = "CURVEPOLYGON (CIRCULARSTRING (0 0, 20 0, 0 0))"
    (tmp_path / "a.csv").write_text(f'WKT,plot\n"{arc}",1\n')
    assert read_fields(tmp_path / "a.csv").shapes[0].area == pytest.approx(100 * np.pi, rel=0.01)


def test_layers(tmp_path):
    PLOTS.to_file(tmp_path / "a.gpkg", layer="plots")
    PLOTS[:1].to_file(tmp_path / "a.gpkg", layer="blocks")
    assert len(read_fields(tmp_path / "a.gpkg", "blocks")) == 1
    with pytest.raises(InputError, match=r"layers plots, blocks\. Choose one with --fields-layer"):
        read_fields(tmp_path / "a.gpkg")


def test_a_primary_key_that_means_something_is_kept(tmp_path):
    PLOTS.assign(number=[101, 205, 300]).to_file(tmp_path / "a.gpkg", FID="number")
    assert read_fields(tmp_path / "a.gpkg", id_column="number").ids.to_pylist() == [101, 205, 300]
    PLOTS.assign(fid=[1, 5, 9]).to_file(tmp_path / "b.gpkg")
    assert read_fields(tmp_path / "b.gpkg", id_column="fid").ids.to_pylist() == [1, 5, 9]


def test_geojson_values_stay_as_written(tmp_path):
    document = json.loads(PLOTS.to_crs(4326).to_json(drop_id=True))
    for feature, block in zip(document["features"], [2**53 + 1, None, 3], strict=True):
        feature["properties"] = {"sown": "2024/05/01", "block": block}
    (tmp_path / "a.geojson").write_text(json.dumps(document))
    attributes = read_fields(tmp_path / "a.geojson").stored.attributes
    assert attributes.to_pydict() == {"sown": ["2024/05/01"] * 3, "block": [2**53 + 1, None, 3]}
    assert attributes["block"].type == pa.int64()


def test_a_shapefile_from_an_older_program(tmp_path):
    PLOTS.to_file(tmp_path / "a.shp", encoding="cp1252")
    assert read_fields(tmp_path / "a.shp").stored.attributes["variété"][0].as_py() == "blé"
    (tmp_path / "a.cpg").unlink()
    with pytest.raises(InputError, match=r"name its encoding in a \.cpg"):
        read_fields(tmp_path / "a.shp")


@pytest.mark.parametrize("part", ["a.dbf", "a.shx"])
def test_a_shapefile_with_a_truncated_part(tmp_path, part):
    path = save(tmp_path, "a.shp")
    (tmp_path / part).write_bytes((tmp_path / part).read_bytes()[:-12])
    with pytest.raises(InputError, match=r"a\.shp cannot be read"):
        read_fields(path)


def test_ids(tmp_path):
    path = save(tmp_path, "a.gpkg", PLOTS.assign(block=[1, 1, 2], tag=["a", None, "b"]))
    assert read_fields(path).ids.to_pylist() == [1, 2, 3]
    faults = {
        "block": "has 1 in 2 rows",
        "tag": "is empty in some",
        "x": "no column 'x'. It has: plot",
    }
    for column, fault in faults.items():
        with pytest.raises(InputError, match=fault):
            read_fields(path, id_column=column)


@pytest.mark.parametrize(
    "name", ["a.gpkg", "a.shp", "trial.zip", "a.geojson", "a.kml", "a.parquet"]
)
def test_a_truncated_file(tmp_path, name):
    path = save(tmp_path, name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_fields(path)


def test_a_missing_or_wrong_crs(tmp_path):
    scenes = [open_scene(str(write_raster(tmp_path / "a.tif", noise(200, 200))))]
    path = save(tmp_path, "a.shp")
    path.with_suffix(".prj").unlink()
    with pytest.raises(InputError, match=r"a\.shp has no CRS. Pass --fields-crs"):
        read_fields(path).check_against(scenes)
    with pytest.raises(InputError, match=r"No polygon in .*a\.shp lies on any scene"):
        read_fields(path, crs="EPSG:4326").check_against(scenes)
    with pytest.raises(InputError, match="cannot hold"):
        read_fields(path, crs="EPSG:4326", inset_m=1)
    assert len(read_fields(path, crs=CRS).near(scenes[0].footprint(CRS), CRS)[0]) == 3


def test_an_index_does_not_move_names_to_other_polygons(tmp_path):
    path = save(tmp_path, "a.gpkg", PLOTS[["geometry"]].assign(plot=["c", "b", "a"]))
    with closing(sqlite3.connect(path)) as database:
        database.executescript("CREATE UNIQUE INDEX i ON a(plot); DELETE FROM a WHERE fid = 2")
    fields = read_fields(path)
    assert fields.stored.attributes.to_pydict() == {"fid": [1, 3], "plot": ["c", "a"]}
    assert shapely.bounds(fields.shapes)[:, 0].tolist() == [X, X + 20]


def test_a_shapefile_without_its_attributes(tmp_path):
    save(tmp_path, "a.shp").with_suffix(".dbf").unlink()
    with pytest.raises(InputError, match=r"a\.shp has no \.dbf"):
        read_fields(tmp_path / "a.shp")


@pytest.mark.parametrize("ids", [[30, 10, 20], [0, 1, 2]])
def test_geojson_ids_on_features_and_in_lists(tmp_path, ids):
    document, path = json.loads(PLOTS.to_crs(4326).to_json()), tmp_path / "a.geojson"
    for feature, number in zip(document["features"], ids, strict=True):
        feature.update(id=number, properties={"field_id": [number]})
    path.write_text(json.dumps(document))
    assert read_fields(path, id_column="id").ids.to_pylist() == ids
    assert read_fields(path).ids.to_pylist() == [1, 2, 3]
    with pytest.raises(InputError, match="field_id holds lists"):
        read_fields(path, id_column="field_id")


def test_degrees_are_not_taken_as_a_plain_images_pixels(tmp_path):
    scene = open_scene(str(write_raster(tmp_path / "a.tif", noise(200, 200), None, None)))
    south = PLOTS.set_crs("EPSG:32755", allow_override=True).to_crs(4326)
    with pytest.raises(InputError, match=r"of one pixel of .*a\.tif. That image has no CRS"):
        read_fields(save(tmp_path, "a.gpkg", south)).check_against([scene])
