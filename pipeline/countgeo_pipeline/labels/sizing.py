"""Measuring the size and spacing of the labelled objects, from boxes or from dots alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.window import read_mosaic
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.completeness import neighbour_distances

_SAMPLE_SCENES = 24
_SAMPLE_DOTS = 480
_RINGS = 24
_REACH = 17
"""How far from a crop's centre a gap is looked for. It is just over one spacing."""
_BOX_PER_APPARENT = 1.25
"""On wheat, cars and trees, labelled boxes are about this many times the apparent size."""


@dataclass(frozen=True)
class Sizes:
    """Both lengths are in pixels of the scale that was given to `measure_sizes`."""

    object_px: float
    """The typical side of an object, or 0 if it could not be measured."""
    spacing_px: float
    """The median distance from an object to its nearest neighbour."""


def measure_sizes(labelled: Sequence[LabelledArea], scale: Scale) -> Sizes:
    occupied = [item for item in labelled if item.count]
    per_px = [math.sqrt(math.prod(scale.pixels_of(item.scene))) for item in occupied]
    pairs = list(zip(occupied, per_px, strict=True))
    if occupied[0].total is not None:
        # For objects scattered at random, the spacing is about sqrt(area per object) / 2.
        apart_px = np.median([math.sqrt(i.region.area / i.count) / 2 / px for i, px in pairs])
        return Sizes(0, float(apart_px))

    spacings = np.concatenate([neighbour_distances(item.dots) / px for item, px in pairs])
    spacing_px = float(np.median(spacings)) if len(spacings) else math.inf
    boxes = [item.size_px / px for item, px in pairs if item.size_px]
    if boxes:
        return Sizes(float(np.median(boxes)), spacing_px)
    apparent_px = _apparent_size(occupied, scale, min(spacing_px, 128))
    return Sizes(min(apparent_px, spacing_px) * _BOX_PER_APPARENT, spacing_px)


def _apparent_size(labelled: list[LabelledArea], scale: Scale, spacing_px: float) -> float:
    """Estimate the objects' diameter from a stack of crops that are centred on the dots.

    Near the centre, the stack's mean or standard deviation differs from the background's. The
    result is the diameter at which that contrast falls to a quarter, or 0 if it is lost in noise.
    """
    step = max(1.5 * spacing_px / _RINGS, 1)
    crops, backgrounds = _crops(labelled, Scale(scale.size * step, scale.in_metres))
    ring = np.hypot(*np.mgrid[-_RINGS : _RINGS + 1, -_RINGS : _RINGS + 1]).round().astype(int)
    planes = np.ma.concatenate(
        [crops.mean(axis=0) - backgrounds.mean(axis=0), crops.std(axis=0) - backgrounds.std(axis=0)]
    )
    profiles = np.ma.stack([planes[:, ring == radius].mean(axis=1) for radius in range(_RINGS)])
    contrast = np.linalg.norm((profiles - profiles[_RINGS // 2 :].mean(axis=0)).filled(0), axis=1)
    noise = np.linalg.norm(planes[:, ring >= _RINGS // 2].std(axis=1).filled(0))
    peak = int(contrast[: _RINGS // 2].argmax())
    if contrast[peak] <= 2 * noise:
        return 0
    edge = peak + int(np.append(contrast[peak:] <= contrast[peak] / 4, True).argmax())
    size_px = 2 * step * (edge - 0.5)
    if edge <= _RINGS // 4 and step > 1:  # Too few rings: measure again at a finer scale.
        return _apparent_size(labelled, scale, size_px)
    return size_px


def _crops(
    labelled: list[LabelledArea], scale: Scale
) -> tuple[np.ma.MaskedArray, np.ma.MaskedArray]:
    """Crops around a sample of the dots, standardised per scene, and their backgrounds.

    Both are (dots, bands, side, side).
    """
    chosen = labelled[:: math.ceil(len(labelled) / _SAMPLE_SCENES)]
    stacks, backgrounds = [], []
    for item in chosen:
        grid = Grid.of(item.scene, scale)
        dots = item.dots[np.argsort(item.dots[:, 1])]  # Top down, the order in which PNGs decode.
        dots = grid.from_scene(dots, item.scene)
        sample = dots[:: math.ceil(len(dots) * len(chosen) / _SAMPLE_DOTS)]
        centres = np.floor(sample).astype(int).tolist()
        boxes = [Box(col, row, col + 1, row + 1).grown(_RINGS) for col, row in centres]
        windows = [read_mosaic([item.scene], grid, box) for box in boxes]
        stack = np.ma.masked_invalid([np.where(c.valid, c.pixels, np.nan) for c in windows])
        stack -= stack.mean((0, 2, 3), keepdims=True)
        stacks.append(stack / (stack.std((0, 2, 3), keepdims=True) + 1e-9))
        backgrounds += _backgrounds(stacks[-1], sample, dots)
    return np.ma.MaskedArray(np.ma.concatenate(stacks)), np.ma.stack(backgrounds)


def _backgrounds(
    crops: np.ma.MaskedArray, centres: Floats, dots: Floats
) -> list[np.ma.MaskedArray]:
    """Each crop as it would look without its objects.

    Objects in a row share a stripe, such as a furrow or a lane, which would pass for part of each.
    So the row, which runs towards the nearest neighbour, is cut across where it is furthest from
    any dot, and that section is repeated along it. Where there is no row, it is plain background.
    """
    from scipy.spatial import KDTree

    tree, steps = KDTree(dots), np.arange(-_REACH, _REACH + 1)
    offsets = np.dstack(np.meshgrid(*[np.arange(-_RINGS, _RINGS + 1)] * 2))
    backgrounds = []
    for crop, centre in zip(crops, centres, strict=True):
        dx, dy = dots[tree.query(centre, k=[min(2, len(dots))])[1][0]] - centre
        angle = math.atan2(dy, dx)
        along = np.array([math.cos(angle), math.sin(angle)])
        across = np.array([-along[1], along[0]])
        gap = steps[tree.query(centre + steps[:, None] * along)[0].argmax()] * along
        source = (gap + (offsets @ across)[..., None] * across).round().astype(int) + _RINGS
        cols, rows = source.clip(0, 2 * _RINGS).transpose(2, 0, 1)
        backgrounds.append(crop[:, rows, cols])
    return backgrounds
