"""Reading the XML of Pascal VOC and of CVAT."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.labels.annotations import LINE_FAULT, Annotations, Label


def read_voc(root: Element) -> Annotations:
    """Objects marked `difficult` or `truncated` are objects like any other."""
    labels = []
    for item in root.findall("object"):
        if (box := item.find("bndbox")) is None:
            raise ValueError("an object has no bndbox")
        corners = [float(box.findtext(side, "")) for side in ("xmin", "ymin", "xmax", "ymax")]
        labels.append(Label.of_box(corners)._replace(kind=item.findtext("name", "").strip()))
    size = tuple(float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    return Annotations.of(labels, {"": size})


def read_cvat(root: Element) -> Annotations:
    if root.find("track") is not None:
        raise ValueError('it holds video tracks, where "CVAT for images" is needed')
    labels, images = [], {}
    for image in root.findall("image"):
        name = image.attrib["name"]
        images[name] = tuple(float(image.get(side, 0)) for side in ("width", "height"))
        groups = defaultdict(list)
        for shape in filter(_is_in_view, image):
            kind = shape.get("label", "")
            if shape.tag == "polygon" and shape.get("group_id", "0") != "0":
                groups[kind, shape.attrib["group_id"]].append(
                    _points(shape)
                )  # Parts of one object.
            else:
                labels += [label._replace(kind=kind, image=name) for label in _cvat_objects(shape)]
        for (kind, _), rings in groups.items():
            labels.append(Label.of_polygons(rings)._replace(kind=kind, image=name))
    return Annotations.of(labels, images)


def _cvat_objects(shape: Element) -> Iterator[Label]:
    def values(*names: str) -> Floats:
        return np.array([shape.attrib[name] for name in names], np.float64)

    match shape.tag:
        case "points":  # One shape can hold any number of dots.
            yield from (Label(x, y) for x, y in _points(shape).tolist())
        case "box":  # A rotation is about the centre, and so changes nothing here.
            yield Label.of_box(values("xtl", "ytl", "xbr", "ybr"))
        case "ellipse":
            yield Label.of_box(values("cx", "cy") + np.outer([-1, 1], values("rx", "ry")))
        case "mask":
            yield Label.of_box(values("left", "top") + np.outer([0, 1], values("width", "height")))
        case "polygon":
            yield Label.of_polygons([_points(shape)])
        case "skeleton":
            if joints := [
                _points(joint) for joint in shape.findall("points") if _is_in_view(joint)
            ]:
                yield Label.of_box(np.vstack(joints))
        case "polyline":
            yield Label.unusable(LINE_FAULT)
        case "tag":  # It describes the whole image.
            pass
        case other:
            yield Label.unusable(f"is a {other}. Draw it as a point, a box or a polygon")


def _is_in_view(shape: Element) -> bool:
    return shape.get("outside") != "1"


def _points(shape: Element) -> Floats:
    return np.array([pair.split(",") for pair in shape.attrib["points"].split(";")], np.float64)
