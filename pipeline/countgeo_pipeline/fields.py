"""Fields: the polygons that get a count each."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline import ground
from countgeo_pipeline.arrays import Ints, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.scene import Scene
from countgeo_pipeline.vectors import Vectors, read_vectors

MAX_FIELDS = 5_000_000

log = logging.getLogger("countgeo")


@dataclass
class Fields:
    path: Path
    stored: Vectors
    """The file's rows, which come out unchanged."""
    ids: pa.Array
    shapes: Shapes
    """The ground to count: flat, valid, inset, and empty where a row has no area."""
    crs: str | None
    _trees: dict[str | None, shapely.STRtree] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def digest(self) -> str:
        """Changes when the ground to count does."""
        return hashlib.sha256(
            b"".join(shapely.to_wkb(self.shapes)) + str(self.crs).encode()
        ).hexdigest()

    def near(self, area: shapely.Geometry, crs: str | None) -> tuple[Ints, Shapes]:
        """The fields that touch an area, in file order, and their shapes in its CRS."""
        if crs not in self._trees:
            self._trees[crs] = shapely.STRtree(ground.reproject_shapes(self.shapes, self.crs, crs))
        rows = np.sort(self._trees[crs].query(area, predicate="intersects"))
        return rows, self._trees[crs].geometries[rows]

    def check_against(self, scenes: list[Scene]) -> None:
        """Refuse fields that cannot be placed on the scenes, or that miss them all."""
        if self.crs is None and any(scene.crs for scene in scenes):
            raise InputError(f"{self.path} has no CRS. Pass --fields-crs, e.g. EPSG:32612.")
        for scene in scenes:
            footprint = scene.footprint(scene.crs)
            if not shapely.touches(self.near(footprint, scene.crs)[1], footprint).all():
                return
        raise InputError(
            f"No polygon in {self.path} lies on any scene. They span "
            f"{_span(shapely.total_bounds(self.shapes), self.crs)}, and {scenes[0].name} spans "
            f"{_span(scenes[0].footprint(self.crs).bounds, self.crs if scenes[0].crs else None)}. "
            "Check that the files belong together, and correct a wrong CRS with --fields-crs."
        )


def read_fields(
    path: Path,
    layer: str | None = None,
    crs: str | None = None,
    id_column: str | None = None,
    inset_m: float = 0,
) -> Fields:
    stored = read_vectors(path, layer, "--fields-layer", usual="counts")
    if len(stored.shapes) > MAX_FIELDS:
        raise InputError(f"{path} has more than {MAX_FIELDS:,} fields. Split it.")
    crs = ground.crs_name(crs) if crs else stored.crs
    shapes = ground.repaired(shapely.force_2d(stored.shapes))
    has_area = shapely.area(shapes) > 0
    if not has_area.any():
        raise InputError(f"{path} holds no polygons.")
    if not has_area.all():
        log.warning("%s: %d rows have no area, and get no count.", path, (~has_area).sum())
    shapes[~has_area] = shapely.Polygon()
    if inset_m:
        shapes = _inset(shapes, crs, inset_m, path)
    return Fields(path, stored, _ids(stored.attributes, id_column, path), shapes, crs)


def find_column(attributes: pa.Table, name: str, path: Path) -> pa.Array:
    """A column by name, in any letter case."""
    names = attributes.column_names
    found = [n for n in names if n == name] or [n for n in names if n.lower() == name.lower()]
    if not found:
        raise InputError(f"{path} has no column {name!r}. It has: {', '.join(names) or 'none'}.")
    return attributes[found[0]].combine_chunks()


def _ids(attributes: pa.Table, id_column: str | None, path: Path) -> pa.Array:
    """The column chosen, else a usable `field_id`, else the row numbers from 1."""
    if id_column or "field_id" in map(str.lower, attributes.column_names):
        ids = find_column(attributes, id_column or "field_id", path)
        value, uses = Counter(ids.to_pylist()).most_common(1)[0]
        if uses == 1 and not ids.null_count:
            return ids
        if id_column:
            fault = "is empty in some rows" if ids.null_count else f"has {value!r} in {uses} rows"
            raise InputError(f"{path}: {id_column} {fault}. Choose another --id-column, or none.")
    return pa.array(np.arange(1, attributes.num_rows + 1))


def _inset(shapes: Shapes, crs: str | None, inset_m: float, path: Path) -> Shapes:
    if crs is None:
        raise InputError(f"--inset is in metres, and {path} has no CRS. Pass --fields-crs.")
    left, bottom, right, top = shapely.total_bounds(shapes)
    metres = np.array(ground.metres_per_unit(crs, (left + right) / 2, (bottom + top) / 2))
    trimmed = shapely.buffer(
        shapely.transform(shapes, metres.__mul__), -inset_m, join_style="mitre"
    )
    if shapely.is_empty(trimmed).all():
        raise InputError(
            f"--inset {inset_m:g} leaves nothing of any field in {path}. It is in metres."
        )
    return ground.repaired(shapely.transform(trimmed, lambda xy: xy / metres))


def _span(bounds: tuple[float, ...], crs: str | None) -> str:
    return (
        "x {0:.7g} to {2:.7g}, y {1:.7g} to {3:.7g}".format(*bounds)
        + f" ({(crs or 'no CRS')[:40]})"
    )
