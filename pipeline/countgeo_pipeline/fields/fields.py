"""Fields: the polygons that get a count each."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.vectors import Vectors, read_vectors
from countgeo_pipeline.geometry.crs import (
    LON_LAT,
    crs_name,
    metres_per_unit,
    reproject,
    reproject_shapes,
)
from countgeo_pipeline.geometry.index import ShapeIndex
from countgeo_pipeline.geometry.shapes import inset_shapes, repaired
from countgeo_pipeline.imagery.scene import Scene

MAX_FIELDS = 5_000_000
_DRAW_IN_PIXELS = "pass --scene-crs for a world file, or draw over the plain image in QGIS"
_NO_CRS = f"That image has no CRS, so map coordinates cannot be placed on it: {_DRAW_IN_PIXELS}"

log = logging.getLogger("countgeo")


@dataclass(kw_only=True)
class FieldOptions:
    """Which polygons to count in. Each is the command-line option of its name."""

    fields: str | Path | None = None
    fields_layer: str | None = None
    fields_crs: str | None = None
    id_column: str | None = None
    inset: float = 0
    """In metres."""

    def __post_init__(self) -> None:
        if not self.inset >= 0:
            raise InputError("--inset is the width to trim from each field, in metres: 0 or more.")
        self.inset = float(self.inset)
        self.fields_crs = str(self.fields_crs) if self.fields_crs else None
        for option in ("fields_layer", "id_column", "inset"):
            if getattr(self, option) and not self.fields:
                raise InputError(f"--{option.replace('_', '-')} needs --fields.")

    def open_fields(self) -> "Fields | None":
        if not self.fields:
            return None
        path = Path(self.fields)
        return read_fields(path, self.fields_layer, self.fields_crs, self.id_column, self.inset)


@dataclass
class Fields(ShapeIndex):
    """The fields of a file. `shapes` are 2D, valid and inset, and empty if a row has no area."""

    path: Path
    stored: Vectors
    """The file's own rows, which are copied to the output unchanged."""
    ids: pa.Array

    @cached_property
    def digest(self) -> str:
        """A hash of the shapes and their CRS."""
        return hashlib.sha256(
            b"".join(shapely.to_wkb(self.shapes)) + str(self.crs).encode()
        ).hexdigest()

    def check_against(self, scenes: list[Scene]) -> None:
        """Refuse fields that lack a needed CRS, miss every scene, or are smaller than a pixel."""
        self._check_crs(next((scene.crs for scene in scenes if scene.crs), None))
        for scene in scenes:
            if self._meets(scene.footprint(scene.crs), scene.crs):
                self._check_size(scene)
                return
        raise self._missed(scenes[0].name, scenes[0].footprint(self.crs), bool(scenes[0].crs))

    def check_meets(self, footprints: Shapes, crs: str | None, output: Path) -> None:
        """Refuse fields that miss the scenes of an output."""
        self._check_crs(crs)
        footprints = footprints[shapely.is_geometry(footprints)]
        footprints = reproject_shapes(footprints, crs, self.crs)
        if not any(self._meets(footprint, self.crs) for footprint in footprints):
            raise self._missed(str(output), shapely.union_all(footprints), bool(crs))

    def _check_crs(self, scene_crs: str | None) -> None:
        if self.crs is None and scene_crs:
            raise InputError(f"{self.path} has no CRS. Pass --fields-crs, e.g. EPSG:32612.")

    def _meets(self, footprint: shapely.Geometry, crs: str | None) -> bool:
        tree = self.tree(crs)
        near = tree.geometries[tree.query(footprint, predicate="intersects")]
        return not all(shape.touches(footprint) for shape in near)

    def _missed(self, name: str, footprint: shapely.Geometry, placed: bool) -> InputError:
        fix = "correct a wrong CRS with --fields-crs" if placed else _DRAW_IN_PIXELS
        return InputError(
            f"No polygon in {self.path} lies on any scene. They span "
            f"{_span(shapely.total_bounds(self.shapes), self.crs)}, and {name} spans "
            f"{_span(footprint.bounds, self.crs if placed else None)}. "
            f"Check that the files belong together, and {fix}."
        )

    def _check_size(self, scene: Scene) -> None:
        """Refuse fields smaller than a pixel, as when degrees are mistaken for pixels."""
        areas = shapely.area(self.tree(scene.crs).geometries)
        typical_px = np.median(areas[areas > 0]) / abs(scene.transform.determinant)
        if typical_px < 1:
            fix = "Correct a wrong CRS with --fields-crs" if scene.crs else _NO_CRS
            raise InputError(
                f"A typical polygon in {self.path} covers {typical_px:.2g} of one pixel of "
                f"{scene.name}. {fix}."
            )


def read_fields(
    path: Path,
    layer: str | None = None,
    crs: str | None = None,
    id_column: str | None = None,
    inset_m: float = 0,
) -> Fields:
    stored = read_vectors(path, layer, "Choose one with --fields-layer", usual="counts")
    return _as_fields(path, stored, crs, id_column, inset_m)


def read_regions(path: Path, crs: str | None = None, layer: str | None = None) -> Fields:
    """The polygons inside which labels are complete."""
    stored = read_vectors(path, layer, "Choose one with --regions-layer")
    return _as_fields(path, stored, crs, None, 0)


def _as_fields(
    path: Path, stored: Vectors, crs: str | None, id_column: str | None, inset_m: float
) -> Fields:
    if len(stored.shapes) > MAX_FIELDS:
        raise InputError(f"{path} has more than {MAX_FIELDS:,} fields. Split it.")
    crs = crs_name(crs) if crs else stored.crs
    shapes = repaired(shapely.force_2d(stored.shapes))
    for row in np.flatnonzero(
        shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
    ):
        parts = shapely.get_parts(shapes[row])  # The parts may overlap, or have no area.
        shapes[row] = shapely.union_all(parts[shapely.area(parts) > 0])
    has_area = shapely.area(shapes) > 0
    if not has_area.any():
        raise InputError(f"{path} holds no polygons. Draw each field or region as one.")
    if not has_area.all():
        log.warning("%s: %d rows have no area, and get no count.", path, (~has_area).sum())
    shapes[~has_area] = shapely.Polygon()
    if inset_m:
        shapes = _inset(shapes, crs, inset_m, path)
    return Fields(shapes, crs, path, stored, _ids(stored.attributes, id_column, path))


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
        if pa.types.is_nested(ids.type):
            if id_column:
                raise InputError(f"{path}: {id_column} holds lists. Choose another --id-column.")
            return pa.array(np.arange(1, attributes.num_rows + 1))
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
    trimmed, present = shapes.copy(), np.flatnonzero(~shapely.is_empty(shapes))
    centres = shapely.get_coordinates(shapely.centroid(shapes[present]))
    # A unit's length on the ground changes with latitude, so trim one degree of latitude at a time.
    latitudes = reproject(centres, crs, LON_LAT)[:, 1].round()
    if not (np.abs(latitudes) <= 90).all():
        raise InputError(f"{path} has coordinates that {crs[:40]} cannot hold. Pass --fields-crs.")
    for latitude in np.unique(latitudes):
        at = latitudes == latitude
        metres = np.array(metres_per_unit(crs, *centres[at][0]))
        trimmed[present[at]] = inset_shapes(shapes[present[at]], metres, inset_m)
    if shapely.is_empty(trimmed).all():
        raise InputError(
            f"--inset {inset_m:g} leaves nothing of any field in {path}. It is in metres."
        )
    if lost := int(shapely.is_empty(trimmed[present]).sum()):
        log.warning("--inset leaves nothing of %d fields in %s. They get no count.", lost, path)
    return repaired(trimmed)


def _span(bounds: tuple[float, ...], crs: str | None) -> str:
    return (
        "x {0:.7g} to {2:.7g}, y {1:.7g} to {3:.7g}".format(*bounds)
        + f" ({(crs or 'no CRS')[:40]})"
    )
