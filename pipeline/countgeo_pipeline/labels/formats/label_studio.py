"""Reading Label Studio's JSON and JSON-MIN exports. Their coordinates are percentages."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.sources import IMAGE_SUFFIXES
from countgeo_pipeline.labels.annotations import Annotations, Label
from countgeo_pipeline.labels.formats.json_formats import Json

_SHAPE_KEYS = {"x", "points", "rle", "vertices", "imageDataURL"}


def is_label_studio(document: object) -> bool:
    tasks = document if isinstance(document, list) else [document]
    return bool(tasks) and all(
        isinstance(task, dict)
        and (isinstance(task.get("data"), dict) or "annotation_id" in task or _is_minimal(task))
        for task in tasks
    )


def read_label_studio(document: Json | list[Json], path: Path) -> Annotations:
    labels: list[Label] = []
    images: dict[str, tuple[float, ...]] = {}
    for task in document if isinstance(document, list) else [document]:
        image = _image_name(task.get("data") or task)
        for regions in _annotations(task):
            if image in images:
                raise InputError(
                    f"{path} has more than one annotation of {image}, which would count its "
                    "objects twice. Keep one, or mark one as the ground truth."
                )
            images[image] = ()
            for region in filter(_SHAPE_KEYS.intersection, regions):
                images[image] = float(region["original_width"]), float(region["original_height"])
                named = (v for key, v in region.items() if key.endswith("labels") and v)
                label = _shape(region, np.array(images[image]) / 100)
                labels.append(label._replace(kind=str(next(named, [""])[0]), image=image))
    return Annotations.of(labels, images)


def _is_minimal(task: Json) -> bool:
    return "id" in task and any(isinstance(v, str) and _image_path(v) for v in task.values())


def _annotations(task: Json) -> Iterator[list[Json]]:
    """The regions of each finished annotation. A task that was skipped, or not begun, has none."""
    if "data" not in task:  # JSON-MIN has a list of regions under the name of each tool.
        lists = [value for value in task.values() if isinstance(value, list)]
        regions = [region for value in lists for region in value if isinstance(region, dict)]
        if regions or task.get("annotation_id"):
            yield _without_repeats(regions)
        return
    done = task.get("annotations") or task.get("completions") or []
    done = [item for item in done if not (item.get("was_cancelled") or item.get("skipped"))]
    for annotation in [item for item in done if item.get("ground_truth")] or done:
        by_id: dict[object, Json] = defaultdict(dict)
        for at, result in enumerate(annotation["result"]):  # Results with one id are one region.
            by_id[result.get("id") or at] |= result | result.get("value", {})
        yield _without_repeats(list(by_id.values()))


def _without_repeats(regions: list[Json]) -> list[Json]:
    """A region's class and each of its other properties may be stored with a copy of its shape."""
    merged: dict[str, Json] = defaultdict(dict)
    for region in regions:
        merged[repr([region.get(key) for key in ("x", "y", "width", "points", "rle")])] |= region
    return list(merged.values())


def _shape(region: Json, px_per_percent: np.ndarray) -> Label:
    if "points" in region:
        return Label.of_polygons([np.array(region["points"], np.float64) * px_per_percent])
    if "x" not in region:
        return Label.unusable("is a brush stroke or a path. Draw it as a point, box or polygon")
    x, y = px_per_percent * (region["x"], region["y"])
    if "radiusX" in region:
        radii = px_per_percent * (region["radiusX"], region["radiusY"])
        return Label(x, y, 2 * math.sqrt(radii.prod()))
    if "height" not in region:  # A keypoint's width is only that of its marker.
        return Label(x, y)
    # A rectangle turns clockwise about its top-left corner, which is x, y.
    width, height = px_per_percent * (region["width"], region["height"])
    angle = math.radians(region.get("rotation") or 0)
    cos, sin = math.cos(angle), math.sin(angle)
    x, y = x + (width * cos - height * sin) / 2, y + (width * sin + height * cos) / 2
    return Label(x, y, math.sqrt(abs(width * height)))


def _image_name(data: Json) -> str:
    names = [name for v in data.values() if isinstance(v, str) and (name := _image_path(v))]
    if not names:
        raise ValueError("a task names no image")
    return _image_path(str(data.get("image"))) or names[0]


def _image_path(url: str) -> str:
    """The path of an image, or "". The rest of its URL may hold a token, and is dropped."""
    parts = urlsplit(url)
    path = parse_qs(parts.query).get("d", [unquote(parts.path)])[0]  # Local storage has ?d=path.
    return path if PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES else ""
