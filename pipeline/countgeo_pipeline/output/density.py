"""Writing the count map as a cloud-optimised GeoTIFF, a tile at a time."""

import tempfile
from collections.abc import Iterable
from functools import reduce
from itertools import product
from operator import or_
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.io import DatasetWriter
from rasterio.session import DummySession
from rasterio.windows import Window

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.handles import CACHE_BYTES
from countgeo_pipeline.output.count_maps import TilePosition
from countgeo_pipeline.tiling.count_map import CELL_PX, CountMap, valid_fractions

_MAX_EMPTY_CELLS = 2**28
"""With more empty cells than this between the scenes, overviews take too long and are left out."""
_TIFF_OPTIONS = {"SPARSE_OK": "TRUE", "BIGTIFF": "IF_SAFER"}


def write_density(
    positions: list[TilePosition], tiles: Iterable[tuple[TilePosition, CountMap]], path: Path
) -> None:
    """Write one mosaic's objects per cell, on the grid of its first scene."""
    target = positions[0].grid
    extent = reduce(or_, (_extent(position, target) for position in positions))
    rows, cols = extent.shape
    empty = extent.area - sum(position.box.area for position in positions) / CELL_PX**2
    profile = {
        "crs": target.crs,
        "transform": target.transform @ Affine.scale(CELL_PX) @ Affine.translation(*extent[:2]),
        "dtype": "float32",
        "nodata": np.nan,
        "tiled": True,
    }
    with (
        tempfile.TemporaryDirectory(prefix="countgeo-") as folder,
        rasterio.Env(session=DummySession(), GDAL_CACHEMAX=CACHE_BYTES, CPL_TMPDIR=folder),
    ):
        plain = Path(folder, "density.tif")
        try:
            with rasterio.open(
                plain, "w+", "GTiff", cols, rows, 1, **profile, **_TIFF_OPTIONS
            ) as raster:
                raster.set_band_description(1, "objects per cell")
                for position, count_map in tiles:
                    _add(raster, extent, *_on_target(position, count_map, target))
            overviews = "NONE" if empty > _MAX_EMPTY_CELLS else "AUTO"
            cog = {"COMPRESS": "DEFLATE", "RESAMPLING": "AVERAGE", "OVERVIEWS": overviews}
            rasterio.shutil.copy(plain, path, driver="COG", **cog, **_TIFF_OPTIONS)
        except (RasterioError, CPLE_BaseError) as error:
            raise OSError(str(error)) from error


def _extent(position: TilePosition, target: Grid) -> Box:
    corners = (
        position.grid.to_grid(np.array(position.box.outline.exterior.coords), target) / CELL_PX
    )
    return Box.around(*corners.min(axis=0), *corners.max(axis=0)).grown(
        int(position.grid != target)
    )


def _on_target(position: TilePosition, count_map: CountMap, target: Grid) -> tuple[Box, Floats]:
    """A tile's counts in the cells of the `target` grid, with NaN where nothing was counted."""
    box, shares = _extent(position, target), valid_fractions(count_map.kept, CELL_PX)
    counts = count_map.cells * shares
    if position.grid == target:
        return box, np.where(shares > 0, counts, np.nan)
    # Split each cell's count bilinearly among the four nearest target cells, to keep the total.
    centres = (np.argwhere(shares)[:, ::-1] + 0.5) * CELL_PX + position.box.corner
    at, beyond = np.divmod(position.grid.to_grid(centres, target) / CELL_PX - box.corner - 0.5, 1)
    sums, weights = np.zeros((2, *box.shape))
    for step in product((0, 1), repeat=2):
        col, row = (at + step).astype(np.intp).T
        weight = np.where(step, beyond, 1 - beyond).prod(axis=1)
        np.add.at(sums, (row, col), weight * counts[shares > 0])
        np.add.at(weights, (row, col), weight)
    return box, np.where(weights > 1e-6, sums, np.nan)


def _add(raster: DatasetWriter, extent: Box, box: Box, counts: Floats) -> None:
    window = Window.from_slices(*box.within(extent))
    earlier = raster.read(1, window=window)
    total = np.where(np.isnan(earlier), counts, earlier + np.nan_to_num(counts))
    raster.write(total.astype(np.float32), 1, window=window)
