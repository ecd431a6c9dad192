"""A trial's plots: where each lies, and its number."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.plots.corners import Corners

Numbering = Literal["row-wise", "serpentine", "column-wise", "column-serpentine"]

MAX_PLOTS = 1_000_000
FIELD_ID = "field_id"


@dataclass(frozen=True)
class Layout:
    rows: int
    columns: int
    numbering: Numbering = "row-wise"
    first: int = 1
    step: int | None = None
    """The difference between the first plot numbers of successive rows, or columns."""

    def __post_init__(self) -> None:
        if min(self.rows, self.columns) < 1:
            raise InputError("--rows and --columns must each be 1 or more.")
        if self.rows * self.columns > MAX_PLOTS:
            raise InputError(f"--rows and --columns make more than {MAX_PLOTS:,} plots.")
        if self.numbering not in get_args(Numbering):
            choices = ", ".join(get_args(Numbering))
            raise InputError(f"--numbering is one of {choices}, not {self.numbering!r}.")
        if not 0 <= self.first < 10**12 or (self.step or 0) >= 10**9:
            raise InputError("--first takes up to 12 digits and --step up to 9, with no sign.")
        if self.step is not None and self.step < self._lines[1]:
            raise InputError(
                f"--step {self.step} would give two plots one number. Make it {self._lines[1]} or "
                "more."
            )

    @property
    def _by_column(self) -> bool:
        return self.numbering.startswith("column")

    @property
    def _lines(self) -> tuple[int, int]:
        """The number of rows or columns that the numbering follows, and the plots in each."""
        return (self.columns, self.rows) if self._by_column else (self.rows, self.columns)

    def table(self) -> pa.Table:
        """`plot`, `row` and `column`, in the order of the plots' numbers."""
        lines, length = self._lines
        line, place = np.divmod(np.arange(lines * length), length)
        plot = self.first + line * (self.step or length) + place
        if self.numbering.endswith("serpentine"):
            place = np.where(line % 2, length - 1 - place, place)
        row, column = (place, line) if self._by_column else (line, place)
        return pa.table({"plot": plot, "row": row + 1, "column": column + 1})

    def plot_size(
        self, corners: Corners, row_alley: float, column_alley: float
    ) -> tuple[float, float]:
        """A plot's length along its row and across it, in the unit of `Corners.sides`."""
        along, across = corners.sides()
        return (
            _without_alleys(along, self.columns, column_alley, "column"),
            _without_alleys(across, self.rows, row_alley, "row"),
        )

    def shapes(self, corners: Corners, row_alley: float, column_alley: float) -> Shapes:
        """The plots' polygons, in the order of `table`. Alleys lie only between plots."""
        table, (along, across) = self.table(), corners.sides()
        self.plot_size(corners, row_alley, column_alley)
        u = _edges(table["column"].to_numpy(), self.columns, column_alley / along)
        v = _edges(table["row"].to_numpy(), self.rows, row_alley / across)
        rings = corners.at(u[:, [0, 1, 1, 0]], v[:, [0, 0, 1, 1]])
        return np.asarray(shapely.orient_polygons(shapely.polygons(rings)))


def with_field_ids(plots: pa.Table) -> pa.Table:
    """Add `field_id`: the plot's number or, if that is blank or repeated, its row and column.

    Without unique ids, `infer` would write row numbers, which are easily taken for plot numbers.
    """
    ids = plots["plot"]
    names, rows, columns = (plots[name].to_pylist() for name in ("plot", "row", "column"))
    unique = {name for name, uses in Counter(names).items() if uses == 1} - {None}
    if len(unique) < len(plots):
        places = zip(names, rows, columns, strict=True)
        ids = pa.array(str(name) if name in unique else f"r{r}c{c}" for name, r, c in places)
    return plots.append_column(FIELD_ID, ids)


def _without_alleys(side: float, plots: int, alley: float, name: str) -> float:
    if (size := (side - (plots - 1) * alley) / plots) <= 0:
        raise InputError(
            f"--{name}-alley {alley:g} leaves no room for {plots} {name}s between corners that "
            f"are {side:.4g} apart. Check its unit, and that the first two corners are the ends "
            "of a row."
        )
    return size


def _edges(numbers: Ints, plots: int, alley: float) -> Floats:
    """Where each plot starts and ends, as fractions of a side -> (n, 2)."""
    pitch = (1 + alley) / plots
    return np.column_stack([(numbers - 1) * pitch, numbers * pitch - alley])
