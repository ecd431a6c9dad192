"""The grid of working pixels. It is fixed to the CRS, so it does not depend on a file's extent."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import shapely
from affine import Affine

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import reproject
from countgeo_pipeline.geometry.shapes import transform_shapes, transform_xy
from countgeo_pipeline.imagery.scene import Scene

NATIVE_TOLERANCE = 0.05
"""Pixels this close to the working size are used as they are. Resampling would only blur them."""


@dataclass(frozen=True)
class Scale:
    """The size of a working pixel: in metres, or in image pixels where metres are unknown."""

    size: float
    in_metres: bool

    def __str__(self) -> str:
        return f"{self.size:.3g} m" if self.in_metres else f"{self.size:.3g} image px"

    def pixels_of(self, scene: Scene) -> tuple[float, float]:
        """Return how many of a scene's pixels span one working pixel, across and down."""
        if not self.in_metres or scene.pixel_m is None:
            return self.size, self.size
        return self.size / scene.pixel_m[0], self.size / scene.pixel_m[1]

    def is_native_to(self, scene: Scene) -> bool:
        return all(abs(math.log(ratio)) <= NATIVE_TOLERANCE for ratio in self.pixels_of(scene))


@dataclass(frozen=True)
class Grid:
    """An unbounded grid of working pixels. Pixel (0, 0) is within one pixel of the CRS's origin."""

    crs: str | None
    transform: Affine

    @classmethod
    def of(cls, scene: Scene, scale: Scale) -> "Grid":
        """Return the grid that is parallel to a scene's axes, so the scene needs no warping."""
        a, b, _, d, e, _ = scene.transform[:6]
        axes = Affine(a, b, 0, d, e, 0)
        if axes.a < 0:
            axes @= Affine.scale(-1, 1)
        if axes.determinant > 0:  # Stored south-up.
            axes @= Affine.scale(1, -1)
        native = scale.is_native_to(scene)
        if not native:
            axes @= Affine.scale(*scale.pixels_of(scene))
        # Files cut from one scene differ in their last digits, and must still share a grid.
        axes = Affine(*(float(f"{value:.11g}") + 0.0 for value in axes[:6]))
        if native:
            origin = ~axes @ (scene.transform.c, scene.transform.f)
            axes @= Affine.translation(*(round(value % 1, 3) % 1 for value in origin))
        return cls(scene.crs, axes)

    def to_scene(self, pixels: Floats, scene: Scene) -> Floats:
        return scene.to_pixels(transform_xy(self.transform, pixels), self.crs)

    def from_scene(self, pixels: Floats, scene: Scene) -> Floats:
        return transform_xy(~self.transform, scene.to_map(pixels, self.crs))

    def to_grid(self, pixels: Floats, other: "Grid") -> Floats:
        return other.from_map(transform_xy(self.transform, pixels), self.crs)

    def from_map(self, xy: Floats, crs: str | None) -> Floats:
        return transform_xy(~self.transform, reproject(xy, crs, self.crs))

    def footprint(self, scene: Scene) -> shapely.Polygon:
        return _footprint(self, scene)

    def extent(self, scene: Scene) -> Box:
        return Box.around(*self.footprint(scene).bounds)


@lru_cache(maxsize=256)  # Each tile asks several times, for every scene under it.
def _footprint(grid: Grid, scene: Scene) -> shapely.Polygon:
    if scene.crs == grid.crs:  # Its sides stay straight, and corners are much faster to move.
        return shapely.polygons(grid.from_scene(scene.corners, scene))
    return transform_shapes(~grid.transform, np.array([scene.footprint(grid.crs)]))[0]
