"""The four corners of a trial: typed, surveyed or drawn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.tables import TABLE_SUFFIXES, Sheet
from countgeo_pipeline.fields.vectors import read_vectors
from countgeo_pipeline.geometry.crs import LON_LAT, crs_around, crs_name, is_on_earth, reproject
from countgeo_pipeline.imagery.remote import display_name
from countgeo_pipeline.labels.annotations import Annotations
from countgeo_pipeline.labels.formats.table import read_table

GivenCorners = str | Path | Sequence[Sequence[float]]

_NUMBER = r"[+-]?\d+(?:\.\d*)?"
_ORDER = (
    "Give the outer corner of the first plot, then the other end of its row, then the two far "
    "corners."
)


@dataclass(frozen=True)
class Corners:
    xy: Floats
    """The (4, 2) corners in order: from the first plot, along the first row, and on round."""
    crs: str | None

    @property
    def outline(self) -> shapely.Polygon:
        return shapely.Polygon(self.xy)

    def sides(self) -> tuple[float, float]:
        """The mean length along the rows and across them: in metres, or with no CRS in pixels."""
        flat = self.crs and crs_around(self.crs, *self.xy[0])
        xy = reproject(self.xy, self.crs, flat)
        first, right, last, left = np.hypot(*(np.roll(xy, -1, axis=0) - xy).T).tolist()
        return (first + last) / 2, (left + right) / 2

    def at(self, along: Floats, across: Floats) -> Floats:
        """The points at these fractions of the way along the rows and across them -> (..., 2)."""
        u, v = along[..., None], across[..., None]
        a, b, c, d = self.xy
        return np.asarray((1 - v) * (a + u * (b - a)) + v * (d + u * (c - d)))


def read_corners(
    given: GivenCorners, crs: str | None, default_crs: str | None, layer: str | None = None
) -> Corners:
    """The CRS is `crs` if given, else the one that the file states, else `default_crs`."""
    if isinstance(given, str) and re.fullmatch(r"[\d\s.,;()\[\]+-]*", given):
        name, xy, stated = "--corners", _typed(given), None
    elif isinstance(given, str | Path):
        name, (xy, stated) = str(given), _from_file(Path(given), layer)
    else:
        name, xy, stated = "--corners", _pairs(given), None
    if xy.shape != (4, 2):
        raise InputError(f"{name} has {len(xy)} corners, and a trial has four. {_ORDER}")
    crs = crs_name(crs) if crs else stated or default_crs
    if crs and not is_on_earth(crs):
        raise InputError(f"--crs {crs[:40]} is not on the Earth. Give one such as EPSG:32612.")
    lon_lat = reproject(xy, crs, LON_LAT)
    if crs and not (np.abs(lon_lat) <= (360, 90)).all():
        raise InputError(
            f"{name} has coordinates that {crs[:40]} cannot hold. Give x before y, so longitude "
            "before latitude, and correct a wrong CRS with --crs."
        )
    for order in ([0, 1, 2, 3], [0, 1, 3, 2]):  # Round the trial, or in reading order.
        if _is_convex(xy[order]):
            return Corners(xy[order], crs)
    raise InputError(f"{name} does not go round four corners. {_ORDER}")


def _typed(text: str) -> Floats:
    numbers = re.split(r"[\s,;()\[\]]+", text.strip(" \t\n,;()[]"))
    if len(numbers) != 8 or not all(re.fullmatch(_NUMBER, number) for number in numbers):
        raise InputError(
            f"--corners {text} is not four pairs of numbers. Write them in quotes, with decimal "
            'points: "X,Y X,Y X,Y X,Y".'
        )
    return np.array(numbers, dtype=np.float64).reshape(4, 2)


def _pairs(given: Sequence[Sequence[float]]) -> Floats:
    try:
        return np.array([(x, y) for x, y in given], dtype=np.float64)
    except (TypeError, ValueError):
        raise InputError("The corners are not pairs of numbers. Give four of (x, y).") from None


def _from_file(path: Path, layer: str | None) -> tuple[Floats, str | None]:
    if not path.exists():
        raise InputError(
            f"{display_name(str(path))} does not exist. Give --corners a local file, or four "
            'pairs of numbers: "X,Y X,Y X,Y X,Y".'
        )
    if path.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
        sheet = Sheet("Choose one with --corners-layer", layer, default="corners")
        annotations = read_table(path, sheet=sheet)
        if not isinstance(annotations, Annotations) or annotations.space == "pixels":
            raise InputError(f"{path} has no map coordinates. Name its columns x, y or lon, lat.")
        return annotations.xy, annotations.crs
    drawn = read_vectors(path, layer, "Choose one with --corners-layer")
    if path.suffix.lower() != ".gpkg" and (shapely.area(drawn.shapes) > 0).any():
        # Shapefiles, KML and GeoJSON each store rings in one direction, however they were drawn.
        raise InputError(
            f"{path} holds a polygon, and its format may have reversed the vertices, which would "
            "exchange rows and columns. Save the corners as four points, or draw the polygon in a "
            "GeoPackage."
        )
    xy = shapely.get_coordinates(drawn.shapes)
    is_ring = len(xy) > 1 and (xy[0] == xy[-1]).all()
    return xy[:-1] if is_ring else xy, drawn.crs


def _is_convex(xy: Floats) -> bool:
    edges = np.roll(xy, -1, axis=0) - xy
    following = np.roll(edges, -1, axis=0)
    turns = edges[:, 0] * following[:, 1] - edges[:, 1] * following[:, 0]
    return bool((turns > 0).all() or (turns < 0).all())
