"""Bringing a scene's pixels onto a grid.

A working pixel is the mean of the ground under it. Its weights follow from its place on the grid
alone, so it is the same in every tile, and a file's overviews are never used.
"""

import math

import numpy as np
from affine import Affine
from rasterio import warp
from scipy import sparse

from countgeo_pipeline.arrays import Floats, Mask, Pixels
from countgeo_pipeline.grid import Box, Grid
from countgeo_pipeline.reader import read_window
from countgeo_pipeline.scene import Scene

_MAX_READ_PX = 2**22
"""A scene far finer than the grid is read in parts of this size, to keep memory bounded."""


def read_on_grid(scene: Scene, grid: Grid, box: Box) -> tuple[Pixels, Mask]:
    """A box of the grid, within the scene's extent, filled from that scene."""
    to_scene = ~scene.transform @ grid.transform
    if scene.crs != grid.crs or abs(to_scene.b) + abs(to_scene.d) > 1e-9:
        return _warp(scene, grid, box)
    (left, top), (right, bottom) = to_scene @ box[:2], to_scene @ box[2:]
    under = Box.around(min(left, right), min(top, bottom), max(left, right), max(top, bottom))
    if under.shape == box.shape and np.allclose(np.abs([to_scene.a, to_scene.e]), 1):
        pixels, valid = read_window(scene, under)
        down, across = round(to_scene.e), round(to_scene.a)
        return pixels[:, ::down, ::across], valid[::down, ::across]

    cols = _weights(to_scene.a, to_scene.c, box.left, box.right, scene.width)
    rows = _weights(to_scene.e, to_scene.f, box.top, box.bottom, scene.height)
    step = math.ceil(box.shape[0] / math.ceil(under.area / _MAX_READ_PX))
    parts = [_average(scene, rows[at : at + step], cols) for at in range(0, box.shape[0], step)]
    return np.concatenate([p for p, _ in parts], axis=1), np.concatenate([v for _, v in parts])


def _weights(step: float, offset: float, start: int, stop: int, size: int) -> sparse.csr_array:
    """Along one axis, the share of each working pixel that each scene pixel fills.

    A working pixel spans at least one scene pixel, which makes enlarging bilinear.
    """
    span = max(abs(step), 1)
    low = ((np.arange(start, stop) + 0.5) * step + offset - span / 2)[:, None]
    index = np.floor(low).astype(np.int64) + np.arange(math.ceil(span) + 1)
    overlap = np.minimum(index + 1, low + span) - np.maximum(index, low)
    kept = (overlap > 1e-6) & (index >= 0) & (index < size)
    shares = (overlap / (overlap * kept).sum(axis=1, keepdims=True).clip(1e-6))[kept]
    at = (np.nonzero(kept)[0], index[kept])
    return sparse.csr_array((shares.astype(np.float32), at), shape=(stop - start, size))


def _average(scene: Scene, rows: sparse.csr_array, cols: sparse.csr_array) -> tuple[Pixels, Mask]:
    (top, bottom), (left, right) = (
        (int(w.indices.min()), int(w.indices.max()) + 1) for w in (rows, cols)
    )
    rows, cols = rows[:, top:bottom], cols[:, left:right]
    pixels, valid = read_window(scene, Box(left, top, right, bottom))

    def average(plane: Pixels) -> Floats:
        return np.asarray(cols @ (rows @ plane.astype(np.float32, copy=False)).T).T

    if valid.all():
        means = np.stack([average(band) for band in pixels])
        valid = np.ones(means.shape[1:], dtype=bool)
    else:  # No-data must not darken its neighbours.
        share = average(valid)
        means = np.stack([average(band * valid) for band in pixels]) / share.clip(1e-9)
        valid = share > 0
    return (means.round().astype(np.uint8) if pixels.dtype == np.uint8 else means), valid


def _warp(scene: Scene, grid: Grid, box: Box) -> tuple[Pixels, Mask]:
    """A neighbour in another CRS or at another angle. It is counted on its own grid, not here."""
    corners = np.array(box.outline.segmentize(64).exterior.coords)
    in_scene = grid.to_scene(corners, scene)
    under = Box.around(*in_scene.min(axis=0), *in_scene.max(axis=0)).grown(2)
    under &= Box(0, 0, scene.width, scene.height)
    pixels, valid = read_window(scene, under if under.area else Box(0, 0, 1, 1))
    stack = np.concatenate([pixels, valid[None].astype(pixels.dtype)])
    warped = np.zeros((len(stack), *box.shape), dtype=stack.dtype)
    if under.area:
        warp.reproject(
            stack,
            warped,
            src_transform=scene.transform @ Affine.translation(under.left, under.top),
            src_crs=scene.crs,
            dst_transform=grid.transform @ Affine.translation(box.left, box.top),
            dst_crs=grid.crs,
        )
    return warped[:-1], warped[-1] > 0
