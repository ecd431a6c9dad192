"""A synthetic image of a field trial, whose counts are known exactly."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import rasterio
import shapely
from affine import Affine
from scipy.ndimage import gaussian_filter

from countgeo_pipeline.arrays import Floats, Pixels, Shapes
from countgeo_pipeline.geometry.shapes import transform_shapes, transform_xy
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer, write_layer

CRS = "EPSG:32631"
RESOLUTION_M = 0.02
_PLOT_PX = (170, 300)
_ALLEY_PX = 40
_ROW_PX = 34
_SEED_PX = 22
_PLANT_PX = 12


@dataclass(frozen=True)
class Trial:
    pixels: Pixels
    transform: Affine
    plots: Shapes
    names: list[str]
    plants: Floats
    """The (n, 2) positions of the plants, in map coordinates."""

    @property
    def counts(self) -> list[int]:
        return [int(shapely.contains_xy(plot, self.plants).sum()) for plot in self.plots]

    def write_scene(self, path: Path) -> None:
        count, height, width = self.pixels.shape
        layout = {"tiled": True, "compress": "deflate", "dtype": "uint8"}
        with rasterio.open(
            path, "w", "GTiff", width, height, count, CRS, self.transform, **layout
        ) as file:
            file.write(self.pixels)

    def write_plots(self, path: Path) -> None:
        shapes = shapely.to_wkb(self.plots)
        table = {"plot": self.names, "true_count": self.counts, GEOMETRY: shapes}
        write_layer(path, Layer("plots", [pa.table(table)], "Polygon", CRS))

    def write_plants(self, path: Path) -> None:
        table = {GEOMETRY: shapely.to_wkb(shapely.points(self.plants))}
        write_layer(path, Layer("plants", [pa.table(table)], "Point", CRS))


def draw_trial(rows: int, columns: int, seed: int, easting: float = 500_000) -> Trial:
    """Draw plots of seedlings in rows, each with its own emergence rate, among weeds and stones."""
    rng = np.random.default_rng(seed)
    pitch = np.array(_PLOT_PX) + _ALLEY_PX
    width, height = pitch * (columns, rows) + _ALLEY_PX
    picture = _soil(height, width, rng)
    for xy in rng.uniform(0, 1, (rows * columns * 25, 2)) * (width, height):
        is_weed = rng.random() < 0.5
        colour = np.array((125, 140, 60) if is_weed else (170, 165, 155))
        _stamp(picture, xy, rng.uniform(2, 4), 2, colour, rng)

    plots, names, plants = [], [], []
    for row, column in product(range(rows), range(columns)):
        corner = pitch * (column, row) + _ALLEY_PX
        across, down = (
            np.arange(s / 2, side - s / 3, s)
            for s, side in zip((_ROW_PX, _SEED_PX), _PLOT_PX, strict=True)
        )
        sown = np.array(list(product(across, down)))
        emerged = sown[rng.random(len(sown)) < rng.uniform(0.35, 0.95)]
        plants.append(corner + emerged + rng.normal(0, 2.5, emerged.shape).clip(-6, 6))
        plots.append(shapely.box(*corner, *(corner + _PLOT_PX)))
        names.append(f"{row + 1}{column + 1:02}")
    for xy in np.concatenate(plants):
        colour = np.array([55, 115, 50]) + rng.normal(0, 10, 3)
        _stamp(picture, xy, rng.uniform(6, _PLANT_PX - 1), int(rng.integers(4, 7)), colour, rng)

    pixels = (picture + rng.normal(0, 4, picture.shape)).clip(0, 255).astype(np.uint8)
    transform = Affine(RESOLUTION_M, 0, easting, 0, -RESOLUTION_M, 5_400_000)
    return Trial(
        pixels.transpose(2, 0, 1),
        transform,
        transform_shapes(transform, np.array(plots)),
        names,
        transform_xy(transform, np.concatenate(plants)),
    )


def _soil(height: int, width: int, rng: np.random.Generator) -> Floats:
    clods, damp = (gaussian_filter(rng.normal(size=(height, width)), sigma) for sigma in (1.5, 20))
    light = 1 + 0.07 * clods / clods.std() + 0.06 * damp / damp.std()
    return np.asarray(light[:, :, None] * (128, 102, 78))


def _stamp(
    picture: Floats,
    xy: Floats,
    radius: float,
    leaves: int,
    colour: Floats,
    rng: np.random.Generator,
) -> None:
    """Paint a rosette of leaves, centred on a position in pixels."""
    left, top = np.maximum(xy.astype(int) - _PLANT_PX, 0)
    view = picture[top : top + 2 * _PLANT_PX + 1, left : left + 2 * _PLANT_PX + 1]
    row, col = np.indices(view.shape[:2])
    x, y = col + left + 0.5 - xy[0], row + top + 0.5 - xy[1]
    leaf = np.abs(np.cos(leaves / 2 * np.arctan2(y, x) + rng.uniform(0, np.pi)))
    cover = (radius * (0.35 + 0.65 * leaf) - np.hypot(x, y)).clip(0, 1)[:, :, None]
    view += cover * (colour * (0.8 + 0.3 * leaf[:, :, None]) - view)
