"""Reading a CSV, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError

_TITLE_ROWS = 20
_SAVE_AS_UTF8 = "Save the file as CSV UTF-8"


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    header: list[str]
    """The columns' names, normalised by the caller of `find_table`."""
    titles: list[str]
    """The header as it is written."""
    rows: list[tuple[int, list[str]]]
    """Each row's line number and cells."""

    def texts(self, name: str) -> NDArray[np.str_] | None:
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
        """Columns as numbers, with NaN for blanks and one decimal mark for all -> (rows, names)."""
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


def read_text(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text, and may be UTF-16. {_SAVE_AS_UTF8}.")
    return text


def find_table(
    path: Path, text: str, name: Callable[[str], str], is_header: Callable[[list[str]], object]
) -> Table | None:
    """Try each delimiter until a row, with `name` applied to its cells, satisfies `is_header`."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        filled = (row for row in reader if any(map(str.strip, row)))
        try:
            for row in islice(filled, _TITLE_ROWS):
                if is_header(header := [name(cell) for cell in row]):
                    rows = [(reader.line_num, cells) for cells in filled if cells != row]
                    return _checked(Table(path, delimiter, header, row, rows))
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. Correct it.") from None
    return None


def bare_name(title: str) -> str:
    """A column's title without its case, its punctuation, and any unit in brackets."""
    return re.sub(r"\(.*\)|[\W_]", "", title.lower())


def _checked(table: Table) -> Table:
    for index, (_, row) in enumerate(table.rows):
        if any(map(str.strip, row[len(table.header) :])):
            raise table.fault(index, "it has more cells than the header. Quote any decimal commas")
        swallowed = [line for cell in row for line in cell.splitlines()[1:]]
        if any(line.count(table.delimiter) >= len(table.header) - 1 for line in swallowed):
            raise table.fault(index, "a quotation mark is never closed. Close or remove it")
    return table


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
