"""What a report needs of a GeoPackage of counts."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from countgeo.errors import InputError
from countgeo_pipeline.arrays import Floats, Ints, Shapes
from countgeo_pipeline.fields.vectors import Vectors, read_vectors
from countgeo_pipeline.imagery.remote import display_name
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.statistics.flags import NOT_COVERED

MAX_ROWS = 1_000_000
_GIVE_COUNTS = "Give the GeoPackage that countgeo infer wrote."


@dataclass(frozen=True)
class Input:
    """A row of the `scenes` layer."""

    name: str
    error: str | None
    resolution_m: float | None
    relative_path: str | None
    absolute_path: str | None
    footprint: shapely.Geometry | None


@dataclass(frozen=True)
class Results:
    output: Output
    counts: Vectors
    inputs: list[Input]
    points: int | None
    """How many there are, or None where none were looked for."""

    @classmethod
    def read(cls, path: Path) -> "Results":
        if not path.is_file():
            raise InputError(f"{display_name(str(path))} is not a local file. {_GIVE_COUNTS}")
        output = Output.open(path)
        try:
            if not 0 < _length(path, "counts") <= MAX_ROWS:
                raise InputError(
                    f"{path} has {_length(path, 'counts'):,} rows of counts, and a report shows "
                    f"from 1 to {MAX_ROWS:,}. Open it in QGIS."
                )
            counts = read_vectors(path, "counts", _GIVE_COUNTS)
            counts.attributes.select(["field_id", "count", "coverage"])
            points = None if output.settings.get("points") == "False" else _length(path, "points")
            return cls(output, counts, _inputs(output), points)
        except (DataSourceError, DataLayerError) as error:
            raise InputError(f"{path} cannot be read ({error}). {_GIVE_COUNTS}") from None
        except KeyError as error:
            raise InputError(f"{path} has lost a column ({error}). {_GIVE_COUNTS}") from None

    def __len__(self) -> int:
        return len(self.counts.shapes)

    @property
    def path(self) -> Path:
        return self.output.path

    @property
    def settings(self) -> dict[str, str]:
        return self.output.settings

    @property
    def crs(self) -> str | None:
        return self.counts.crs

    @property
    def has_fields(self) -> bool:
        return bool(self.counts.attributes["field_id"].null_count < len(self))

    @property
    def name_column(self) -> str:
        return "field_id" if self.has_fields or not self.has("scene") else "scene"

    @property
    def group_column(self) -> str | None:
        """What tells apart the rows of one piece of ground."""
        column = self.output.grouping.column
        return column if column and column != self.name_column and self.has(column) else None

    def has(self, column: str) -> bool:
        table = self.counts.attributes
        return column in table.column_names and table[column].null_count < len(self)

    def numbers(self, column: str) -> Floats:
        """With NaN for NULL."""
        if not self.has(column):
            return np.full(len(self), np.nan)
        return np.asarray(self.counts.attributes[column].cast(pa.float64()).to_numpy())

    def row(self, index: int) -> dict[str, Any]:
        return dict(self.counts.attributes.slice(index, 1).to_pylist()[0])

    @cached_property
    def flags(self) -> list[str]:
        """Of the rows that have a count. Those that are not covered are told of apart."""
        if not self.has("flag"):
            return [""] * len(self)
        stated = self.counts.attributes["flag"].to_pylist()
        return [flag if flag and flag != NOT_COVERED else "" for flag in stated]

    @cached_property
    def groups(self) -> tuple[list[str], Ints]:
        """Their names, and each row's."""
        if not self.group_column:
            return [""], np.zeros(len(self), np.intp)
        column = self.counts.attributes[self.group_column].fill_null("").combine_chunks()
        coded = column.dictionary_encode()
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()

    def option(self, name: str) -> Any:
        """A setting that holds a number or a list of them."""
        return json.loads(self.settings.get(name) or "null")

    def points_in(self, area: shapely.Geometry, row: int, most: int) -> Floats:
        """(n, 2) on the map, of a row's own scene or group. The spatial index finds them."""
        if not self.points:
            return np.empty((0, 2))
        where = None
        if column := "scene" if self.name_column == "scene" else self.group_column:
            name = str(self.row(row)[column]).replace("'", "''")
            where = f"""("{column}" = '{name}' OR "{column}" IS NULL)"""  # NULL: added in QGIS.
        _, _, wkb, _ = pyogrio.raw.read(
            self.path,
            layer="points",
            columns=[column] if column else [],
            mask=area,
            where=where,
            max_features=most,
        )
        shapes: Shapes = shapely.from_wkb(wkb)
        return np.asarray(shapely.get_coordinates(shapes))


def _length(path: Path, layer: str) -> int:
    return int(pyogrio.read_info(path, layer=layer, force_feature_count=True)["features"])


def _inputs(output: Output) -> list[Input]:
    columns = ["scene", "error", "resolution_m", "relative_path", "absolute_path"]
    rows = output.scenes.select(columns).rename_columns(["name", *columns[1:]]).to_pylist()
    return [
        Input(**row, footprint=shape) for row, shape in zip(rows, output.footprints, strict=True)
    ]
