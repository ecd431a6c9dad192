"""Reading the JSON of COCO, LabelMe and DotDotGoose."""

from collections import defaultdict
from typing import Any

import numpy as np

from countgeo_pipeline.labels.annotations import LINE_FAULT, Annotations, Label

Json = dict[str, Any]

_CROWD = (
    "is marked iscrowd, so it stands for an unknown number of objects. Label each of them or, if "
    "it is one object, set iscrowd to 0"
)


def read_coco(document: Json) -> Annotations:
    names = {image["id"]: image["file_name"] for image in document["images"]}
    classes = {category["id"]: category["name"] for category in document.get("categories", [])}
    labels = []
    for item in document["annotations"]:
        if item["image_id"] not in names:
            raise ValueError(f"it has labels for image_id {item['image_id']}, but no such image")
        kind, image = classes.get(item.get("category_id"), ""), names[item["image_id"]]
        labels.append(_coco_object(item)._replace(kind=kind, image=image))
    sizes = {image["file_name"]: _size(image, "width", "height") for image in document["images"]}
    return Annotations.of(labels, sizes)


def _coco_object(item: Json) -> Label:
    if item.get("iscrowd") not in (None, 0, "0"):
        return Label.unusable(_CROWD)
    if any(box := item.get("bbox") or ()):
        x, y, width, height = map(float, box)
        return Label(x + width / 2, y + height / 2, abs(width * height) ** 0.5)
    if (rings := item.get("segmentation")) and isinstance(rings, list):
        return Label.of_polygons(rings)
    keypoints = np.reshape(item.get("keypoints") or [], (-1, 3))
    if len(placed := keypoints[keypoints[:, 2] > 0, :2]):
        return Label.of_box(placed)
    return Label.unusable("has no bbox. Export the labels with their boxes")


def read_labelme(document: Json, image: str) -> Annotations:
    labels, groups = [], defaultdict(list)
    for shape in document["shapes"]:
        kind, form = shape.get("label") or "", shape.get("shape_type") or "polygon"
        xy = np.array(shape["points"], np.float64).reshape(-1, 2)
        if form == "polygon" and shape.get("group_id") is not None:
            groups[kind, shape["group_id"]].append(xy)  # Parts of one object.
            continue
        match form:
            case "point" | "points":
                found = [Label(x, y) for x, y in xy.tolist()]
            case "rectangle" | "mask":
                found = [Label.of_box(xy)]
            case "circle":  # Its centre, and a point on its edge.
                found = [Label(xy[0, 0], xy[0, 1], 2 * np.hypot(*xy[1] - xy[0]))]
            case "polygon" | "oriented_rectangle" | "rotation":
                found = [Label.of_polygons([xy])]
            case "line" | "linestrip":
                found = [Label.unusable(LINE_FAULT)]
            case _:
                found = [Label.unusable(f"is a {form}. Draw it as a point, a box or a polygon")]
        labels += [label._replace(kind=kind, image=image) for label in found]
    for (kind, _), rings in groups.items():
        labels.append(Label.of_polygons(rings)._replace(kind=kind, image=image))
    return Annotations.of(labels, {image: _size(document, "imageWidth", "imageHeight")})


def read_dotdotgoose(document: Json) -> Annotations:
    labels = [
        Label(float(point["x"]), float(point["y"]), kind=kind, image=image)
        for image, by_class in document["points"].items()
        for kind, points in by_class.items()
        for point in points
    ]
    # The file lists every image of its folder, so one with no dots may not have been looked at.
    return Annotations.of(labels, {label.image: () for label in labels})


def _size(item: Json, *sides: str) -> tuple[float, ...]:
    return tuple(float(item.get(side) or 0) for side in sides)
