"""Reading a finished output back, without its model or its scenes."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from shapely.errors import GEOSException

from countgeo_pipeline.arrays import Floats, Ints, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.count_maps import (
    BATCH_TILES,
    PLACE_COLUMNS,
    TilePosition,
    decode_count_map,
)
from countgeo_pipeline.output.extending import LAYERS, check_closed
from countgeo_pipeline.output.files import as_url, file_state
from countgeo_pipeline.output.geopackage import FORMAT_VERSION, GEOMETRY, query, read_batches
from countgeo_pipeline.output.measures import CountRules
from countgeo_pipeline.output.scene_paths import ScenePath
from countgeo_pipeline.tiling.count_map import CountMap
from countgeo_pipeline.tiling.mosaics import Grouping

_AGAIN = "Run countgeo infer again."


@dataclass(frozen=True)
class Points:
    """A batch of the `points` layer as it stands, with any corrections."""

    table: pa.Table
    xy: Floats
    mosaics: Ints
    """Places in the output's `groups`."""


@dataclass(frozen=True)
class Output:
    path: Path
    settings: dict[str, str]
    state: str
    """Of the file, when it was found."""

    @classmethod
    def find(cls, path: Path) -> "Output | None":
        """None unless `infer` or `recount` wrote the file."""
        settings = dict(query(path, "SELECT setting, value FROM run"))
        if "countgeo_version" not in settings:
            return None
        if settings.get("format_version") != str(FORMAT_VERSION):
            raise InputError(f"{path} was written by a newer countgeo. Upgrade this one.")
        layers = {name for (name,) in query(path, "SELECT table_name FROM gpkg_contents")}
        if lost := sorted(set(LAYERS) - layers):
            raise InputError(f"{path} has lost its {lost[0]} layer. {_AGAIN}")
        if lost := sorted({"rules", "rows_by", "crs", "unit_area_m2"} - set(settings)):
            raise InputError(f"{path} has lost the setting {lost[0]} of its run layer. {_AGAIN}")
        check_closed(path)
        return cls(path, settings, file_state(path))

    @classmethod
    def open(cls, path: Path) -> "Output":
        if url := as_url(path):
            raise InputError(f"{url} is a URL. Download the GeoPackage, and give the file's path.")
        if not path.is_file():
            raise InputError(f"{path} does not exist. Give the GeoPackage that infer wrote.")
        if not (output := cls.find(path)):
            raise InputError(f"{path} is not an output of countgeo. Give the one that infer wrote.")
        return output

    @property
    def crs(self) -> str | None:
        return self.settings["crs"] or None

    @property
    def rules(self) -> CountRules:
        with self._decoding("run layer"):
            return msgspec.json.decode(self.settings["rules"], type=CountRules)

    @cached_property
    def grouping(self) -> Grouping:
        column = self.settings["rows_by"] or None
        with self._decoding("run layer"):
            return msgspec.convert(
                {"column": column, "pattern": self.settings.get("group_by") or None}, Grouping
            )

    @cached_property
    def scenes(self) -> pa.Table:
        scenes = pa.concat_tables(self.batches("scenes"))
        self._check_columns(scenes, ["scene", "status"])
        return scenes

    @cached_property
    def places(self) -> list[ScenePath]:
        self._check_columns(self.scenes, ScenePath._fields)
        return [ScenePath(**row) for row in self.scenes.select(ScenePath._fields).to_pylist()]

    @cached_property
    def footprints(self) -> Shapes:
        return shapes_of(self.scenes)

    @cached_property
    def groups(self) -> list[str]:
        """The names of the mosaics, in the order of a field's rows."""
        return sorted({name for name in self.scene_groups if name is not None})

    @cached_property
    def scene_groups(self) -> list[str | None]:
        return list(map(self.grouping.find_name, self.scenes["scene"].to_pylist()))

    def batches(self, layer: str, **options: object) -> Iterator[pa.Table]:
        """A scheduled run may replace the file at any time, and two versions must not be mixed."""
        if file_state(self.path) != self.state:
            raise InputError(f"{self.path} changed while it was read. Run the same command again.")
        yield from read_batches(self.path, layer, **options)

    def tile_places(self) -> Iterator[TilePosition]:
        for batch in self.batches("count_map", columns=PLACE_COLUMNS):
            with self._decoding("count_map"):
                places = list(map(TilePosition.decode, batch.to_pylist()))
            yield from places

    def count_maps(self) -> Iterator[tuple[TilePosition, CountMap]]:
        for batch in self.batches("count_map", batch_size=BATCH_TILES):
            for row in batch.to_pylist():
                with self._decoding("count_map"):
                    place = TilePosition.decode(row)
                    count_map = decode_count_map(row, place.box)
                yield place, count_map

    def points(self) -> Iterator[Points]:
        """At least one batch, which may be empty. Rows that have no place are left out."""
        for table in self.batches("points"):
            xy = shapely.bounds(shapes_of(table))[:, :2]
            placed = np.isfinite(xy).all(axis=1)
            table, xy = table.filter(placed), xy[placed]
            yield Points(table, xy, self._mosaics(table, xy))

    @contextmanager
    def _decoding(self, part: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, zlib.error, GEOSException) as error:
            raise InputError(f"The {part} of {self.path} is damaged ({error}). {_AGAIN}") from None

    def _check_columns(self, scenes: pa.Table, names: Iterable[str]) -> None:
        if lost := [name for name in names if name not in scenes.column_names]:
            raise InputError(f"{self.path} has lost the column {lost[0]} of its scenes. {_AGAIN}")

    def _mosaics(self, table: pa.Table, xy: Floats) -> Ints:
        """A point that was added in a GIS goes by its group, its scene, or the scene under it."""
        column = self.grouping.column
        if len(self.groups) == 1:
            return np.zeros(len(xy), np.intp)
        mosaics = _places_in(table, column, self.groups)
        scenes = _places_in(table, "scene", self.scenes["scene"].to_pylist())
        tree = shapely.STRtree(self.footprints)
        for at in np.flatnonzero(mosaics < 0):
            point = shapely.Point(xy[at])
            under = [scenes[at]] if scenes[at] >= 0 else tree.query(point, predicate="intersects")
            if len(found := {self.scene_groups[scene] for scene in under} - {None}) != 1:
                raise InputError(
                    f"The point at ({xy[at, 0]:.9g}, {xy[at, 1]:.9g}) in {self.path} names no "
                    f"{column} of that file, and lies on {len(found)}. Fill in the {column} column "
                    f"of each point that you added, as in {self.groups[0]}, or delete the point."
                )
            mosaics[at] = self.groups.index(found.pop() or "")
        return mosaics


def _places_in(table: pa.Table, column: str | None, names: list[str]) -> Ints:
    """Each row's place among `names`, or -1."""
    if column not in table.column_names:
        return np.full(len(table), -1)
    return np.asarray(pc.index_in(table[column], pa.array(names)).fill_null(-1), np.intp).copy()


def shapes_of(table: pa.Table) -> Shapes:
    return np.asarray(shapely.from_wkb(table[GEOMETRY].to_numpy()))
