"""Readers for the label formats of GIS programs, annotation tools and public data sets."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.vectors import read_vectors
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.handles import open_raster
from countgeo_pipeline.imagery.scene import Scene, open_scene
from countgeo_pipeline.labels.annotations import Annotations, ImageCounts
from countgeo_pipeline.labels.table import read_table

MAX_TEXT_BYTES = 2**30
COWC_SUFFIX = "_annotated_cars.png"
COWC_RESOLUTION_M = 0.15
VECTOR_SUFFIXES = (
    *(".gpkg", ".shp", ".zip", ".gdb", ".geojson", ".kml", ".kmz", ".fgb"),
    *(".parquet", ".geoparquet"),
)
SUFFIXES = (*VECTOR_SUFFIXES, ".csv", ".tsv", ".txt", ".xml", ".json", ".mat")
_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OSError,
    SyntaxError,
    RuntimeError,
)


def read_label_file(path: Path, scene: Scene, layer: str | None) -> Annotations | ImageCounts:
    """Read any label file. YOLO text and masks need the size of their `scene`."""
    suffix = path.suffix.lower()
    if suffix in VECTOR_SUFFIXES:
        return _read_vector(path, layer)
    readers: dict[str, tuple[str, Callable[[], Annotations | ImageCounts]]] = {
        ".csv": ("a table", lambda: read_table(path)),
        ".tsv": ("a table", lambda: read_table(path)),
        ".txt": ("YOLO text", lambda: _read_yolo(path, scene)),
        ".xml": ("Pascal VOC", lambda: _read_voc(path)),
        ".json": ("COCO", lambda: _read_json(path)),
        ".mat": ("ShanghaiTech's format", lambda: _read_mat(path)),
        ".png": ("a COWC mask", lambda: _read_cowc(path, scene)),
    }
    if suffix not in readers:
        raise InputError(f"{path} is not a label file. Save it as one of {', '.join(SUFFIXES)}.")
    if not path.exists():
        raise InputError(f"{path} is a broken link. Mend or remove it.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than 1 GiB. Split it into a file for each image.")
    name, read = readers[suffix]
    try:
        return read()
    except InputError:
        raise
    except _MALFORMED as error:
        raise InputError(
            f"{path} cannot be read as {name} ({error!r}). Export it again."
        ) from error


def _read_vector(path: Path, layer: str | None) -> Annotations:
    vectors = read_vectors(path, layer, "Choose one with --labels-layer", usual="points")
    # A multi-point is several objects. A multi-polygon is one object in several pieces.
    is_points = shapely.get_dimensions(vectors.shapes) == 0
    points, of_point = shapely.get_parts(vectors.shapes[is_points], return_index=True)
    shapes = np.concatenate([points, vectors.shapes[~is_points]])
    rows = np.concatenate([np.flatnonzero(is_points)[of_point], np.flatnonzero(~is_points)])
    present = shapely.is_geometry(shapes) & ~shapely.is_empty(shapes)
    shapes, rows = shapes[present], rows[present]

    sizes = np.sqrt(shapely.area(shapes))
    columns = {name.lower(): name for name in vectors.attributes.column_names}
    named = next((columns[n] for n in ("class", "label", "category") if n in columns), None)
    return Annotations(
        xy=shapely.get_coordinates(shapely.centroid(shapes)),
        space="map",
        crs=vectors.crs,
        sizes=sizes if sizes.all() else None,
        classes=np.array(vectors.attributes[named].to_pylist(), str)[rows] if named else None,
    )


def _read_yolo(path: Path, scene: Scene) -> Annotations:
    """Each line is a class, then a box's centre and size or a polygon's corners, from 0 to 1."""
    lines = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    rows = [np.array(line[1:], dtype=np.float64) for line in lines]
    boxes, posed = [], _are_poses([values for values in rows if len(values) >= 6])
    for values in rows:
        if len(values) in (4, 5) or (posed and len(values) >= 6):  # A score or keypoints follow.
            boxes.append([*(values[:2] - values[2:4] / 2), *(values[:2] + values[2:4] / 2)])
        elif len(values) >= 6:
            boxes.append([*values.reshape(-1, 2).min(axis=0), *values.reshape(-1, 2).max(axis=0)])
        else:
            raise ValueError(f"a line has {len(values) + 1} values, where a box has 5")
    annotations = Annotations.of_boxes(
        np.reshape(boxes, (-1, 4)) * ([scene.width, scene.height] * 2)
    )
    return replace(annotations, classes=np.array([line[0] for line in lines], str))


def _are_poses(rows: list[Floats]) -> bool:
    """Whether long lines are boxes with keypoints. Read the wrong way, objects come out huge."""
    as_boxes = sum(values[2:4].max() for values in rows)
    as_polygons = sum(max(np.ptp(values[::2]), np.ptp(values[1::2])) for values in rows)
    return bool(2 * as_boxes < as_polygons)


def _read_voc(path: Path) -> Annotations:
    root = ElementTree.parse(path).getroot()
    if root.tag != "annotation":
        raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
    objects = root.findall("object")
    sides = ("xmin", "ymin", "xmax", "ymax")
    boxes = [[float(o.findtext(f"bndbox/{side}", "")) for side in sides] for o in objects]
    classes = np.array([o.findtext("name", "").strip() for o in objects], str)
    size = tuple(float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    return replace(Annotations.of_boxes(np.array(boxes)), classes=classes, drawn_on={"": size})


def _read_json(path: Path) -> Annotations:
    document = json.loads(path.read_bytes())
    if "features" in document:
        return _read_vector(path, None)
    images = {image["id"]: image["file_name"] for image in document["images"]}
    classes = {category["id"]: category["name"] for category in document.get("categories", [])}
    objects = [o for o in document["annotations"] if not o.get("iscrowd")]
    boxes = np.array([o["bbox"] for o in objects], dtype=np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return replace(
        Annotations.of_boxes(boxes),
        classes=np.array([classes.get(o.get("category_id"), "") for o in objects], str),
        images=np.array([images[o["image_id"]] for o in objects], str),
        listed=tuple(images.values()),
        drawn_on={
            image["file_name"]: (float(image.get("width") or 0), float(image.get("height") or 0))
            for image in document["images"]
        },
    )


def _read_mat(path: Path) -> Annotations:
    from scipy.io.matlab import MatReadError, loadmat

    try:
        location = loadmat(path, simplify_cells=True)["image_info"]["location"]
    except MatReadError as error:
        raise ValueError(error) from error
    return Annotations(np.reshape(location, (-1, 2)).astype(np.float64), "pixels")


def _read_cowc(path: Path, scene: Scene) -> Annotations:
    negatives = path.with_name(path.name[: -len("Cars.png")] + "Negatives.png")
    return Annotations(
        _marked_pixels(path, scene),
        "pixels",
        negatives=_marked_pixels(negatives, scene) if negatives.exists() else None,
    )


def _marked_pixels(path: Path, scene: Scene) -> Floats:
    """The centres of a mask's coloured pixels, read a strip at a time."""
    mask = open_scene(str(path))
    if (mask.width, mask.height) != (scene.width, scene.height):
        raise InputError(
            f"{path} is {mask.width} x {mask.height}, and {scene.name} is {scene.width} x "
            f"{scene.height}. A mask must be the size of its scene."
        )
    found = []
    for top in range(0, mask.height, 256):
        strip = Box(0, top, mask.width, min(top + 256, mask.height))
        with open_raster(mask.source, mask.name, mask.version) as dataset:
            values = dataset.read(mask.bands.indexes, window=(strip[1::2], strip[::2]))
        row, col = np.divmod(np.flatnonzero(values.max(axis=0)), mask.width)
        if len(row) > strip.area / 10:
            raise InputError(f"{path} is mostly coloured. A mask has one pixel for each object.")
        found.append(np.column_stack([col, row + top]) + 0.5)
    return np.concatenate(found)
