"""Telling the format of a label file, and reading it."""

import json
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.handles import open_raster
from countgeo_pipeline.imagery.scene import Scene, open_scene
from countgeo_pipeline.labels.annotations import Annotations, Counts
from countgeo_pipeline.labels.formats.json_formats import read_coco, read_dotdotgoose, read_labelme
from countgeo_pipeline.labels.formats.label_studio import is_label_studio, read_label_studio
from countgeo_pipeline.labels.formats.suffixes import SUFFIXES, VECTOR_SUFFIXES
from countgeo_pipeline.labels.formats.table import read_table
from countgeo_pipeline.labels.formats.vector import read_vector
from countgeo_pipeline.labels.formats.xml_formats import read_cvat, read_voc
from countgeo_pipeline.labels.formats.yolo import read_yolo
from countgeo_pipeline.labels.options import LabelOptions

MAX_TEXT_BYTES = 2**30
COWC_SUFFIX = "_annotated_cars.png"
COWC_RESOLUTION_M = 0.15

Reader = tuple[str, Callable[[], Annotations | Counts]]
"""The name of a format, and the call that reads the file as that."""


def read_label_file(path: Path, scene: Scene, options: LabelOptions) -> Annotations | Counts:
    """Read any label file. `scene` is the image that a file for only one image belongs to."""
    suffix = path.suffix.lower()
    if suffix in VECTOR_SUFFIXES:
        return read_vector(path, options.labels_layer)
    if suffix not in (*SUFFIXES, ".png"):
        raise InputError(f"{path} is not a label file. Save it as one of {', '.join(SUFFIXES)}.")
    if not path.exists():
        raise InputError(f"{path} is a broken link. Mend or remove it.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than 1 GiB. Split it into a file for each image.")
    name = suffix[1:].upper()
    try:
        name, read = _reader(path, scene, options)
        return read()
    except InputError:
        raise
    except KeyError as error:
        cause = f"an entry has no {error}"
    except (IndexError, TypeError, AttributeError):
        cause = "an entry is not laid out as expected"
    except (ValueError, OSError, SyntaxError, RuntimeError) as error:
        cause = str(error)
    raise InputError(f"{path} cannot be read as {name}: {cause}. Export it again.")


def _reader(path: Path, scene: Scene, options: LabelOptions) -> Reader:
    match path.suffix.lower():
        case ".txt":
            return "YOLO text", lambda: read_yolo(path, scene)
        case ".xml":
            return _xml_reader(path)
        case ".json" | ".pnt":
            return _json_reader(path, scene)
        case ".mat":
            return "ShanghaiTech's format", lambda: _read_mat(path)
        case ".png":
            return "a COWC mask", lambda: _read_cowc(path, scene)
    return "a table", lambda: read_table(path, options)


def _xml_reader(path: Path) -> Reader:
    root = ElementTree.parse(path).getroot()
    if root.tag == "annotation":
        return "Pascal VOC", lambda: read_voc(root)
    if root.tag == "annotations":
        return "CVAT's XML", lambda: read_cvat(root)
    raise InputError(
        f"{path} is XML of an unknown kind. Export the labels as Pascal VOC or CVAT for images."
    )


def _json_reader(path: Path, scene: Scene) -> Reader:
    document = json.loads(path.read_bytes())
    keys = set(document) if isinstance(document, dict) else set()
    if "features" in keys:
        return "GeoJSON", lambda: read_vector(path, None)
    if {"images", "annotations"} <= keys:
        return "COCO", lambda: read_coco(document)
    if "shapes" in keys:
        # A file that is named after the scene is its own, even if both were renamed since.
        is_own = Path(scene.name).stem.lower() == path.stem.lower()
        image = "" if is_own else document.get("imagePath") or ""
        return "LabelMe's JSON", lambda: read_labelme(document, image)
    if {"points", "classes"} <= keys:
        return "DotDotGoose's points", lambda: read_dotdotgoose(document)
    if is_label_studio(document):
        return "Label Studio's JSON", lambda: read_label_studio(document, path)
    raise InputError(
        f"{path} is JSON of an unknown kind. Export the labels as COCO, GeoJSON, LabelMe, Label "
        "Studio (JSON or JSON-MIN) or DotDotGoose (.pnt)."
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
