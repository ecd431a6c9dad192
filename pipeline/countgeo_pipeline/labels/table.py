"""Labels in a CSV, as spreadsheets save it."""

import csv
import io
import re
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.ground import LON_LAT
from countgeo_pipeline.labels.marks import ImageCounts, Marks, Space, Texts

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
_TITLE_ROWS = 20
_SAVE_AS_UTF8 = "Save the file as CSV UTF-8"


@dataclass(frozen=True)
class _Table:
    path: Path
    delimiter: str
    header: list[str]
    rows: list[tuple[int, list[str]]]
    """Each with its line number."""

    def texts(self, name: str) -> Texts | None:
        if name not in self.header:
            return None
        if self.header.count(name) > 1:
            raise InputError(f"{self.path} has more than one {name} column. Keep one.")
        at = self.header.index(name)
        cells = [row[at].strip() if at < len(row) else "" for _, row in self.rows]
        for index, cell in enumerate(cells):
            if "\N{REPLACEMENT CHARACTER}" in cell:  # In a column that is not read, it is harmless.
                raise self.fault(index, f"its {name} is not UTF-8 text. {_SAVE_AS_UTF8}")
        return np.array(cells, str)

    def numbers(self, names: tuple[str, ...]) -> Floats:
        """(rows, names), with NaN for blanks. The whole file settles the decimal mark."""
        cells = [self.texts(name) for name in names]
        texts = [text for row in zip(*cells, strict=True) for text in row]
        point, comma = (_parse(texts, decimal) for decimal in ".,")
        readable = [values for values in (point, comma) if not np.isinf(values).any()]
        if not readable:
            at = max(int(np.isinf(values).argmax()) for values in (point, comma))
            raise self.fault(at // len(names), f"{str(texts[at])!r} is not a number. Correct it")
        if len(readable) == 2 and not np.array_equal(point, comma, equal_nan=True):
            has_commas = any("," in text for text in texts)
            all_marked = all(re.search("[.,]|^$", text) for text in texts)
            if not all_marked and (has_commas or self.delimiter != ","):
                at = int((np.abs(point - comma) > 0).argmax())
                cause = f"{str(texts[at])!r} could be {point[at]:g} or {comma[at]:g}"
                raise self.fault(at // len(names), f"{cause}. Save it without thousands separators")
            readable = [comma if has_commas else point]
        return readable[0].reshape(-1, len(names))

    def fault(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.rows[row][0]}: {cause}.")


def read_table(path: Path) -> Marks | ImageCounts:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text, and may be UTF-16. {_SAVE_AS_UTF8}.")
    if not text.strip():
        return Marks(np.empty((0, 2)), "pixels")
    table = _find_table(path, text)
    layout = _layout(table.header)
    _check_one_meaning(table, layout)
    values, images = table.numbers(tuple(n for n in layout if n != "image")), table.texts("image")
    blank = np.isnan(values)
    if images is not None and (images == "").any():
        raise table.fault(int((images == "").argmax()), "it names no image. Fill that in")
    if images is not None and "count" in layout:
        return ImageCounts(images[~blank[:, 0]], values[~blank])
    partial = blank.any(axis=1) & ~blank.all(axis=1)
    if partial.any():
        raise table.fault(int(partial.argmax()), "a coordinate is missing. Fill it in")

    space = _LAYOUTS[layout]
    marks = Marks.of_boxes(values, space) if len(layout) == 4 else Marks(values, space)
    # A row with an image and no coordinates says that the image is empty.
    return replace(
        marks,
        crs=LON_LAT if layout == ("lon", "lat") else None,
        classes=table.texts("class"),
        images=images,
        listed=() if images is None else tuple(np.unique(images).tolist()),
    )[np.flatnonzero(~blank.all(axis=1))]


def _find_table(path: Path, text: str) -> _Table:
    """The header is the first row that, cut at some delimiter, names the columns of a layout."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        filled = (row for row in reader if any(map(str.strip, row)))
        try:
            for row in islice(filled, _TITLE_ROWS):
                if _layout(header := [_column_name(cell) for cell in row]):
                    rows = [(reader.line_num, cells) for cells in filled if cells != row]
                    return _checked(_Table(path, delimiter, header, rows))
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. Correct it.") from None
    choices = "; ".join(", ".join(layout) for layout in _LAYOUTS)
    raise InputError(
        f"{path} has no header that names its coordinates. Save it as a UTF-8 CSV, with one of "
        f"these sets of columns: {choices}."
    )


def _check_one_meaning(table: _Table, layout: tuple[str, ...]) -> None:
    names = set(table.header)
    # In a field trial, col and row number the plots. In our own points, they are pixels.
    if layout == ("col", "row") and not {"image", "score"} <= names:
        other = _layout([name for name in table.header if name not in (*layout, "count")])
        if other:
            raise InputError(
                f"{table.path} has both col, row and {', '.join(other)}. Keep those that place "
                "the objects."
            )
    if layout == ("x", "y") and ({"w", "h"} <= names or {"width", "height"} <= names):
        raise InputError(
            f"{table.path} has x, y and a size, so x, y could be a box's corner or its centre. "
            "Give xmin, ymin, xmax, ymax, or centres with no size."
        )


def _checked(table: _Table) -> _Table:
    for index, (_, row) in enumerate(table.rows):
        if any(map(str.strip, row[len(table.header) :])):
            raise table.fault(index, "it has more cells than the header. Quote any decimal commas")
        swallowed = [line for cell in row for line in cell.splitlines()[1:]]
        if any(line.count(table.delimiter) >= len(table.header) - 1 for line in swallowed):
            raise table.fault(index, "a quotation mark is never closed. Close or remove it")
    return table


def _column_name(cell: str) -> str:
    name = re.sub(r"\(.*\)|[\W_]", "", cell.lower())
    return _NAMES.get(name, name)


def _layout(header: list[str]) -> tuple[str, ...]:
    return next((layout for layout in _LAYOUTS if set(layout) <= set(header)), ())


def _parse(texts: list[str], decimal: str) -> Floats:
    """Numbers with the given decimal mark. A blank is NaN, and what cannot be read is infinite."""
    groups = r"[\s'" + ("," if decimal == "." else ".") + "]"
    whole = rf"(?:[1-9]\d{{0,2}}(?:{groups}\d{{3}})+|\d+)"
    mark = re.escape(decimal)
    number = re.compile(rf"[+-]?(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?")
    separator = re.compile(groups)

    def parse(text: str) -> float:
        if not number.fullmatch(text):
            return np.nan if text in ("", "NA") else np.inf
        return float(separator.sub("", text).replace(decimal, "."))

    return np.array([parse(text) for text in texts], dtype=np.float64)
