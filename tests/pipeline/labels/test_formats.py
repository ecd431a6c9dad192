"""The files of annotation tools. Every object here is centred on one of `DOTS`."""

import json

import numpy as np
import pytest
import shapely

from countgeo_pipeline.errors import InputError
from tests.pipeline.labels.support import DOTS, load, scene_at
from tests.support import write_fields

PERCENT = (DOTS / (2, 1)).tolist()
SIZE = {"original_width": 200, "original_height": 100}


@pytest.fixture
def write(tmp_path):
    def run(content, name="labels.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return run


def square(x, y, half=3):
    return [[x - half, y - half], [x + half, y - half], [x + half, y + half], [x - half, y + half]]


def labelme(*shapes, width=200):
    entries = [
        {"label": "car", "shape_type": form, "points": xy, **more} for form, xy, more in shapes
    ]
    return {"imagePath": "..\\a.tif", "imageWidth": width, "imageHeight": 100, "shapes": entries}


def cvat(shapes, width=200):
    image = f'<image id="0" name="a.tif" width="{width}" height="100">{shapes}</image>'
    return f'<annotations><version>1.1</version>{image}<image name="b.tif"/></annotations>'


def studio_task(*annotations, image="/data/upload/3/12345678-a.tif"):
    results = [[{"id": at, **SIZE, "value": v} for at, v in enumerate(a)] for a in annotations]
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": r} for r in results]}


def coco(*objects):
    images = [{"id": 1, "file_name": "a.tif"}, {"id": 2, "file_name": "b.tif"}]
    return {"images": images, "annotations": [{"image_id": 1} | item for item in objects]}


STUDIO_REGIONS = [
    {"x": PERCENT[0][0], "y": PERCENT[0][1], "width": 0.5, "keypointlabels": ["car"]},
    # 8 x 4 pixels, turned a quarter about its first corner.
    {"x": 76.25, "y": 36.5, "width": 4, "height": 4, "rotation": 90, "rectanglelabels": ["bus"]},
    {"points": square(*PERCENT[2]), "polygonlabels": ["car"]},
]


class TestTools:
    @pytest.mark.parametrize(
        "shapes",
        [
            [("point", [xy], {}) for xy in DOTS.tolist()],
            [("rectangle", [[x + 3, y + 3], [x - 3, y - 3]], {}) for x, y in DOTS.tolist()],
            [("circle", [[x, y], [x + 3, y]], {}) for x, y in DOTS.tolist()],
            [("polygon", square(x, y), {"group_id": None}) for x, y in DOTS.tolist()],
            [
                ("polygon", square(x + side, y), {"group_id": at})
                for at, (x, y) in enumerate(DOTS.tolist())
                for side in (-4, 4)
            ],
        ],
        ids=["points", "rectangles", "circles", "polygons", "objects in two parts"],
    )
    def test_labelme(self, write, pair, shapes):
        (area,) = load(pair, write(labelme(*shapes)), unlabelled="unknown", classes=["car"])
        assert (area.scene, area.dots) == (pair[0], pytest.approx(DOTS))

    def test_labelme_beside_an_image_that_was_renamed(self, tmp_path, write):
        write(labelme(("point", [[5, 5]], {})), "new.json")
        assert load([scene_at(tmp_path / "new.tif")], None)[0].count == 1

    @pytest.mark.parametrize(
        "shapes",
        [
            '<points label="car" points="20.5,10.5;150.5,40.5;180.5,90.5"/><tag label="day"/>',
            '<box label="car" xtl="18" ytl="8" xbr="23" ybr="13" rotation="30"/>'
            '<box label="car" xtl="50" ytl="8" xbr="55" ybr="13" outside="1"/>'
            '<ellipse label="car" cx="150.5" cy="40.5" rx="3" ry="2"/>'
            '<polygon label="car" points="178,88;183,88;183,93;178,93"/>',
        ],
    )
    def test_cvat(self, write, pair, shapes):
        first, second = load(pair, write(cvat(shapes), "annotations.xml"), classes=["car"])
        assert (first.dots, second.count) == (pytest.approx(DOTS), 0)

    @pytest.mark.parametrize("minimal", [False, True], ids=["JSON", "JSON-MIN"])
    @pytest.mark.parametrize(
        "image",
        [
            "/data/upload/3/12345678-plot_1.tif",
            "/data/local-files/?d=photos/plot%201.tif",
            "s3://bucket/plot 1.tif?signature=x",
        ],
    )
    def test_label_studio(self, tmp_path, write, minimal, image):
        task = studio_task(STUDIO_REGIONS, image=image)
        if minimal:
            task = {"image": image, "id": 1, "label": [item | SIZE for item in STUDIO_REGIONS]}
        scenes = [scene_at(tmp_path / "plot 1.tif")]
        assert load(scenes, write([task]))[0].dots == pytest.approx(DOTS)
        assert load(scenes, write([task]), classes=["bus"])[0].dots == pytest.approx(DOTS[1:2])

    def test_images_that_a_tool_lists_but_nobody_labelled(self, write, pair):
        points = {"a.tif": {"goose": [{"x": x, "y": y} for x, y in DOTS.tolist()]}, "b.tif": {}}
        skipped = studio_task([], image="b.tif")
        skipped["annotations"][0]["was_cancelled"] = True
        for path in (
            write({"classes": ["goose"], "points": points}, "survey.pnt"),
            write([studio_task(STUDIO_REGIONS), skipped]),
        ):
            with pytest.raises(InputError, match=r"1 of the 2 images have no labels.*b\.tif"):
                load(pair, path)
            assert load(pair, path, unlabelled="empty")[0].dots == pytest.approx(DOTS)

    def test_coco_without_boxes(self, write, scene):
        objects = [{"segmentation": [np.ravel(square(*xy)).tolist()]} for xy in DOTS[:2]]
        objects.append({"bbox": [], "keypoints": [0, 0, 0, *DOTS[2], 2]})
        assert load([scene], write(coco(*objects)))[0].dots == pytest.approx(DOTS)

    def test_a_crowd_on_another_image_is_no_obstacle(self, write, scene):
        box = {"bbox": [1, 1, 4, 4]}
        assert load([scene], write(coco(box, box | {"image_id": 2, "iscrowd": 1})))[0].count == 1

    def test_difficult_objects_and_nested_boxes_count(self, write, scene):
        box = "<bndbox><xmin>{0}</xmin><ymin>{0}</ymin><xmax>{1}</xmax><ymax>{1}</ymax></bndbox>"
        objects = [
            f"<difficult>1</difficult>{box.format(*sides)}" for sides in ((10, 30), (15, 25))
        ]
        text = "".join(f"<object>{item}</object>" for item in objects)
        path = write(f"<annotation>{text}</annotation>", "a.xml")
        assert load([scene], path, unlabelled="empty")[0].count == 2

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (coco({"bbox": [1, 1, 9, 9], "iscrowd": 1}), "marked iscrowd"),
            (coco({"image_id": 9}), "image_id 9, but no such image"),
            (labelme(("line", [[1, 1], [9, 9]], {})), "is a line"),
            (labelme(width=640), "drawn on an image of 640 x 100"),
            (cvat("", width=640), "drawn on an image of 640 x 100"),
            (cvat('<polyline points="1,1;9,9"/>'), "is a line"),
            (cvat("<box/>"), "CVAT's XML: an entry has no 'xtl'"),
            ("<annotations><track/></annotations>", "CVAT for images"),
            ([studio_task(STUDIO_REGIONS, STUDIO_REGIONS)], "more than one annotation"),
            ([studio_task([{"format": "rle", "rle": [1]}])], "brush stroke"),
            ({"dots": []}, "COCO, GeoJSON, LabelMe, Label Studio .* DotDotGoose"),
            ([1, 2], "JSON of an unknown kind"),
            ("<dots/>", "Pascal VOC or CVAT"),
        ],
    )
    def test_refusals(self, write, scene, content, cause):
        with pytest.raises(InputError, match=cause) as refusal:
            load(
                [scene], write(content, "labels.xml" if isinstance(content, str) else "labels.json")
            )
        assert "Error" not in str(refusal.value)


class TestYolo:
    @pytest.mark.parametrize(
        "line",
        [
            "0.3 0.4 0.04 0.1 0 0 0 0.3 0.4 2",
            "0.28 0.4 0.3 0.36 0.32 0.4 0.3 0.44",
            "0.28 0.4 0.3 0.36 0.32 0.4 0.3 0.44 0.9",
        ],
        ids=["pose with flags", "oriented box", "and its score"],
    )
    def test_lines_that_show_what_they_are(self, write, scene, line):
        assert load([scene], write(f"0 {line}", "a.txt"))[0].dots.tolist() == [
            pytest.approx([60, 40])
        ]

    def test_a_polygon_whose_start_is_no_box(self, write, scene):
        path = write("0 0.78 0.65 0.82 0.65 0.8 0.75", "a.txt")
        assert load([scene], path)[0].dots.tolist() == [pytest.approx([160, 70])]

    @pytest.mark.parametrize(("setting", "centre"), [("kpt_shape: [1, 2]", 100), ("", 90)])
    def test_other_lines_need_the_datasets_file(self, tmp_path, write, scene, setting, centre):
        (tmp_path / "labels").mkdir()
        path = write("0 0.5 0.5 0.4 0.4 0.5 0.45", "labels/a.txt")
        with pytest.raises(InputError, match=r"polygons, or boxes with keypoints.*data\.yaml"):
            load([scene], path)
        write(f"names: [car]\n{setting}", "data.yaml")
        assert load([scene], path)[0].dots[0, 0] == pytest.approx(centre)

    def test_a_box_that_hangs_over_the_edge(self, write, scene):
        assert load([scene], write("0 1.04 0.5 0.2 0.4", "a.txt"))[0].count == 1


class TestVectors:
    CROWNS = shapely.buffer(shapely.points(DOTS), 4)

    def test_an_object_in_two_pieces(self, tmp_path, scene):
        cut = self.CROWNS[0] - shapely.box(20, 0, 21, 100)
        path = write_fields(tmp_path / "a.gpkg", [cut, *self.CROWNS[1:]])
        assert load([scene], path)[0].dots == pytest.approx(DOTS)

    @pytest.mark.parametrize(
        ("shapes", "columns", "cause"),
        [
            ([shapely.MultiPolygon(CROWNS)], {}, "Multipart to singleparts"),
            ([*CROWNS, shapely.MultiPolygon(CROWNS[:2])], {}, "1 labels .* several separate parts"),
            ([shapely.LineString(DOTS)], {}, "is a line"),
            ([*CROWNS, None], {"tag": list("abcd")}, "attributes but no geometry"),
            ([CROWNS[0], None, None], {}, "2 rows .* have no geometry"),
            (CROWNS, {"Count": [1, 40, 3]}, "--count-column count"),
        ],
    )
    def test_refusals(self, tmp_path, scene, shapes, columns, cause):
        with pytest.raises(InputError, match=cause):
            load([scene], write_fields(tmp_path / "a.gpkg", shapes, **columns))


def test_scattered_polygons_in_one_group(scene, write):
    shapes = [("polygon", square(*xy), {"group_id": 1}) for xy in DOTS.tolist()]
    with pytest.raises(InputError, match="scattered parts"):
        load([scene], write(labelme(*shapes)))
