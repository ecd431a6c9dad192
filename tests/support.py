"""Generated rasters, fields and models for the tests."""

import sqlite3
from contextlib import closing

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
import rasterio
import shapely
import torch
from affine import Affine

from countgeo_models.card import Calibration, Card, Imagery
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import Architecture
from countgeo_models.network.network import Network

CRS = "EPSG:32631"
RESOLUTION_M = 0.5
TRANSFORM = Affine(RESOLUTION_M, 0, 500_011.5, 0, -RESOLUTION_M, 5_400_007.0)
"""Its corner is on no tile, window or cell of the ground's grid."""


def elsewhere(index):
    """The transform of an image that shares no ground with one of another index."""
    return TRANSFORM @ Affine.translation(2048 * index, 0)


def write_raster(path, pixels, transform=TRANSFORM, crs=CRS, driver="GTiff", **profile):
    count, height, width = pixels.shape
    with rasterio.open(
        path, "w", driver, width, height, count, crs, transform, pixels.dtype, **profile
    ) as file:
        file.write(pixels)
    return path


def write_fields(path, shapes, transform=TRANSFORM, crs=CRS, **columns):
    """Write shapes that are given in a scene's pixels."""
    on_map = gpd.GeoSeries(shapes, crs=crs).affine_transform(transform.to_shapely())
    gpd.GeoDataFrame(columns or None, geometry=on_map).to_file(path)
    return path


def write_dots(path, dots, transform=TRANSFORM, crs=CRS):
    return write_fields(path, shapely.points(np.reshape(dots, (-1, 2))), transform, crs)


def noise(height, width, bands=3, seed=0):
    return np.random.default_rng(seed).integers(1, 255, (bands, height, width), dtype=np.uint8)


def scatter(height, width, spacing=24, share=0.5, seed=0):
    """Dots (col, row) that keep apart."""
    rng = np.random.default_rng(seed)
    rows, cols = np.mgrid[: height // spacing, : width // spacing]
    dots = (np.column_stack([cols.ravel(), rows.ravel()]) + 0.5) * spacing
    dots += rng.uniform(-0.25, 0.25, dots.shape) * spacing
    return dots[rng.random(len(dots)) < share]


def discs(height, width, dots, radius=4, seed=0):
    """Green discs on brown ground, which `disc_model` counts."""
    cover = np.zeros((height, width))
    for col, row in dots:
        top, left = max(int(row) - radius - 1, 0), max(int(col) - radius - 1, 0)
        view = cover[top : int(row) + radius + 2, left : int(col) + radius + 2]
        rows, cols = np.indices(view.shape) + 0.5
        distance = np.hypot(cols + left - col, rows + top - row)
        np.maximum(view, (radius + 0.5 - distance).clip(0, 1), out=view)
    soil, leaf = np.array([[150, 110, 90], [50, 190, 60]])[:, :, None, None]
    grain = np.random.default_rng(seed).normal(0, 4, (3, height, width))
    return (soil + cover * (leaf - soil) + grain).round().clip(1, 254).astype(np.uint8)


def random_model(architecture=None, bands=3, pixel_size=RESOLUTION_M, in_metres=True, seed=0):
    """Untrained, and lively: it splits about half the regions and finds points everywhere.

    Every output depends on all that it can see, so any fault in tiling shows.
    """
    torch.manual_seed(seed)
    architecture = architecture or Architecture()
    imagery = Imagery((128.0,) * bands, (64.0,) * bands, 250, True, False, pixel_size, in_metres)
    network = Network(architecture, imagery.mean, imagery.spread)
    pixels = torch.from_numpy(noise(256, 256, bands))[None]
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
        network(pixels, None)  # Gives the batch norms their statistics.
        features = network.eval()(pixels, None)
        if network.gsp and network.gsp.signed:
            network.gsp.linear.weight.normal_()
        if pet := network.pet:
            pet.splitter.bias -= pet.encode(features).split_logits.median()
            encoding = pet.encode(features)
            for level, split in ((pet.sparse, False), (pet.dense, True)):
                level.head[-1].weight *= 30
                everywhere = torch.full_like(encoding.split_logits, split, dtype=torch.bool)
                level.head[-1].bias[0] -= pet.decode(encoding, everywhere).logit.quantile(0.8)
    return Model(Card(architecture, imagery, Calibration(gsp_weight=0.5)), network)


def save_model(path, model):
    path.write_bytes(model.to_bytes())
    return path


def read_layer(path, layer):
    return pyogrio.read_dataframe(path, layer=layer)


def read_run(path):
    with closing(sqlite3.connect(path)) as database:
        return dict(database.execute("SELECT setting, value FROM run"))


def difference(first, second):
    """The design's measure: the fields' absolute differences, as a share of the total count."""
    first, second = pd.Series(first).to_numpy(float), pd.Series(second).to_numpy(float)
    return np.abs(first - second).sum() / first.sum()
