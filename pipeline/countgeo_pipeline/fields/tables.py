"""Reading a table from a CSV, as spreadsheets save it, or from a workbook."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
_TITLE_ROWS = 20
_SAVE_AS_UTF8 = "Save the file as CSV UTF-8"

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Sheet:
    """Which sheet of a workbook to read: `name`, else the only filled one, else `default`.

    `default` is not taken from among others with that word in their names, such as "design v2".
    """

    how_to_choose: str
    name: str | None = None
    default: str = ""


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    """A workbook has a comma here, since its numbers are read with decimal points."""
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
            if "\N{REPLACEMENT CHARACTER}" in cell:  # Only the columns that are read must be UTF-8.
                raise self.fault(index, f"its {name} is not UTF-8 text. {_SAVE_AS_UTF8}")
        return np.array(cells, str)

    def numbers(self, names: tuple[str, ...], counts: bool = False) -> Floats:
        """Columns as numbers, with NaN for blanks and one decimal mark for all -> (rows, names).

        In `counts`, a number such as 1.200 is never taken to have decimals.
        """
        cells = [self.texts(name) for name in names]
        texts = [text for row in zip(*cells, strict=True) for text in row]
        point, comma = (_parse(texts, decimal) for decimal in ".,")
        readable = [values for values in (point, comma) if not np.isinf(values).any()]
        if not readable:
            at = max(int(np.isinf(values).argmax()) for values in (point, comma))
            raise self.fault(at // len(names), f"{str(texts[at])!r} is not a number. Correct it")
        if len(readable) == 2 and not np.array_equal(point, comma, equal_nan=True):
            # Every mark has three digits after it, so only the delimiter can say which it is.
            has_commas = any("," in text for text in texts)
            usual_for_decimals = self.delimiter == ";" if has_commas else self.delimiter != ";"
            all_marked = all(re.search("[.,]|^$", text) for text in texts)
            if counts or not (usual_for_decimals and (all_marked or self.delimiter == ",")):
                at = int((np.abs(point - comma) > 0).argmax())
                cause = f"{str(texts[at])!r} could be {point[at]:g} or {comma[at]:g}"
                raise self.fault(at // len(names), f"{cause}. Save it without thousands separators")
            readable = [comma if has_commas else point]
        return readable[0].reshape(-1, len(names))

    def fault(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.rows[row][0]}: {cause}.")


def find_table(
    path: Path, sheet: Sheet, name: Callable[[str], str], is_header: Callable[[list[str]], object]
) -> Table | None:
    """Find the first row that, with `name` applied to its cells, satisfies `is_header`.

    An empty file gives a table with no columns.
    """
    readings = {",": _sheet_rows(path, sheet)} if is_workbook(path) else _csv_rows(path)
    for delimiter, rows in readings.items():
        filled = ((line, cells) for line, cells in rows if any(map(str.strip, cells)))
        titles = None
        for _, titles in islice(filled, _TITLE_ROWS):
            if is_header(header := [name(cell) for cell in titles]):
                body = [row for row in filled if row[1] != titles]
                return _checked(Table(path, delimiter, header, titles, body))
        if titles is None:
            return Table(path, delimiter, [], [], [])
    return None


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def _csv_rows(path: Path) -> dict[str, Rows]:
    """The file's rows, as each possible delimiter would split them."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text, and may be UTF-16. {_SAVE_AS_UTF8}.")

    def split(delimiter: str) -> Rows:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            yield from ((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. Correct it.") from None

    return {delimiter: split(delimiter) for delimiter in ",;\t|"}


def _sheet_rows(path: Path, sheet: Sheet) -> Rows:
    try:
        with CalamineWorkbook.from_path(path) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            filled = {name: s for name in shown if (s := book.get_sheet_by_name(name)).height}
    except (CalamineError, OSError) as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again.") from None
    if not filled:
        return
    default = sheet.default if sum(sheet.default in name.lower() for name in filled) == 1 else ""
    chosen = sheet.name or (next(iter(filled)) if len(filled) == 1 else default)
    if not (found := [s for name, s in filled.items() if name.lower() == chosen.lower()]):
        raise InputError(f"{path} has the sheets {', '.join(filled)}. {sheet.how_to_choose}.")
    rows = found[0].to_python(skip_empty_area=False, preserve_errors=True)
    for at in range(len(rows)):
        yield at + 1, [_cell_text(cell) for cell in rows[at]]


def _cell_text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"  # As many digits as a spreadsheet shows, and 7 for 7.0.
    return cell.value if isinstance(cell, CellError) else str(cell)


def bare_name(title: str) -> str:
    """A column's title without its case, its punctuation, and any unit in brackets."""
    return re.sub(r"\(.*\)|[\W_]", "", title.lower())


def _checked(table: Table) -> Table:
    for index, (_, row) in enumerate(table.rows):
        if any(map(str.strip, row[len(table.header) :])):
            raise table.fault(index, "it has more cells than the header. Quote any decimal commas")
        cells = [] if is_workbook(table.path) else row
        swallowed = [line for cell in cells for line in cell.splitlines()[1:]]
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
