"""Reading a table of counts: one line for each image or field, with no positions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.tables import Table, bare_name
from countgeo_pipeline.labels.annotations import Counts, Texts
from countgeo_pipeline.labels.options import LabelOptions

ID_NAMES = ("fieldid", "plot", "plotid", "plotno", "plotnumber", "field", "parcel", "id")
_NOT_COUNTS = {
    *("", "image", "class", "fid", "index", "unnamed0", "surveyid", "date", "year", *ID_NAMES),
    *("row", "col", "range", "rep", "block", "entry", "x", "y", "lon", "lat"),
    *("width", "height", "imagewidth", "imageheight"),
}
_PLURAL_OR_COUNT = re.compile(r"n|no|num\w*|\w*count\w*|\w*total\w*|\w+s")
_RATE = re.compile(r"%|(per|/)[\W_]*(m[2²]?|ha|ac|acre|ft2?|sq\w*)\b", re.IGNORECASE)


def read_counts(table: Table, options: LabelOptions) -> Counts:
    """The columns that `options` names must be spelled as in `table.header`."""
    key, images = id_column(table, options), table.texts("image")
    ids = table.texts(key) if key else None
    if (names := ids if images is None else images) is None:
        raise InputError(f"{table.path} has no image or plot column. Add one.")
    if (blank := names == "").any():
        cause = "it names no image or plot. Fill that in or, if it is a total, delete it"
        raise table.fault(int(blank.argmax()), cause)
    columns = _chosen_columns(table, options)
    counts, classes = table.numbers(tuple(columns), counts=True), table.texts("class")
    check_counts(counts, table.path)
    titles = dict(zip(table.header, map(str.strip, table.titles), strict=True))
    if not options.count_column and (rates := [n for n in columns if _RATE.search(titles[n])]):
        raise InputError(
            f"The column {titles[rates[0]]} of {table.path} seems to hold densities or "
            "percentages. Give numbers of objects or, if it does, name it with --count-column."
        )

    def repeated(texts: Texts | None) -> Texts | None:
        return None if texts is None else texts.repeat(len(columns))

    if classes is None and (options.classes or len(columns) > 1):
        classes = np.array([titles[name] for name in columns] * len(counts), str)
    else:
        classes = repeated(classes)
    return Counts(counts.ravel(), repeated(images), repeated(ids), titles.get(key, ""), classes)


def id_column(table: Table, options: LabelOptions) -> str:
    """The column that names each line's field, or "" if there is none."""
    return next((n for n in (options.id_column, *ID_NAMES) if n and n in table.header), "")


def is_dotdotgoose_counts(table: Table) -> bool:
    """DotDotGoose writes a column for each class, and then the image's own location as x, y."""
    header = table.header
    return header[:2] == ["surveyid", "image"] and "class" not in header and "x" in header[3:]


def count_columns(table: Table, options: LabelOptions) -> list[str]:
    """The columns that could hold counts, since their first filled cell is a number."""
    if is_dotdotgoose_counts(table):
        return table.header[2 : table.header.index("x", 3)]
    columns = []
    for at, name in enumerate(table.header):
        cells = (row[at].strip() for _, row in table.rows if at < len(row))
        first = next((cell for cell in cells if cell not in ("", "NA")), "")
        is_number = re.fullmatch(r"-?\d[\d\s.,']*", first)
        if name == "count" or (is_number and name not in {*_NOT_COUNTS, options.id_column}):
            columns.append(name)
    return columns


def _chosen_columns(table: Table, options: LabelOptions) -> list[str]:
    columns, titles = count_columns(table, options), ", ".join(filter(None, table.titles))
    if options.count_column:
        if options.count_column not in table.header:
            raise InputError(f"{table.path} has no column for --count-column. It has: {titles}.")
        return [options.count_column]
    by_class = [name for name in columns if name in map(bare_name, options.classes)]
    if by_class or is_dotdotgoose_counts(table):
        return by_class or columns
    if "count" in columns:
        return ["count"]
    if len(columns) == 1 and _PLURAL_OR_COUNT.fullmatch(columns[0]):
        return columns
    raise InputError(
        f"{table.path} has no coordinates and no count column. It has: {titles}. If it holds "
        "counts, name their column with --count-column, or each class's column with --class."
    )


def totals(
    counts: Counts,
    keys: Sequence[str],
    classes: Sequence[str],
    path: Path,
    names: Sequence[str],
) -> dict[str, float]:
    """The count for each key, summed over the chosen classes. Messages call a row by `names`."""
    chosen = {name.lower() for name in classes}
    kinds = [""] * len(keys) if counts.classes is None else np.char.lower(counts.classes).tolist()
    if unknown := chosen - set(kinds):
        seen = ", ".join(sorted(set(kinds))[:20]) or "none"
        raise InputError(f"No count has the class {unknown.pop()!r}. Their classes are: {seen}.")
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for row, (key, kind) in enumerate(zip(keys, kinds, strict=True)):
        if kind in found[key]:
            raise InputError(f"{path} counts {names[row]} more than once. Keep one row for each.")
        found[key][kind] = float(counts.counts[row]) if kind in chosen or not chosen else 0.0
    return {key: sum(by_kind.values()) for key, by_kind in found.items()}


def check_counts(counts: Floats, path: Path) -> None:
    if (counts < 0).any() or np.isinf(counts).any():
        raise InputError(
            f"{path} has a count of {np.nanmin(counts):g}. Leave unknown counts blank."
        )
