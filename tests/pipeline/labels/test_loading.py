import json
import logging

import geopandas as gpd
import numpy as np
import pytest
import shapely
from affine import Affine
from PIL import ExifTags, Image
from scipy.io import savemat

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import read_fields, read_regions
from countgeo_pipeline.geometry.crs import reproject
from countgeo_pipeline.geometry.shapes import transform_xy
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.labels.by_field import load_field_counts
from tests.pipeline.labels.support import DOTS, load, scene_at, write_csv
from tests.support import CRS, TRANSFORM, noise, write_dots, write_fields, write_raster

BOXES = np.tile(DOTS, 2) + np.array([-4, -9, 4, 9])
CLASSES = ["car", "bus", "car"]
ON_MAP = transform_xy(TRANSFORM, DOTS)
LON_LAT = reproject(ON_MAP, CRS, "EPSG:4326")


def write_yolo(path):
    rows = zip(CLASSES, DOTS / (200, 100), strict=True)
    path.write_text("".join(f"{name} {x} {y} 0.04 0.18\n" for name, (x, y) in rows))


def write_voc(path, width=200):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(
        f"<object><name>{name}</name>{box.format(*corners)}</object>"
        for name, corners in zip(CLASSES, BOXES, strict=True)
    )
    size = f"<size><width>{width}</width><height>100</height></size>"
    path.write_text(f"<annotation>{size}{objects}</annotation>")


def write_coco(path, width=200):
    document = {
        "images": [
            {"id": 7, "file_name": "images/a.tif", "width": width, "height": 100},
            {"id": 8, "file_name": "images/b.tif"},
        ],
        "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": "bus"}],
        "annotations": [
            {"image_id": 7, "category_id": category, "bbox": [*corners[:2], 8, 18]}
            for category, corners in zip([1, 2, 1], BOXES.tolist(), strict=True)
        ],
    }
    path.write_text(json.dumps(document))


def write_box_table(path):
    rows = [("a.tif", *box, name) for box, name in zip(BOXES, CLASSES, strict=True)]
    write_csv(path, "image_path,xmin,ymin,xmax,ymax,label", rows)


def write_polygons(path):
    write_fields(path, shapely.box(*BOXES.T), Class=CLASSES)


BOX_WRITERS = {
    "a.txt": write_yolo,
    "a.xml": write_voc,
    "a.json": write_coco,
    "a.csv": write_box_table,
    "a.gpkg": write_polygons,
}


class TestFormats:
    @pytest.mark.parametrize("name", BOX_WRITERS)
    def test_boxes_give_their_centres_size_and_class(self, tmp_path, scene, name):
        BOX_WRITERS[name](tmp_path / name)
        (labelled,) = load([scene], None)
        assert labelled.dots == pytest.approx(DOTS)
        assert labelled.size_px == pytest.approx(12)
        assert load([scene], tmp_path / name, classes=["Car"])[0].dots == pytest.approx(DOTS[::2])
        with pytest.raises(InputError, match=r"class 'van'\. Their classes are: bus, car"):
            load([scene], tmp_path / name, classes=["van"])

    @pytest.mark.parametrize("name", BOX_WRITERS)
    def test_a_damaged_file(self, tmp_path, scene, name):
        BOX_WRITERS[name](tmp_path / name)
        data = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(data[:-12] if name != "a.gpkg" else data[:5000])
        with pytest.raises(InputError, match=name):
            load([scene], None)

    def test_a_photograph_that_viewers_turn(self, tmp_path):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        Image.fromarray(np.dstack(noise(100, 200))).save(tmp_path / "a.jpg", exif=exif)
        write_yolo(tmp_path / "a.txt")
        with pytest.raises(InputError, match="EXIF orientation 6"):
            load([open_scene(str(tmp_path / "a.jpg"))], None)

    def test_a_field_books_rows_and_columns_are_not_dots(self, tmp_path, scene):
        path = write_csv(tmp_path / "book.csv", "image,row,col,count", [("a.tif", 3, 4, 40)])
        with pytest.raises(InputError, match="both col, row and count"):
            load([scene], path)

    @pytest.mark.parametrize("unlabelled", [None, "empty"])
    def test_a_blank_count_is_left_out(self, tmp_path, pair, unlabelled):
        path = write_csv(tmp_path / "all.csv", "image,count", [("a.tif", ""), ("b.tif", 4)])
        assert [item.count for item in load(pair, path, unlabelled=unlabelled)] == [4]

    @pytest.mark.parametrize("name", ["a.xml", "a.json"])
    def test_labels_drawn_on_a_resized_copy(self, tmp_path, scene, name):
        BOX_WRITERS[name](tmp_path / name, width=190)
        with pytest.raises(InputError, match="drawn on an image of 190 x 100"):
            load([scene], None)

    @pytest.mark.parametrize("name", ["a.geojson", "a.json", "a.shp", "a.kml", "a.gpkg"])
    @pytest.mark.parametrize("crs", [CRS, "EPSG:4326"])
    def test_points_in_any_crs(self, tmp_path, scene, name, crs):
        points = gpd.GeoSeries(
            [shapely.MultiPoint(ON_MAP[:2]), None, shapely.MultiPoint(ON_MAP[2:])], crs=CRS
        )
        points.to_crs(crs).to_file(tmp_path / name)
        assert load([scene], None)[0].dots == pytest.approx(DOTS, abs=1e-3)

    @pytest.mark.parametrize(
        ("header", "rows", "crs"),
        [
            ("x,y", DOTS, None),
            ("x,y", ON_MAP, None),
            ("Easting,Northing", ON_MAP, None),
            ("Latitude,Longitude", LON_LAT[:, ::-1], None),
            ("x,y", LON_LAT, "EPSG:4326"),
        ],
    )
    def test_a_table_in_pixels_or_on_the_map(self, tmp_path, scene, header, rows, crs):
        path = write_csv(tmp_path / "dots.csv", header, rows)
        assert load([scene], path, labels_crs=crs)[0].dots == pytest.approx(DOTS, abs=1e-3)

    def test_dots_drawn_over_a_plain_image_in_qgis(self, tmp_path):
        plain = open_scene(
            str(write_raster(tmp_path / "a.png", noise(100, 200), None, None, "PNG"))
        )
        write_dots(tmp_path / "a.geojson", DOTS, Affine.scale(1, -1), "EPSG:4326")
        assert load([plain], None)[0].dots == pytest.approx(DOTS)

    @pytest.mark.parametrize("dots", [DOTS, DOTS[:1]])
    def test_shanghaitech(self, tmp_path, scene, dots):
        info = np.empty((1, 1), dtype=object)
        info[0, 0] = {"location": dots, "number": len(dots)}
        savemat(tmp_path / "GT_a.mat", {"image_info": info})
        assert load([scene], tmp_path)[0].dots == pytest.approx(dots)

    def test_cowc_masks_with_negatives(self, tmp_path):
        plain = open_scene(
            str(write_raster(tmp_path / "a.png", noise(300, 200), None, None, "PNG"))
        )
        negatives = np.array([[5.5, 280.5]])
        for kind, dots in (("Cars", DOTS), ("Negatives", negatives)):
            mask = np.zeros((4, 300, 200), dtype=np.uint8)
            mask[::3, dots[:, 1].astype(int), dots[:, 0].astype(int)] = 255
            write_raster(tmp_path / f"a_Annotated_{kind}.png", mask, None, None, "PNG")
        (labelled,) = load([plain], None)
        assert labelled.dots == pytest.approx(DOTS)
        assert labelled.negatives == pytest.approx(negatives)
        assert labelled.scene.resolution_m == 0.15
        with pytest.raises(InputError, match="must be the size of its scene"):
            load([scene_at(tmp_path / "a.tif")], None)

    def test_a_count_for_each_image(self, tmp_path, pair):
        path = write_csv(tmp_path / "counts.csv", "image,count", [("b.tif", 4), ("a", 0)])
        assert [item.total for item in load(pair, path)] == [0, 4]
        write_csv(path, "image,count", [("a.tif", -1), ("b.tif", 2)])
        with pytest.raises(InputError, match="has a count of -1"):
            load(pair, path)

    def test_a_count_for_each_field(self, tmp_path, scene, caplog):
        shapes = [shapely.box(left, 10, left + 40, 50) for left in (0, 50, 100, 180)]
        path = write_fields(tmp_path / "plots.gpkg", shapes, plants=[12, None, 0, 9])
        labelled = load_field_counts([scene], read_fields(path), "plants")
        assert [(item.total, item.region.bounds[0]) for item in labelled] == [(12, 0), (0, 100)]
        assert "Left out 1 counted fields" in caplog.text


class TestFaults:
    def test_duplicates_are_dropped_and_edge_dots_kept(self, tmp_path, scene, caplog):
        path = write_csv(tmp_path / "a.csv", "col,row", [*DOTS, DOTS[0], (202.2, 50)])
        with caplog.at_level(logging.WARNING):
            assert load([scene], path)[0].count == 4
        assert "1 labels that are duplicates" in caplog.text

    def test_a_map_layer_may_reach_beyond_the_imagery(self, tmp_path, scene, caplog):
        assert load([scene], write_dots(tmp_path / "a.gpkg", [*DOTS, (900, 900)]))[0].count == 3
        assert "1 labels that are outside" in caplog.text

    @pytest.mark.parametrize(
        ("header", "rows", "cause"),
        [
            ("x,y", DOTS[:, ::-1], "x and y swapped"),
            ("x,y", ON_MAP[:, ::-1], "x and y swapped"),
            ("lon,lat", LON_LAT[:, ::-1], "x and y swapped"),
            ("col,row", [*DOTS, (230, 50)], "1 of the 4 labels .* lie outside"),
            ("x,y", DOTS + 1000, "3 of the 3 labels .* lie outside"),
            ("easting,northing", ON_MAP + 1000, "No label .* lies on any scene"),
            ("x,y", DOTS / (200, 100), "fall on one pixel"),
            ("x,y", LON_LAT, "fall on one pixel"),
        ],
    )
    def test_misplaced_labels(self, tmp_path, scene, header, rows, cause):
        with pytest.raises(InputError, match=cause):
            load([scene], write_csv(tmp_path / "a.csv", header, rows))

    def test_every_bad_file_is_named(self, tmp_path, pair):
        for name in ("a.csv", "b.csv"):
            write_csv(tmp_path / name, "x,y", [(1, "?")])
        with pytest.raises(InputError, match=r"(?s)2 label files.*a\.csv.*b\.csv"):
            load(pair, None)


class TestPairing:
    def test_one_map_layer_is_shared_among_scenes(self, tmp_path, pair):
        path = write_dots(tmp_path / "dots.gpkg", [*DOTS, (200, 50), (300, 50)])
        assert [item.count for item in load(pair, path)] == [3, 2]

    def test_pixels_for_several_images_need_an_image_column(self, tmp_path, pair):
        with pytest.raises(InputError, match="which of the 2 images"):
            load(pair, write_csv(tmp_path / "dots.csv", "col,row", DOTS))

    def test_a_listed_image_with_no_objects_is_empty(self, tmp_path, pair):
        write_coco(tmp_path / "all.json")
        assert [item.count for item in load(pair, tmp_path / "all.json")] == [3, 0]

    def test_folders_tell_namesakes_apart(self, tmp_path):
        scenes = [scene_at(tmp_path / "images" / site / "a.tif") for site in ("east", "west")]
        write_csv(tmp_path / "labels/east/a.csv", "col,row", DOTS)
        with pytest.raises(InputError, match="could label both"):
            load(scenes, tmp_path / "labels")
        write_csv(tmp_path / "labels/west/A.tif.csv", "col,row", DOTS[:1])
        assert [item.count for item in load(scenes, tmp_path / "labels")] == [3, 1]

    def test_accents_as_macos_stores_them(self, tmp_path):
        path = write_csv(tmp_path / "all.csv", "image,col,row", [("bl\u00e9.tif", 5, 5)])
        assert load([scene_at(tmp_path / "ble\u0301.tif")], path)[0].count == 1

    def test_two_files_for_one_image(self, tmp_path, scene):
        write_dots(tmp_path / "a.shp", DOTS)
        (tmp_path / "a.shp.xml").write_text("<metadata/>")
        assert load([scene], None)[0].count == 3
        write_voc(tmp_path / "a.xml")
        with pytest.raises(InputError, match=r"Both .*a\.shp and .*a\.xml could label"):
            load([scene], None)


class TestCompleteness:
    def test_an_image_with_no_label_file(self, tmp_path, pair):
        write_dots(tmp_path / "a.geojson", DOTS)
        with pytest.raises(InputError, match=r"b\.tif. Pass --unlabelled empty"):
            load(pair, tmp_path)
        assert [item.count for item in load(pair, tmp_path, unlabelled="empty")] == [3, 0]
        assert [item.count for item in load(pair, tmp_path, unlabelled="unknown")] == [3]

    @pytest.mark.parametrize("name", ["b.txt", "b.csv", "b.geojson"])
    def test_an_empty_label_file_means_no_objects(self, tmp_path, pair, name):
        write_dots(tmp_path / "a.geojson", DOTS)
        empty = '{"type": "FeatureCollection", "features": []}' if "json" in name else ""
        (tmp_path / name).write_text(empty)
        assert [item.count for item in load(pair, tmp_path)] == [3, 0]

    def test_regions_bound_the_labels_and_may_be_empty(self, tmp_path, pair):
        shapes = [shapely.box(100, 0, 200, 100), shapely.box(250, 0, 300, 50)]
        regions = read_regions(write_fields(tmp_path / "regions.gpkg", shapes))
        dots = write_dots(tmp_path / "dots.gpkg", DOTS)
        with pytest.raises(InputError, match=r"1 of the 1 regions .*b\.tif"):
            load(pair, dots, regions=regions)
        labelled = load(pair, dots, regions=regions, unlabelled="empty")
        assert [(item.count, item.region.area) for item in labelled] == [(2, 10_000), (0, 2500)]

    def test_skipping_an_image_leaves_the_others_whole(self, tmp_path):
        scenes = [scene_at(tmp_path / f"{name}.tif") for name in "abcd"]
        write_csv(tmp_path / "a.csv", "col,row", [(10, 10), (14, 10)])
        assert load(scenes, None, unlabelled="unknown")[0].region.area == 200 * 100

    def test_a_trial_with_a_fifth_of_its_narrow_plots_dotted(self, tmp_path):
        pixels = np.full((1, 2600, 2600), 90, dtype=np.uint8)
        scenes = [open_scene(str(write_raster(tmp_path / "a.tif", pixels, compress="packbits")))]
        dots = [(col, row) for col in range(50, 2600, 500) for row in range(15, 2600, 30)]
        write_dots(tmp_path / "a.gpkg", dots)
        with pytest.raises(InputError, match="Pass --regions"):
            load(scenes, None)

    def test_a_large_scene_dotted_in_one_corner(self, tmp_path):
        pixels = np.full((1, 2600, 2600), 90, dtype=np.uint8)
        scenes = [open_scene(str(write_raster(tmp_path / "a.tif", pixels, compress="packbits")))]
        write_dots(tmp_path / "a.gpkg", np.indices((10, 10)).reshape(2, -1).T * 20 + 100)
        with pytest.raises(InputError, match=r"About 9\d% of .* no labels\. Pass --regions"):
            load(scenes, None)
        (around,) = load(scenes, None, unlabelled="unknown")
        assert around.count == 100
        assert around.region.area == pytest.approx(200**2, rel=0.1)
        assert load(scenes, None, unlabelled="empty")[0].region.area == 2600**2


def test_degrees_are_not_taken_as_a_plain_images_pixels(tmp_path):
    scene = open_scene(str(write_raster(tmp_path / "a.tif", noise(100, 200), None, None)))
    path = write_dots(tmp_path / "a.gpkg", DOTS, Affine(1e-5, 0, 149, 0, -1e-5, -35), "EPSG:4326")
    with pytest.raises(InputError, match="fall on one pixel"):
        load([scene], path)


def test_a_broken_link_to_labels(tmp_path):
    (tmp_path / "a.csv").symlink_to("gone.csv")
    with pytest.raises(InputError, match=r"a\.csv is a broken link"):
        load([scene_at(tmp_path / "a.tif")], tmp_path)
