"""An output's `counts` layer, held in memory for its report."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from countgeo.errors import InputError
from countgeo_pipeline.arrays import Floats, Ints
from countgeo_pipeline.fields.vectors import Vectors, read_vectors
from countgeo_pipeline.imagery.remote import display_name
from countgeo_pipeline.output.files import as_url
from countgeo_pipeline.output.measures import NOT_COVERED
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.output.totals import Totals

MAX_ROWS = 1_000_000
_GIVE_COUNTS = "Give the GeoPackage that countgeo infer wrote."


@dataclass(frozen=True)
class Results:
    output: Output
    counts: Vectors
    totals: Totals

    @classmethod
    def read(cls, path: Path) -> "Results":
        if as_url(path) or not path.is_file():
            raise InputError(f"{display_name(str(path))} is not a local file. {_GIVE_COUNTS}")
        output = Output.open(path)
        if not 0 < (rows := output.row_count("counts")) <= MAX_ROWS:
            raise InputError(
                f"{path} has {rows:,} rows of counts, and a report shows from 1 to {MAX_ROWS:,}. "
                "Open it in QGIS."
            )
        counts = read_vectors(path, "counts", _GIVE_COUNTS)
        if lost := {"field_id", "count", "coverage"} - set(counts.attributes.column_names):
            raise InputError(f"{path} has lost a column ({min(lost)}). {_GIVE_COUNTS}")
        return cls(output, counts, output.settings.sum_layers(path))

    def __len__(self) -> int:
        return len(self.counts.shapes)

    @property
    def crs(self) -> str | None:
        return self.counts.crs

    @property
    def has_points(self) -> bool:
        return self.output.settings.rules.blend.pet

    @property
    def has_fields(self) -> bool:
        return bool(self.counts.attributes["field_id"].null_count < len(self))

    @property
    def name_column(self) -> str:
        return "field_id" if self.has_fields or not self.has("scene") else "scene"

    @property
    def group_column(self) -> str | None:
        """The column that tells apart a field's rows, if it has several."""
        column = self.output.grouping.column
        return column if column and column != self.name_column and self.has(column) else None

    def has(self, column: str) -> bool:
        table = self.counts.attributes
        return column in table.column_names and table[column].null_count < len(self)

    def numbers(self, column: str) -> Floats:
        """A column as floats, with NaN for NULL."""
        if not self.has(column):
            return np.full(len(self), np.nan)
        return np.asarray(self.counts.attributes[column].cast(pa.float64()).to_numpy())

    def row(self, index: int) -> dict[str, Any]:
        return dict(self.counts.attributes.slice(index, 1).to_pylist()[0])

    @cached_property
    def flags(self) -> list[str]:
        """Each row's flag, or "". Rows that are not covered are reported separately."""
        if not self.has("flag"):
            return [""] * len(self)
        stated = self.counts.attributes["flag"].to_pylist()
        return [flag if flag and flag != NOT_COVERED else "" for flag in stated]

    @cached_property
    def groups(self) -> tuple[list[str], Ints]:
        """The groups' names, and each row's index among them."""
        if not self.group_column:
            return [""], np.zeros(len(self), np.intp)
        column = self.counts.attributes[self.group_column].fill_null("").combine_chunks()
        coded = column.dictionary_encode()
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()

    def points_in(self, area: shapely.Geometry, row: int, limit: int) -> Floats:
        """The (n, 2) points in an area of the map that belong to a row's scene or group."""
        column = "scene" if self.name_column == "scene" else self.group_column
        only = {column: str(self.row(row)[column])} if column else {}
        return self.output.points_in(area, only, limit) if self.has_points else np.empty((0, 2))
