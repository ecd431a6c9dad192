"""Small pictures of the imagery, and the marks that are drawn over them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from affine import Affine
from markupsafe import Markup
from PIL import Image

from countgeo.reporting.page import data_url
from countgeo_pipeline.arrays import Floats, Mask, Pixels
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.shapes import transform_shapes, transform_xy
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.window import read_mosaic

SIDE = 1000
"""A picture's side in SVG units. Marks are rounded to whole units."""
_MAX_PX = 640


@dataclass(frozen=True)
class View:
    """The square area of the map that a picture shows."""

    crs: str | None
    transform: Affine
    """From the picture's units to the map."""

    @classmethod
    def of(cls, grid: Grid, box: Box) -> "View":
        scale = Affine.scale(max(box.shape) / SIDE)
        return cls(grid.crs, grid.transform @ Affine.translation(box.left, box.top) @ scale)

    @property
    def outline(self) -> shapely.Polygon:
        return transform_shapes(self.transform, np.array([shapely.box(0, 0, SIDE, SIDE)]))[0]

    def photograph(self, scenes: Sequence[Scene]) -> Markup:
        """The scenes' mosaic as a data URL, at most at the last scene's resolution."""
        edge = scenes[-1].to_pixels(shapely.get_coordinates(self.outline)[:2], self.crs)
        side_px = int(np.clip(np.hypot(*(edge[1] - edge[0])).round(), 1, _MAX_PX))
        grid = Grid(self.crs, self.transform @ Affine.scale(SIDE / side_px))
        window = read_mosaic(
            [_in_colour(scene) for scene in scenes], grid, Box(0, 0, side_px, side_px)
        )
        colours = _stretched(window.pixels, window.valid)
        rgba = np.dstack([*colours, window.valid * np.uint8(255)])
        return encoded(rgba, quality=72)

    def dots(self, xy: Floats) -> str:
        """An SVG path of the positions that are in view, for a pen with round ends."""
        placed = transform_xy(~self.transform, xy)
        seen = placed[((placed >= 0) & (placed <= SIDE)).all(axis=1)]
        return "".join(f"M{x} {y}h0" for x, y in seen.round().astype(int).tolist())

    def rings(self, shape: shapely.Geometry) -> str:
        """An SVG path of a shape's outline, clipped just outside the view."""
        [placed] = transform_shapes(~self.transform, np.array([shape]))
        near = shapely.intersection(placed, shapely.box(-20, -20, SIDE + 20, SIDE + 20))
        rings = shapely.get_rings(shapely.get_parts(shapely.simplify(near, 1)))
        return "".join(
            "M" + " ".join(f"{x:.0f} {y:.0f}" for x, y in ring.coords) + "z" for ring in rings
        )


def encoded(image: Pixels, **options: object) -> Markup:
    """Encode a (rows, cols, channels) array of bytes as a WebP data URL."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, "WEBP", **options)
    return data_url("image/webp", file.getvalue())


def _in_colour(scene: Scene) -> Scene:
    """Read three bands: the first ones, or the first as grey."""
    bands = scene.bands
    indexes = bands.indexes[:3] if bands.count >= 3 else bands.indexes[:1] * 3
    return replace(scene, bands=replace(bands, indexes=indexes))


def _stretched(pixels: Pixels, valid: Mask) -> Pixels:
    """Convert to 8 bits. Deeper imagery is stretched, since it seldom fills its range."""
    if pixels.dtype != np.uint8 and valid.any():
        black, white = np.percentile(pixels[:, valid], [0.5, 99.5])
        pixels = (pixels - black) * (255 / ((white - black) or 1))
    return np.asarray(pixels.clip(0, 255).astype(np.uint8))
