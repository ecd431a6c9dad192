"""Reading a finished output back, without its model or its scenes."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from shapely.errors import GEOSException

from countgeo_pipeline.arrays import Floats, Ints, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.paths import for_pyogrio
from countgeo_pipeline.output.count_maps import (
    BATCH_TILES,
    POSITION_COLUMNS,
    TilePosition,
    decode_count_map,
)
from countgeo_pipeline.output.files import as_url, file_state
from countgeo_pipeline.output.geopackage import (
    FORMAT_VERSION,
    GEOMETRY,
    UnreadableError,
    check_closed,
    column_names,
    is_database,
    layer_names,
    query,
    read_batches,
)
from countgeo_pipeline.output.scene_paths import ScenePath
from countgeo_pipeline.output.settings import RunSettings
from countgeo_pipeline.output.totals import Totals
from countgeo_pipeline.tiling.count_map import CountMap
from countgeo_pipeline.tiling.mosaics import Grouping

LAYERS = {"counts": "gsp_count", "points": "field_id", "scenes": "seconds", "count_map": "cells"}
"""The layers that countgeo writes besides `run`, each with a column that it is recognised by."""
_FIX = "Run countgeo infer again."
_DECODING_ERRORS = (
    KeyError,
    TypeError,
    ValueError,
    msgspec.DecodeError,
    zlib.error,
    GEOSException,
    DataLayerError,
    DataSourceError,
)


@dataclass(frozen=True)
class SceneRow:
    """A row of the `scenes` layer."""

    path: ScenePath
    group: str | None
    """The name of its mosaic. A scene that could not be opened may have none."""
    is_done: bool
    error: str | None
    footprint: shapely.Geometry | None

    @property
    def name(self) -> str:
        return self.path.scene


@dataclass(frozen=True)
class PointRows:
    """A batch of the `points` layer, with any corrections that the user has made."""

    table: pa.Table
    xy: Floats
    mosaics: Ints
    """Each point's index in the output's `groups`."""


@dataclass(frozen=True)
class Output:
    """A GeoPackage that `infer` or `recount` wrote. Each part is read when it is first used."""

    path: Path
    run_rows: dict[str, str]
    """The `run` layer as text, for display and comparison. `settings` has the values."""
    state: str
    """The file's size and time when it was found."""

    @classmethod
    def find(cls, path: Path) -> "Output | None":
        """The output at `path`, even if incomplete or newer. None if countgeo did not write it."""
        try:
            if not (is_database(path) and column_names(path, "run") >= {"setting", "value"}):
                return None
            rows = dict(query(path, "SELECT setting, value FROM run"))
        except UnreadableError as error:
            raise InputError(f"{error} Check that it is whole, or copy it again.") from None
        return cls(path, rows, file_state(path)) if "countgeo_version" in rows else None

    @classmethod
    def open(cls, path: Path) -> "Output":
        """Open an output, and refuse one that is missing, incomplete or being edited."""
        if url := as_url(path):
            raise InputError(f"{url} is a URL. Download the GeoPackage, and give the file's path.")
        if not path.is_file():
            raise InputError(f"{path} does not exist. Give the GeoPackage that infer wrote.")
        if not (output := cls.find(path)):
            raise InputError(f"{path} is not an output of countgeo. Give the one that infer wrote.")
        check_closed(path)
        if fault := output.fault():
            raise InputError(fault)
        return cls(path, output.run_rows, file_state(path))

    @property
    def has_known_format(self) -> bool:
        return self.run_rows.get("format_version") == str(FORMAT_VERSION)

    def fault(self) -> str | None:
        """A message that says why the output cannot be read in full, or None if it can."""
        if not self.has_known_format:
            return f"{self.path} was written by a newer countgeo. Upgrade this one."
        if lost := sorted(set(LAYERS) - layer_names(self.path)):
            return f"{self.path} has lost its {lost[0]} layer. {_FIX}"
        if lost := sorted({"rules", "rows_by", "crs", "unit_area_m2"} - set(self.run_rows)):
            return f"{self.path} has lost the setting {lost[0]} of its run layer. {_FIX}"
        try:
            _ = self.grouping
        except InputError as error:
            return str(error)
        return None

    @cached_property
    def settings(self) -> RunSettings:
        with self._decoding("run layer"):
            return RunSettings.from_rows(self.run_rows)

    @property
    def totals(self) -> Totals:
        """The stored totals. Those that lack `points_outside` are summed again from the layers."""
        stored = self.settings.totals
        if stored and (stored.groups or stored.points_outside is not None):
            return stored
        return self.settings.sum_layers(self.path)

    @property
    def crs(self) -> str | None:
        return self.settings.crs

    @cached_property
    def grouping(self) -> Grouping:
        stored = {"column": self.settings.rows_by, "pattern": self.settings.group_by}
        with self._decoding("run layer"):
            return msgspec.convert(stored, Grouping)

    @cached_property
    def scenes(self) -> list[SceneRow]:
        table = pa.concat_tables(self.batches("scenes"))
        if lost := [name for name in ("scene", "status") if name not in table.column_names]:
            raise InputError(f"{self.path} has lost the column {lost[0]} of its scenes. {_FIX}")
        return [
            SceneRow(
                # If the user has deleted the columns of paths, the name stands in for them.
                ScenePath(*(row.get(column, row["scene"]) or "" for column in ScenePath._fields)),
                self.grouping.find_name(row["scene"]),
                row["status"] == "done",
                row.get("error"),
                footprint,
            )
            for row, footprint in zip(table.to_pylist(), shapes_of(table), strict=True)
        ]

    @cached_property
    def footprints(self) -> Shapes:
        return np.array([scene.footprint for scene in self.scenes], dtype=object)

    @cached_property
    def groups(self) -> list[str]:
        """The names of the mosaics, in the order of a field's rows."""
        return sorted({scene.group for scene in self.scenes if scene.group is not None})

    @cached_property
    def grids(self) -> dict[str, Grid]:
        """The grid of each mosaic's first counted tile."""
        return {tile.mosaic: tile.grid for tile in reversed([*self.tile_positions()])}

    def row_count(self, layer: str) -> int:
        return int(query(self.path, f"SELECT count(*) FROM {layer}")[0][0])

    def check_unchanged(self) -> None:
        """A scheduled run may replace the file at any time, and two versions must not be mixed."""
        if file_state(self.path) != self.state:
            raise InputError(f"{self.path} changed while it was read. Run the same command again.")

    def batches(self, layer: str, **options: object) -> Iterator[pa.Table]:
        """Yield a layer's rows."""
        self.check_unchanged()
        with self._decoding(f"{layer} layer"):
            yield from read_batches(self.path, layer, **options)

    def tile_positions(self) -> Iterator[TilePosition]:
        for batch in self.batches("count_map", columns=POSITION_COLUMNS):
            with self._decoding("count_map"):
                positions = list(map(TilePosition.decode, batch.to_pylist()))
            yield from positions

    def count_maps(self) -> Iterator[tuple[TilePosition, CountMap]]:
        for batch in self.batches("count_map", batch_size=BATCH_TILES):
            for row in batch.to_pylist():
                with self._decoding("count_map"):
                    position = TilePosition.decode(row)
                    count_map = decode_count_map(row, position.box)
                yield position, count_map

    def points(self) -> Iterator[PointRows]:
        """Yield the points in one batch or more. Rows that have no position are left out."""
        for table in self.batches("points"):
            xy = shapely.bounds(shapes_of(table))[:, :2]
            placed = np.isfinite(xy).all(axis=1)
            table, xy = table.filter(placed), xy[placed]
            yield PointRows(table, xy, self._mosaics(table, xy))

    def points_in(self, area: shapely.Geometry, only: dict[str, str], limit: int) -> Floats:
        """The (n, 2) points in an area whose columns have the values in `only`, or are NULL.

        A point that was added in a GIS has NULL there.
        """
        quoted = {column: value.replace("'", "''") for column, value in only.items()}
        where = " AND ".join(f'("{c}" = \'{v}\' OR "{c}" IS NULL)' for c, v in quoted.items())
        _, _, wkb, _ = pyogrio.raw.read(
            for_pyogrio(self.path),
            layer="points",
            columns=list(only),
            mask=area,
            where=where or None,
            max_features=limit,
        )
        return np.asarray(shapely.get_coordinates(shapely.from_wkb(wkb)))

    @contextmanager
    def _decoding(self, part: str) -> Iterator[None]:
        try:
            yield
        except _DECODING_ERRORS as error:
            raise InputError(f"The {part} of {self.path} is damaged ({error}). {_FIX}") from None

    def _mosaics(self, table: pa.Table, xy: Floats) -> Ints:
        """Each point's mosaic: by its `group`, else by its `scene`, else by the scene under it."""
        column = self.grouping.column
        if len(self.groups) == 1:
            return np.zeros(len(xy), np.intp)
        mosaics = _indexes_in(table, column, self.groups)
        scenes = _indexes_in(table, "scene", [scene.name for scene in self.scenes])
        tree = shapely.STRtree(self.footprints)
        for at in np.flatnonzero(mosaics < 0):
            point = shapely.Point(xy[at])
            under = [scenes[at]] if scenes[at] >= 0 else tree.query(point, predicate="intersects")
            if len(found := {self.scenes[index].group for index in under} - {None}) != 1:
                raise InputError(
                    f"The point at ({xy[at, 0]:.9g}, {xy[at, 1]:.9g}) in {self.path} names no "
                    f"{column} of that file, and lies on {len(found)}. Fill in the {column} column "
                    f"of each point that you added, as in {self.groups[0]}, or delete the point."
                )
            mosaics[at] = self.groups.index(found.pop() or "")
        return mosaics


def _indexes_in(table: pa.Table, column: str | None, names: list[str]) -> Ints:
    """Each row's index in `names`, or -1."""
    if column not in table.column_names:
        return np.full(len(table), -1)
    return np.asarray(pc.index_in(table[column], pa.array(names)).fill_null(-1), np.intp).copy()


def shapes_of(table: pa.Table) -> Shapes:
    return np.asarray(shapely.from_wkb(table[GEOMETRY].to_numpy()))
