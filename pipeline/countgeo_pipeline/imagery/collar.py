"""Finding a collar: the black or white fill around a map's imagery, where no mask marks it.

A scene is divided into cells of 8 x 8 pixels, and a cell that holds only a fill value is blank.
A connected region of blank cells is a collar if it opens onto the outside of the scene, as
`Collar._trace` defines. Any other is imagery, such as a white roof or a deep shadow. So is all
of a fill value that has objects scattered over it, such as the black of a night image.

The answer belongs to the whole region, so it is the same in every window. A region is followed
beyond the window only as far as it takes to decide, and a window with no blank cell costs no reads.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from xml.etree import ElementTree

import numpy as np
import scipy  # It loads `ndimage` on first use, which a scene with no blank cell is spared.
import shapely

from countgeo_pipeline.arrays import Ints, Mask, Pixels
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.bands import Bands
from countgeo_pipeline.imagery.handles import open_raster
from countgeo_pipeline.imagery.scene import Scene

_CELL_PX = 8
_BLOCK_PX = 256
"""A region is followed through blocks of this side."""
_REACH_PX = 16
"""A collar also takes in the fill pixels that are joined to its cells within this distance."""
_MAX_NOISE, _MEAN_NOISE = 12, 4.5
"""How far the pixels of a blank 8-bit cell may be from the fill, to allow for JPEG noise."""
_MIN_GAP_PX = 240**2
"""An area of exact zeros this large is a missing tile, wherever it lies."""
_SAMPLES, _MIN_OBJECTS = 5, 4
"""The blocks sampled along each side of a scene, and the objects that make a fill a background."""
_NEIGHBOURS = np.ones((3, 3), dtype=bool)

_Line = tuple[slice | int, slice | int]
_SIDES: tuple[_Line, ...] = np.s_[:, 0], np.s_[0, :], np.s_[:, -1], np.s_[-1, :]
_STEPS = (-1, 0), (0, -1), (1, 0), (0, 1)
"""The left, top, right and bottom of an array, and the step to the block on each of those sides."""

Read = Callable[[Box], tuple[Pixels, Mask]]
"""It returns the unscaled pixels in a box of the scene, and which ones the file marks as valid."""
_Part = tuple[Box, int]
"""The part of a region that lies in one block: the block, and the part's label in it."""


@dataclass(frozen=True)
class _Regions:
    """The regions of blank cells in a box. Each array but `labels` is indexed by label."""

    labels: Ints
    """For each cell, the label of its region from 1, or 0 if it is not blank."""
    area_px: Ints
    zeros_px: Ints
    """The area that is exactly 0 in every band."""
    contact_px: Ints
    """The length of the border with marked no-data, or with the edge of the scene."""
    sides: Ints
    """A bit for each side of the scene that the region touches."""


class Collar:
    """The collar of one fill value in one scene. It remembers the regions that it has traced."""

    def __init__(self, scene: Scene, fill: float, read: Read) -> None:
        self._scene, self._fill, self._read = scene, fill, read
        self._frame = Box(0, 0, scene.width, scene.height)
        self._tolerance = _MAX_NOISE if scene.bands.dtype == "uint8" else 0
        self._is_collar: dict[_Part, bool] = {}
        self._block = lru_cache(maxsize=1024)(self._read_block)

    def find(self, box: Box, pixels: Pixels, valid: Mask) -> Mask | None:
        """Return the collar's pixels in a box from `with_margin`, or None if there are none.

        The result is incomplete in the margin.
        """
        cells, edges = self._collar_cells(box, pixels, valid), self._edge_runs(box, pixels, valid)
        if not (edges or cells.any()) or self._is_background:
            return None
        seeds = cells.repeat(_CELL_PX, 0).repeat(_CELL_PX, 1)[: box.shape[0], : box.shape[1]]
        for line, in_run in edges:
            seeds[line] |= in_run
        if seeds.all():
            return seeds
        is_fill = valid & (self._distance(pixels) <= self._tolerance)
        return _grown(seeds, is_fill)

    def _collar_cells(self, box: Box, pixels: Pixels, valid: Mask) -> Mask:
        blank, zero = self._blank_cells(pixels, valid)
        if not blank.any():
            return blank
        # A small region that is surrounded by imagery needs no tracing.
        regions = self._regions(box, box, blank, zero, valid)
        may_be = (regions.contact_px > 0) | (regions.zeros_px >= _MIN_GAP_PX) | self._is_vrt
        may_be[regions.labels[[0, -1]]] = may_be[regions.labels[:, [0, -1]]] = True
        # Any one cell of a region gives the answer for all of it.
        labels, firsts = np.unique(regions.labels, return_index=True)
        for label, first in zip(labels, firsts, strict=True):
            if label and may_be[label]:
                row, col = (_CELL_PX * n for n in divmod(int(first), blank.shape[1]))
                cell = Box(box.left + col, box.top + row, box.left + col + 1, box.top + row + 1)
                (block,) = cell.tiles(_BLOCK_PX)
                part = self._block(block).labels[_cells_of(cell, block)].item()
                may_be[label] = self._trace(block, part)
        return np.asarray(blank & may_be[regions.labels])

    def _trace(self, block: Box, label: int) -> bool:
        """Return whether a region is a collar, following it from block to block.

        Each test that passes for a part of the region passes for all of it, so neither the starting
        block nor the order matters.
        """
        # A roof that the scene's edge cuts through is smaller than this.
        wide_px = np.clip(min(self._frame.shape) / 4, 128, 1024)
        queue, seen = [(0, block, label)], {(block, label)}
        area_px = zeros_px = contact_px = sides = 0
        is_collar = False
        while queue and not is_collar:
            _, block, label = heapq.heappop(queue)
            if (block, label) in self._is_collar:
                is_collar = self._is_collar[block, label]
                break
            regions = self._block(block)
            area_px += int(regions.area_px[label])
            zeros_px += int(regions.zeros_px[label])
            contact_px += int(regions.contact_px[label])
            sides |= int(regions.sides[label])
            is_collar = bool(
                sides.bit_count() > 1
                or contact_px >= wide_px
                or (contact_px and area_px >= wide_px**2)
                or zeros_px >= _MIN_GAP_PX
                or (sides and self._fills_a_corner)
                or (self._is_vrt and self._is_between_sources(block, regions.labels == label))
            )
            for part in () if is_collar else set(self._joined_parts(block, label)) - seen:
                seen.add(part)
                heapq.heappush(queue, (self._distance_to_edge(part[0]), *part))
        self._is_collar.update(dict.fromkeys(seen, is_collar))
        return is_collar

    def _joined_parts(self, block: Box, label: int) -> Iterator[_Part]:
        labels = self._block(block).labels
        for ours, theirs, step in zip(_SIDES, np.roll(range(4), 2), _STEPS, strict=True):
            at_side = labels[ours] == label
            beside = Box(*np.add(block, np.tile(step, 2) * _BLOCK_PX).tolist())
            if at_side.any() and (beside & self._frame).area:
                joined = self._block(beside).labels[_SIDES[theirs]][at_side]
                yield from ((beside, int(other)) for other in np.unique(joined) if other)

    def _distance_to_edge(self, block: Box) -> int:
        """Order the search. In a striped file, blocks in the same rows are the cheapest to read."""
        across = min(block.left, self._scene.width - block.right)
        down = min(block.top, self._scene.height - block.bottom)
        return across if self._scene.striped else min(across, down)

    def _read_block(self, block: Box) -> _Regions:
        around = block.grown(_CELL_PX) & self._frame  # To see no-data in the next cell.
        pixels, valid = self._read(around)
        blank, zero = self._blank_cells(pixels, valid)
        return self._regions(block & self._frame, around, blank, zero, valid)

    def _regions(self, box: Box, around: Box, blank: Mask, zero: Mask, valid: Mask) -> _Regions:
        """Label the regions in `box`, given arrays that cover `around`."""
        inside = _cells_of(box, around)
        labels, count = scipy.ndimage.label(blank[inside])
        contact = scipy.ndimage.binary_dilation(~valid[::_CELL_PX, ::_CELL_PX])[inside]
        sides = np.zeros(count + 1, dtype=np.uint8)
        for bit, line in self._scene_edges(box):
            sides[labels[line]] |= 1 << bit
            contact[line] = True
        area, zeros, contacts = (
            np.bincount(labels[where], minlength=count + 1)
            for where in (labels > 0, zero[inside], contact)
        )
        cell_px = _CELL_PX**2
        return _Regions(labels, area * cell_px, zeros * cell_px, contacts * _CELL_PX, sides)

    def _blank_cells(self, pixels: Pixels, valid: Mask) -> tuple[Mask, Mask]:
        """Return which cells are blank, and which of those are exactly 0."""
        first = np.s_[..., ::_CELL_PX, ::_CELL_PX]
        blank = self._may_be_fill(pixels[0][first])  # This alone rules out nearly every cell.
        if blank.any():
            blank &= valid[first] & (self._distance(pixels[first]) <= self._tolerance)
        if not blank.any():
            return blank, blank
        distances = _cell_maxima(self._distance(pixels) * valid)
        blank &= distances <= self._tolerance
        if (noisy := blank & (distances > 0)).any():
            within = np.divmod(np.arange(_CELL_PX**2), _CELL_PX)
            rows, cols = (
                np.minimum(cells[:, None] * _CELL_PX + offsets, side - 1)
                for cells, offsets, side in zip(np.nonzero(noisy), within, valid.shape, strict=True)
            )
            values = pixels[:, rows, cols]
            blank[noisy] = self._is_blank(np.where(valid[rows, cols], values, values[:, :, :1]))
        return blank, blank & (distances == 0) & (self._fill == 0)

    def _edge_runs(self, box: Box, pixels: Pixels, valid: Mask) -> list[tuple[_Line, Mask]]:
        """Find runs of fill along the scene's edges, for a collar that is thinner than a cell."""
        runs = []
        for _, line in self._scene_edges(box):
            length = len(valid[line])
            whole = length - length % _CELL_PX
            values = pixels[:, *line][:, :whole].reshape(len(pixels), -1, _CELL_PX)
            if not self._may_be_fill(values[0, :, 0]).any():
                continue
            is_run = self._is_blank(values) & valid[line][:whole].reshape(-1, _CELL_PX).all(axis=1)
            if is_run.any() and self._fills_a_corner:
                runs.append((line, np.pad(is_run.repeat(_CELL_PX), (0, length - whole))))
        return runs

    def _scene_edges(self, box: Box) -> list[tuple[int, _Line]]:
        return [(side, _SIDES[side]) for side in range(4) if box[side] == self._frame[side]]

    @cached_property
    def _is_background(self) -> bool:
        """Whether the fill surrounds objects in most of the sampled blocks that hold both.

        Snow, a night sky and the bare soil of a height raster do that. A collar holds no objects.
        """
        rows, cols = (
            np.unique(((np.arange(_SAMPLES) + 0.5) * side / _SAMPLES).astype(int) // _BLOCK_PX)
            for side in self._frame.shape
        )
        islands = []
        for row, col in product((rows * _BLOCK_PX).tolist(), (cols * _BLOCK_PX).tolist()):
            blank = self._block(Box(col, row, col + _BLOCK_PX, row + _BLOCK_PX)).labels > 0
            if blank.any() and not blank.all():
                # The padding joins all that touches the block's edge into one region.
                _, count = scipy.ndimage.label(np.pad(~blank, 1, constant_values=True), _NEIGHBOURS)
                islands.append(count - 1)
        return sum(islands) >= _MIN_OBJECTS and 2 * islands.count(0) < len(islands)

    @cached_property
    def _fills_a_corner(self) -> bool:
        """Whether the fill runs along an edge from a corner, as nearly every collar does."""
        _, _, width, height = self._frame
        for col in (0, width):
            for row in (0, height):
                box = Box(col, row, col, row).grown(_REACH_PX) & self._frame
                pixels, valid = self._read(box)
                for line in (_SIDES[2 if col else 0], _SIDES[3 if row else 1]):
                    if valid[line].all() and self._is_blank(pixels[:, *line][:, None])[0]:
                        return True
        return False

    @property
    def _is_vrt(self) -> bool:
        return self._scene.name.lower().endswith(".vrt")

    def _is_between_sources(self, block: Box, cells: Mask) -> bool:
        rows, cols = np.nonzero(cells)
        xy = block.corner + np.column_stack([cols, rows]) * _CELL_PX + 0.5
        covered = self._sources.query(shapely.points(xy))[0]
        return len(self._sources) > 0 and len(np.unique(covered)) < len(xy)

    @cached_property
    def _sources(self) -> shapely.STRtree:
        """The rectangles that a VRT's sources fill. It is empty if the VRT does not give them."""
        scene = self._scene
        with open_raster(scene.source, scene.name, scene.version) as dataset:
            sources = dataset.tags(scene.bands.indexes[0], ns="vrt_sources").values()
        boxes = []
        for source in sources:
            if (rectangle := ElementTree.fromstring(source).find("DstRect")) is None:
                return shapely.STRtree([])
            x, y, w, h = (float(rectangle.attrib[k]) for k in ("xOff", "yOff", "xSize", "ySize"))
            boxes.append(shapely.box(x, y, x + w, y + h))
        return shapely.STRtree(boxes)

    def _is_blank(self, groups: Pixels) -> Mask:
        """Return which of the (bands, groups, pixels) hold only the fill."""
        is_blank = np.asarray(self._distance(groups).max(axis=1) <= self._tolerance)
        if self._tolerance:
            is_blank &= np.abs(groups[:3].mean(axis=(0, 2)) - self._fill) <= _MEAN_NOISE
        return is_blank

    def _may_be_fill(self, values: Pixels) -> Mask:
        low, high = self._fill - self._tolerance, self._fill + self._tolerance
        return np.asarray((values >= low) & (values <= high))

    def _distance(self, pixels: Pixels) -> Pixels:
        """Return how far each pixel is from the fill. Bands after the third may also be 0."""
        if not self._tolerance:
            differs = pixels != self._fill
            differs[3:] &= pixels[3:] != 0
            return np.asarray(differs.any(axis=0))
        distances = pixels ^ np.uint8(self._fill)  # The fill is 0 or 255.
        np.minimum(distances[3:], pixels[3:], out=distances[3:])
        return np.asarray(distances.max(axis=0))


def fill_values(scene: Scene) -> list[float]:
    """Return the stored values that a collar of this scene could have."""
    bands = scene.bands
    if not scene.is_map or _zero_is_measured(bands):
        return []  # In a photograph, white at the edge is the sky.
    if bands.palette or bands.dtype == "uint8":
        return [0, 255]
    white = bands.value_range[1] if bands.value_range else 0
    if "int" not in bands.dtype:
        return sorted({0, white})
    largest = np.iinfo(bands.dtype).max
    return sorted({0, min(max(round(white), 0), largest), largest})


def with_margin(scene: Scene, box: Box) -> Box:
    """Return the box that must be read to find the collar in `box`."""
    return box.grown(_REACH_PX).snapped(_CELL_PX) & Box(0, 0, scene.width, scene.height)


def _zero_is_measured(bands: Bands) -> bool:
    """Return True for a raster such as canopy height, where bare soil is 0 and is not fill."""
    is_signed = not bands.dtype.startswith("uint")
    return is_signed and len(set(bands.indexes)) == 1 and bands.nodata is not None


def _cell_maxima(values: Pixels) -> Pixels:
    for _ in range(2):  # NumPy reduces across rows much faster than along them.
        padded = np.pad(values, [(0, -len(values) % _CELL_PX), (0, 0)])
        values = padded.reshape(-1, _CELL_PX, values.shape[1]).max(axis=1).T
    return values


def _grown(seeds: Mask, allowed: Mask) -> Mask:
    """Dilate `seeds` by `_REACH_PX` through allowed pixels. Unlike SciPy, visit only those."""
    grown, is_open = np.pad(seeds, 1), np.pad(allowed & ~seeds, 1).ravel()
    steps = (np.arange(-1, 2)[:, None] * grown.shape[1] + np.arange(-1, 2)).ravel()
    front = np.flatnonzero(is_open)
    front = front[np.any([grown.take(front + step) for step in steps], axis=0)]
    for _ in range(_REACH_PX):
        grown.flat[front], is_open[front] = True, False
        beside = (front[:, None] + steps).ravel()
        front = np.unique(beside[is_open[beside]])
    return grown[1:-1, 1:-1]


def _cells_of(box: Box, outer: Box) -> tuple[slice, slice]:
    rows, cols = box.snapped(_CELL_PX).within(outer)
    return (
        slice(rows.start // _CELL_PX, rows.stop // _CELL_PX),
        slice(cols.start // _CELL_PX, cols.stop // _CELL_PX),
    )
