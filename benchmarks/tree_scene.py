"""A large scene laid together from the tree data's real tiles, and fields to count on it."""

import math
from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
import shapely
from affine import Affine
from rasterio.windows import Window

CRS = "EPSG:26911"
TRANSFORM = Affine(0.6, 0, 420_000.6, 0, -0.6, 3_780_001.2)
TILED = {"tiled": True, "blockxsize": 256, "blockysize": 256, "compress": "deflate"}
_TILE_PX = 256


def build_scene(data: Path, path: Path, side_px: int = 18_000) -> Path:
    """Write the scene, unless it is there already. `data` is the folder that holds `trees`."""
    if path.exists():
        return path
    tiles = []
    for name in sorted((data / "trees").glob("*/images/*.tif")):
        with rasterio.open(name) as tile:
            tiles.append(tile.read())
    rng, draft = np.random.default_rng(0), path.with_suffix(".part")
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = TILED | {"photometric": "rgb", "alpha": "unspecified", "bigtiff": "if_safer"}
    with rasterio.open(
        draft, "w", "GTiff", side_px, side_px, 4, CRS, TRANSFORM, "uint8", **layout
    ) as scene:
        for top in range(0, side_px, _TILE_PX):
            chosen = rng.integers(len(tiles), size=math.ceil(side_px / _TILE_PX))
            strip = np.concatenate([tiles[i] for i in chosen], axis=2)[:, : side_px - top, :side_px]
            scene.write(strip, window=Window(0, top, side_px, strip.shape[1]))
    return draft.replace(path)


def build_fields(path: Path, count: int = 2000, side_px: int = 18_000) -> Path:
    """Irregular parcels that cover the whole scene."""
    if not path.exists():
        frame = shapely.box(0, 0, side_px, side_px)
        seeds = shapely.multipoints(np.random.default_rng(0).random((count, 2)) * side_px)
        cells = shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=frame))
        parcels = gpd.GeoSeries(shapely.intersection(cells, frame), crs=CRS)
        on_map = parcels.affine_transform(TRANSFORM.to_shapely())
        gpd.GeoDataFrame({"parcel": np.arange(count)}, geometry=on_map).to_file(path)
    return path
