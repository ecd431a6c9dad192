"""Reading labels from a table of points, boxes or counts."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.tables import Sheet, Table, bare_name, find_table
from countgeo_pipeline.geometry.crs import LON_LAT
from countgeo_pipeline.labels.annotations import Annotations, Counts, Space, Texts
from countgeo_pipeline.labels.formats.count_table import (
    ID_NAMES,
    count_columns,
    id_column,
    is_dotdotgoose_counts,
    read_counts,
)
from countgeo_pipeline.labels.options import LabelOptions

_LAYOUTS: dict[tuple[str, ...], Space] = {
    ("col", "row"): "pixels",
    ("xmin", "ymin", "xmax", "ymax"): "either",
    ("easting", "northing"): "map",
    ("lon", "lat"): "map",
    ("x", "y"): "either",
}
_SYNONYMS = {
    "image": ("imagepath", "imagename", "imageid", "file", "filename", "path", "scene"),
    "class": ("label", "category", "classname"),
    "col": ("column",),
    "lon": ("long", "lng", "longitude"),
    "lat": ("latitude",),
    "count": ("counts", "total", "tally"),
    "imagewidth": ("imgwidth", "imgw", "imagew", "originalwidth"),
    "imageheight": ("imgheight", "imgh", "imageh", "originalheight"),
}
_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms}
_SUMMARY = re.compile(
    r"(grand|sub|overall)?(totals?|sum|average|avg|mean|median|min|max|minimum|maximum|sd|stdev)"
)
_SUMMARY_FAULT = "it summarises the other rows, and is not a label. Delete it"


def read_table(
    path: Path, options: LabelOptions | None = None, sheet: Sheet | None = None
) -> Annotations | Counts:
    options = options or LabelOptions()
    options = replace(
        options,
        count_column=options.count_column and _column_name(options.count_column),
        id_column=options.id_column and _column_name(options.id_column),
    )
    sheet = sheet or Sheet("Choose one with --labels-layer", options.labels_layer)
    table = _find_table(path, sheet, options)
    if not table.header:
        return Annotations(np.empty((0, 2)), "pixels")
    layout = _layout(table.header)
    if not layout or options.count_column or _is_tally(table, layout, options):
        for names in (table.texts("image"), table.texts(id_column(table, options) or "image")):
            _check_no_summary(table, [] if names is None else names.tolist())
        return read_counts(table, options)
    _check_no_summary(table, [next(filter(str.strip, cells)) for _, cells in table.rows])
    _check_one_meaning(table, layout)
    values, images = table.numbers(layout), table.texts("image")
    blank = np.isnan(values)
    if images is not None and (images == "").any():
        raise table.fault(int((images == "").argmax()), "it names no image. Fill that in")
    # A row with an image and no coordinates says that the image is empty.
    empty = blank.all(axis=1)
    if (partial := blank.any(axis=1) & ~empty).any():
        raise table.fault(int(partial.argmax()), "a coordinate is missing. Fill it in")
    if images is None and empty.all() and table.rows:
        raise table.fault(0, "it has no coordinates, and nor has any other. Fill them in")
    _check_no_mean(table, values)

    space = _LAYOUTS[layout]
    annotations = (
        Annotations.of_boxes(values, space) if len(layout) == 4 else Annotations(values, space)
    )
    return replace(
        annotations,
        crs=LON_LAT if layout == ("lon", "lat") else None,
        classes=table.texts("class"),
        images=images,
        listed=() if images is None else tuple(np.unique(images).tolist()),
        drawn_on={} if space == "map" else _image_sizes(table, values, images),
    )[np.flatnonzero(~empty)]


def _find_table(path: Path, sheet: Sheet, options: LabelOptions) -> Table:
    keys = {"image", *ID_NAMES, options.id_column}

    def is_certain(names: list[str]) -> bool:
        return bool(_layout(names) or ("count" in names and keys & set(names)))

    def has_key(names: list[str]) -> bool:
        return sum(map(bool, names)) > 1 and bool(keys & set(names))

    for is_header in (is_certain, has_key):  # A title line may also have a cell such as "Image".
        if table := find_table(path, sheet, _column_name, is_header):
            return table
    choices = "; ".join(", ".join(layout) for layout in _LAYOUTS)
    raise InputError(
        f"{path} has no header that names its coordinates or counts. Give it one of these sets of "
        f"columns: {choices}; image, count; plot, count."
    )


def _is_tally(table: Table, layout: tuple[str, ...], options: LabelOptions) -> bool:
    """Whether a table holds counts, although some of its columns are named like coordinates."""
    if is_dotdotgoose_counts(table):
        return True
    key = id_column(table, options)
    if layout == ("col", "row") and key and key != "id":  # A field book has one line for each plot.
        ids = table.texts(key)
        return ids is not None and len(set(ids)) == len(ids) and bool(count_columns(table, options))
    has_key = key or "image" in table.header
    return bool(has_key and np.isnan(table.numbers(layout)).all() and count_columns(table, options))


def _check_no_summary(table: Table, names: list[str]) -> None:
    """Refuse a row whose name is a word such as Total or Average."""
    for index, name in enumerate(names):
        if name.strip()[:1].isalpha() and _SUMMARY.fullmatch(bare_name(name)):
            raise table.fault(index, _SUMMARY_FAULT)


def _check_no_mean(table: Table, values: Floats) -> None:
    """Refuse one of the last rows if it holds the means of those above, whatever it is called."""
    rows = np.flatnonzero(~np.isnan(values[:, 0]))
    for at in range(max(6, len(rows) - 4), len(rows)):
        others = values[rows[:at]]
        if (np.abs(values[rows[at]] - others.mean(axis=0)) < 2e-3 * np.ptp(others, axis=0)).all():
            cause = (
                "it holds the average of the other rows. Delete it or, if it is a label, move it"
            )
            raise table.fault(int(rows[at]), f"{cause} up")


def _check_one_meaning(table: Table, layout: tuple[str, ...]) -> None:
    names = set(table.header)
    # In a field trial, col and row number the plots. In countgeo's own CSVs, they are pixels.
    other = _layout([name for name in table.header if name not in layout])
    if layout == ("col", "row") and other and not {"image", "score"} <= names:
        raise InputError(
            f"{table.path} has both col, row and {', '.join(other)}. Keep those that place the "
            "objects."
        )
    if "count" in names and len(layout) == 2:
        raise InputError(
            f"{table.path} has both {', '.join(layout)} and count, so a row could be one object or "
            "a counted plot. Delete the counts, or pass --count-column count."
        )
    if layout == ("x", "y") and ({"w", "h"} <= names or {"width", "height"} <= names):
        raise InputError(
            f"{table.path} has x, y and a size, so x, y could be a box's corner or its centre. "
            "Give xmin, ymin, xmax, ymax, or centres with no size. If the size is the image's, "
            "name its columns image_width and image_height."
        )


def _image_sizes(
    table: Table, values: Floats, images: Texts | None
) -> dict[str, tuple[float, ...]]:
    """The width and height that the table states for each image."""
    if {"imagewidth", "imageheight"} <= set(table.header):
        sizes = table.numbers(("imagewidth", "imageheight"))
    elif {"width", "height"} <= set(table.header):
        sizes = table.numbers(("width", "height"))
        # These may measure the objects instead: then they match the boxes, or are far too small.
        of_boxes = values.shape[1] == 4 and np.allclose(
            sizes, np.abs(values[:, 2:] - values[:, :2]), atol=1.5, equal_nan=True
        )
        if of_boxes or (values[:, :2] > sizes).any(axis=1).sum() > len(sizes) / 2:
            return {}
    else:
        return {}
    found: dict[str, tuple[float, ...]] = {}
    for row in np.flatnonzero(~np.isnan(sizes).any(axis=1)).tolist():
        image, size = "" if images is None else str(images[row]), tuple(sizes[row].tolist())
        if found.setdefault(image, size) != size:
            cause = "its image has another width or height than on an earlier line"
            raise table.fault(row, f"{cause}. Correct it, or rename columns that measure objects")
    return found


def _column_name(cell: str) -> str:
    name = bare_name(cell)
    return _NAMES.get(name, name)


def _layout(header: list[str]) -> tuple[str, ...]:
    return next((layout for layout in _LAYOUTS if set(layout) <= set(header)), ())
