"""Resampling a scene's pixels onto a grid.

A working pixel is the mean of the area under it. Its weights follow from its place on the grid
alone, so it is the same in every tile, and a file's overviews are never used.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy  # It loads `sparse` on first use, which a scene at a whole scale is spared.
from affine import Affine

from countgeo_pipeline.arrays import Floats, Ints, Mask, Pixels
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.imagery.scene import Scene

_MAX_READ_PX = 2**22
"""A scene far finer than the grid is read in parts of this size, to keep memory bounded."""
_EXACT_EVERY_PX = 32
"""Positions are reprojected exactly at this spacing, and interpolated linearly in between."""


@dataclass(frozen=True)
class Weights:
    """Two sparse matrices of shape (working pixels, scene pixels), whose rows sum to 1."""

    flat: scipy.sparse.csr_array
    """These treat each scene pixel as constant. At equal sizes that is bilinear, and blurs."""
    sharp: scipy.sparse.csr_array
    """These let each scene pixel slope towards its neighbours. At equal sizes that is bicubic."""

    @classmethod
    def along(cls, step: float, origin: float, start: int, stop: int, size: int) -> Weights:
        """Return the weights of working pixels `start` to `stop`, each `step` scene pixels long.

        The scene has `size` pixels, and starts at `origin` on the grid.
        """
        span = max(abs(step), 1)
        low = (np.arange(start, stop) + 0.5 - origin) * step - span / 2
        flat = _overlaps(low, span, size)
        return cls(flat, flat + (_slopes(low + span, size) - _slopes(low, size)) / span)

    def part(self, start: int, stop: int) -> tuple[Weights, int, int]:
        """Crop the weights to some working pixels. Also return the range of scene pixels used."""
        flat, sharp = self.flat[start:stop], self.sharp[start:stop]
        used = np.concatenate([flat.indices, sharp.indices])
        first, last = int(used.min()), int(used.max()) + 1
        return Weights(flat[:, first:last], sharp[:, first:last]), first, last


def read_on_grid(scene: Scene, grid: Grid, box: Box) -> tuple[Pixels, Mask]:
    """Read a box of the grid that lies within the scene's extent. Return its pixels and mask."""
    to_scene = ~scene.transform @ grid.transform
    if scene.crs != grid.crs or abs(to_scene.b) + abs(to_scene.d) > 1e-9:
        return _warp(scene, grid, box)
    col, row = ~to_scene @ (0, 0)
    (left, top), (right, bottom) = to_scene @ box[:2], to_scene @ box[2:]
    bounds = min(left, right), min(top, bottom), max(left, right), max(top, bottom)
    across = _whole_step(to_scene.a, col, scene.width)
    down = _whole_step(to_scene.e, row, scene.height)
    if across and down:
        pixels, valid = _reduced(scene, Box(*map(round, bounds)), abs(down), abs(across))
        flipped = np.s_[..., :: np.sign(down), :: np.sign(across)]
        return pixels[flipped], valid[flipped]

    under = Box.around(*bounds)
    cols = Weights.along(to_scene.a, col, box.left, box.right, scene.width)
    rows = Weights.along(to_scene.e, row, box.top, box.bottom, scene.height)
    return _in_parts(box.shape[0], under, partial(_average, scene, rows, cols, under.shape[0]))


def _whole_step(step: float, origin: float, size: int) -> int:
    """Return the number of scene pixels per working pixel on one axis, or 0 if it is not whole.

    The scene starts at `origin` on the grid. Both its ends are checked, so that all tiles agree.
    """
    whole = round(step)
    start, end = origin * whole, (origin + size / step) * whole
    return whole if max(abs(start - round(start)), abs(end - round(start) - size)) < 2e-3 else 0


def _in_parts(
    rows: int, under: Box, read: Callable[[int, int], tuple[Pixels, Mask]]
) -> tuple[Pixels, Mask]:
    """Call `read(start, stop)` on strips of the `rows` that cover `under`, and join the results."""
    step = math.ceil(rows / math.ceil(max(under.area, 1) / _MAX_READ_PX))
    parts = [read(start, min(start + step, rows)) for start in range(0, rows, step)]
    return np.concatenate([p for p, _ in parts], axis=1), np.concatenate([v for _, v in parts])


def _reduced(scene: Scene, under: Box, down: int, across: int) -> tuple[Pixels, Mask]:
    """Average blocks of whole pixels. This equals `_average`, and is several times as fast."""
    if down == across == 1:
        return read_window(scene, under)

    def read(start: int, stop: int) -> tuple[Pixels, Mask]:
        part = under._replace(top=under.top + start * down, bottom=under.top + stop * down)
        inside = part & Box(0, 0, scene.width, scene.height)
        pixels, has_data = read_window(scene, inside, under.shape[0])
        if inside != part:  # Blocks at the scene's edge hang over it.
            left, top, right, bottom = np.abs(np.subtract(inside, part))
            border = (top, bottom), (left, right)
            pixels, has_data = np.pad(pixels, ((0, 0), *border)), np.pad(has_data, border)
        return _block_means(pixels, has_data, down, across)

    return _in_parts(under.shape[0] // down, under, read)


def _block_means(pixels: Pixels, valid: Mask, down: int, across: int) -> tuple[Pixels, Mask]:
    """Return the mean of the valid pixels in each block, and which blocks have any."""
    is_bytes, size = pixels.dtype == np.uint8, down * across
    dtype = np.min_scalar_type(255 * size) if is_bytes else pixels.dtype
    if valid.all():
        counts = np.full((len(valid) // down, valid.shape[1] // across), size, dtype=np.float32)
    else:
        pixels, counts = pixels * valid, _sums(valid, down, across, dtype)
    means = np.divide(_sums(pixels, down, across, dtype), counts.clip(1), dtype=np.float32)
    return means.round(out=means).astype(np.uint8) if is_bytes else means, counts > 0


def _sums(values: Pixels, down: int, across: int, dtype: np.dtype) -> Pixels:
    """Sum each block by adding slices, which is ten times as fast as summing over a short axis."""
    rows = values[..., ::down, :].astype(dtype)
    for offset in range(1, down):
        rows += values[..., offset::down, :]
    sums = rows[..., ::across].copy()
    for offset in range(1, across):
        sums += rows[..., offset::across]
    return sums


def _average(
    scene: Scene, rows: Weights, cols: Weights, tile_rows: int, start: int, stop: int
) -> tuple[Pixels, Mask]:
    """Return the working pixels in the rows from `start` to `stop`, and which are valid."""
    rows, top, bottom = rows.part(start, stop)
    cols, left, right = cols.part(0, cols.flat.shape[0])
    pixels, has_data = read_window(scene, Box(left, top, right, bottom), tile_rows)
    means = np.stack([weigh(band.astype(np.float32), rows.sharp, cols.sharp) for band in pixels])
    valid = np.ones(means.shape[1:], dtype=bool)
    if not has_data.all():  # No-data must neither darken its neighbours nor ring into them.
        share = weigh(has_data.astype(np.float32), rows.flat, cols.flat)
        at_edge = weigh((~has_data).astype(np.float32), abs(rows.sharp), abs(cols.sharp)) > 0
        for mean, band in zip(means, pixels, strict=True):
            total = weigh((band * has_data).astype(np.float32), rows.flat, cols.flat)
            np.copyto(mean, total / share.clip(1e-9), where=at_edge)
        valid = share > 0
    if pixels.dtype == np.uint8:
        return means.round().clip(0, 255).astype(np.uint8), valid
    return means, valid


def _warp(scene: Scene, grid: Grid, box: Box) -> tuple[Pixels, Mask]:
    """Warp a scene in another CRS or at another angle, as context for a neighbouring scene."""
    # It is first averaged along its own axes, so that a much finer one is never held whole.
    centre = np.array([[scene.width / 2, scene.height / 2]])
    steps = np.diff(grid.from_scene(centre + np.array([[0, 0], [1, 0], [1, 1]]), scene), axis=0)
    reduction = np.maximum(np.round(1 / np.hypot(*steps.T)), 1)
    own = Grid(scene.crs, scene.transform @ Affine.scale(*reduction))

    cols, rows = _centres_in_scene(scene, grid, box)
    valid = (cols >= 0) & (cols < scene.width) & (rows >= 0) & (rows < scene.height)
    pixels = np.zeros((scene.bands.count, *box.shape), dtype=np.uint8)
    if valid.any():
        col: Ints = (cols[valid] / reduction[0]).astype(np.intp)
        row: Ints = (rows[valid] / reduction[1]).astype(np.intp)
        under = Box(int(col.min()), int(row.min()), int(col.max()) + 1, int(row.max()) + 1)
        values, has_data = read_on_grid(scene, own, under)
        pixels = pixels.astype(values.dtype)
        pixels[:, valid] = values[:, row - under.top, col - under.left]
        valid[valid.copy()] = has_data[row - under.top, col - under.left]
    return pixels, valid


def _centres_in_scene(scene: Scene, grid: Grid, box: Box) -> tuple[Floats, Floats]:
    """Return the scene's col and row at the centre of each grid pixel, each as (rows, cols).

    GDAL's warper interpolates between points that depend on the window. These are fixed on the
    grid, so every tile gets the same answer.
    """
    knots = box.snapped(_EXACT_EVERY_PX)
    along = [np.arange(low, high + 1, _EXACT_EVERY_PX) for low, high in (knots[::2], knots[1::2])]
    lattice = np.stack(np.meshgrid(*along), axis=-1).astype(np.float64)
    exact = grid.to_scene(lattice.reshape(-1, 2), scene).reshape(lattice.shape)
    # Each knot acts as the centre of a large pixel, and is enlarged bilinearly.
    across, down = (
        Weights.along(1 / _EXACT_EVERY_PX, at[0] - _EXACT_EVERY_PX / 2, *span, len(at)).flat
        for at, span in zip(along, (box[::2], box[1::2]), strict=True)
    )
    cols, rows = (weigh(plane, down, across) for plane in np.moveaxis(exact, -1, 0))
    return cols, rows


def weigh(plane: Floats, rows: scipy.sparse.csr_array, cols: scipy.sparse.csr_array) -> Floats:
    return np.asarray(cols @ (rows @ plane).T).T


def _overlaps(low: Floats, span: float, size: int) -> scipy.sparse.csr_array:
    low = low[:, None]
    index = np.floor(low).astype(np.int64) + np.arange(math.ceil(span) + 1)
    overlap = np.minimum(index + 1, low + span) - np.maximum(index, low)
    kept = (overlap > 1e-6) & (index >= 0) & (index < size)
    shares = (overlap / (overlap * kept).sum(axis=1, keepdims=True).clip(1e-6))[kept]
    at = (np.nonzero(kept)[0], index[kept])
    return scipy.sparse.csr_array((shares.astype(np.float32), at), shape=(len(low), size))


def _slopes(edges: Floats, size: int) -> scipy.sparse.csr_array:
    """Return the cubic correction to the running sum of pixel values, at each fractional edge.

    It is zero at a pixel border, so a whole number of pixels gives their plain mean.
    """
    pixel, t = np.divmod(edges.round(6), 1)
    before, after = t * (1 - t) ** 2 / 2, -(t**2) * (1 - t) / 2
    gains = np.column_stack([before, -before - after, after]).astype(np.float32)
    index = (pixel.astype(np.int64)[:, None] + np.arange(-1, 2)).clip(0, size - 1)
    at = (np.arange(len(edges)).repeat(3), index.ravel())
    return scipy.sparse.csr_array((gains.ravel(), at), shape=(len(edges), size))
