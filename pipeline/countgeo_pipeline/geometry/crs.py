"""Naming CRSs, reprojecting, and measuring lengths and areas in metres."""

import math
from functools import lru_cache

import numpy as np
import shapely
from pyproj import CRS, Transformer
from pyproj.exceptions import CRSError

from countgeo_pipeline.arrays import Floats, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.shapes import repaired

LON_LAT = "EPSG:4326"
_EQUAL_AREA = "EPSG:6933"
_EARTH_RADIUS_M = 6_378_137
_SCALE_STEP = 1.02
_MAX_EDGE_M = 200
"""Longer edges are split before reprojection. At this length the error is about a millimetre."""


@lru_cache(maxsize=256)
def crs_name(crs: str) -> str:
    """Return a canonical name for the horizontal part of a CRS, for comparing CRSs."""
    try:
        parsed = CRS.from_user_input(crs).to_2d()
    except CRSError as error:
        raise InputError(f"{crs[:60]!r} is not a CRS. Give one such as EPSG:32612.") from error
    authority = parsed.to_authority(min_confidence=90)
    return ":".join(authority) if authority else parsed.to_wkt()


def is_on_earth(crs: str) -> bool:
    """Return False for a local engineering CRS, which cannot be reprojected."""
    return _parse(crs).geodetic_crs is not None


def earth_crs(stated: str | None) -> str | None:
    """Return the canonical name of a file's CRS, or None if it is missing or a local one."""
    crs = crs_name(stated) if stated else None
    return crs if crs and is_on_earth(crs) else None


def crs_around(crs: str, x: float, y: float) -> str:
    """Return an equal-area CRS centred on (x, y), which has no discontinuity near that point."""
    lon, lat = reproject(np.array([[x, y]]), crs, LON_LAT)[0]
    return f"+proj=laea +lon_0={lon:.0f} +lat_0={lat:.0f} +datum=WGS84 +type=crs"


def metres_per_unit(crs: str, x: float, y: float) -> tuple[float, float]:
    """Return the length on the ground of one CRS unit along the x and y axes, at (x, y).

    It is rounded to 2% steps from the CRS's nominal unit. UTM then gives exactly 1, and
    neighbouring scenes in degrees or Web Mercator nearly always agree.
    """
    nominal = _nominal_metres(crs)
    step = 10 / nominal
    xy = np.array([[x, y], [x + step, y], [x, y - math.copysign(step, y)]])
    lon, lat = reproject(xy, crs, LON_LAT).T
    ellipsoid = _parse(LON_LAT).get_geod()
    assert ellipsoid is not None
    lengths_m = np.array(ellipsoid.inv(lon[[0, 0]], lat[[0, 0]], lon[1:], lat[1:])[2])
    with np.errstate(divide="ignore"):
        steps = np.round(np.log(lengths_m / 10) / math.log(_SCALE_STEP))
    along_x, along_y = nominal * _SCALE_STEP**steps
    return float(along_x), float(along_y)


def areas_m2(shapes: Shapes, crs: str | None) -> Floats:
    """Return planar areas where the CRS is true to scale, as a GIS does, and else ellipsoidal."""
    if crs is None:
        return np.full(len(shapes), np.nan)
    planar = shapely.area(shapes) * _nominal_metres(crs) ** 2
    true = shapely.area(reproject_shapes(shapes, crs, _EQUAL_AREA))
    true_to_scale = _parse(crs).is_projected & np.isclose(planar, true, rtol=0.005, atol=0)
    return np.asarray(np.where(true_to_scale, planar, true))


def reproject(xy: Floats, source: str | None, target: str | None) -> Floats:
    """Reproject (n, 2) coordinates. They are unchanged if either CRS is None."""
    if source == target or source is None or target is None:
        return xy
    return np.column_stack(_transformer(source, target).transform(xy[:, 0], xy[:, 1]))


def reproject_shapes(shapes: Shapes, source: str | None, target: str | None) -> Shapes:
    """Reproject shapes. A shape outside the domain of the target CRS becomes empty."""
    if source == target or source is None or target is None:
        return shapes
    longest = np.maximum(_MAX_EDGE_M / _nominal_metres(source), shapely.length(shapes) / 1000)
    moved: Shapes = shapely.transform(
        shapely.segmentize(shapes, longest), lambda xy: reproject(xy, source, target)
    )
    xy, owner = shapely.get_coordinates(moved, return_index=True)
    moved[owner[~np.isfinite(xy).all(axis=1)]] = shapely.Polygon()
    return repaired(moved)


@lru_cache(maxsize=256)
def _parse(crs: str) -> CRS:
    return CRS.from_user_input(crs)


@lru_cache(maxsize=256)
def _transformer(source: str, target: str) -> Transformer:
    return Transformer.from_crs(source, target, always_xy=True)


def _nominal_metres(crs: str) -> float:
    parsed = _parse(crs)
    factor = parsed.axis_info[0].unit_conversion_factor  # To metres, or to radians.
    return factor * _EARTH_RADIUS_M if parsed.is_geographic else factor
