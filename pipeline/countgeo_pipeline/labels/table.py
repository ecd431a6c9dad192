"""Reading labels from a table of points, boxes or counts."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.tables import Table, bare_name, find_table, read_text
from countgeo_pipeline.geometry.crs import LON_LAT
from countgeo_pipeline.labels.annotations import Annotations, ImageCounts, Space

_LAYOUTS: dict[tuple[str, ...], Space] = {
    ("col", "row"): "pixels",
    ("xmin", "ymin", "xmax", "ymax"): "either",
    ("easting", "northing"): "map",
    ("lon", "lat"): "map",
    ("x", "y"): "either",
    ("image", "count"): "pixels",
}
_SYNONYMS = {
    "image": ("imagepath", "imagename", "imageid", "file", "filename", "path", "scene"),
    "class": ("label", "category", "classname"),
    "col": ("column",),
    "lon": ("long", "lng", "longitude"),
    "lat": ("latitude",),
}
_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms}


def read_table(path: Path) -> Annotations | ImageCounts:
    text = read_text(path)
    if not text.strip():
        return Annotations(np.empty((0, 2)), "pixels")
    table = _find_table(path, text)
    layout = _layout(table.header)
    _check_one_meaning(table, layout)
    values, images = table.numbers(tuple(n for n in layout if n != "image")), table.texts("image")
    blank = np.isnan(values)
    if images is not None and (images == "").any():
        raise table.fault(int((images == "").argmax()), "it names no image. Fill that in")
    if images is not None and "count" in layout:
        return ImageCounts(images, values[:, 0])
    partial = blank.any(axis=1) & ~blank.all(axis=1)
    if partial.any():
        raise table.fault(int(partial.argmax()), "a coordinate is missing. Fill it in")

    space = _LAYOUTS[layout]
    annotations = (
        Annotations.of_boxes(values, space) if len(layout) == 4 else Annotations(values, space)
    )
    # A row with an image and no coordinates says that the image is empty.
    return replace(
        annotations,
        crs=LON_LAT if layout == ("lon", "lat") else None,
        classes=table.texts("class"),
        images=images,
        listed=() if images is None else tuple(np.unique(images).tolist()),
    )[np.flatnonzero(~blank.all(axis=1))]


def _find_table(path: Path, text: str) -> Table:
    if table := find_table(path, text, _column_name, _layout):
        return table
    choices = "; ".join(", ".join(layout) for layout in _LAYOUTS)
    raise InputError(
        f"{path} has no header that names its coordinates. Save it as a UTF-8 CSV, with one of "
        f"these sets of columns: {choices}."
    )


def _check_one_meaning(table: Table, layout: tuple[str, ...]) -> None:
    names = set(table.header)
    # In a field trial, col and row number the plots. In countgeo's own CSVs, they are pixels.
    if layout == ("col", "row") and not {"image", "score"} <= names:
        other = _layout([name for name in table.header if name not in (*layout, "count")])
        if other:
            raise InputError(
                f"{table.path} has both col, row and {', '.join(other)}. Keep those that place "
                "the objects."
            )
    if "count" in names - set(layout) and len(layout) == 2:
        raise InputError(
            f"{table.path} has both {', '.join(layout)} and count, so a row could be one object or "
            "a counted plot. Keep the coordinates, or image and count."
        )
    if layout == ("x", "y") and ({"w", "h"} <= names or {"width", "height"} <= names):
        raise InputError(
            f"{table.path} has x, y and a size, so x, y could be a box's corner or its centre. "
            "Give xmin, ymin, xmax, ymax, or centres with no size."
        )


def _column_name(cell: str) -> str:
    name = bare_name(cell)
    return _NAMES.get(name, name)


def _layout(header: list[str]) -> tuple[str, ...]:
    return next((layout for layout in _LAYOUTS if set(layout) <= set(header)), ())
