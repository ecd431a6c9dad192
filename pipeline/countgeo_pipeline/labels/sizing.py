"""How large the labelled objects are, and how close together, from dots alone if need be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.window import read_mosaic
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.completeness import neighbour_distances

_SAMPLE_SCENES = 24
_SAMPLE_DOTS = 480
_RINGS = 24
_BOX_PER_APPARENT = 1.25
"""Where boxes are known too, of wheat, cars and trees, they are about this much the larger."""


@dataclass(frozen=True)
class Sizes:
    """In pixels of the scale that they were measured at."""

    object_px: float
    """0 where it cannot be told."""
    spacing_px: float
    """The median distance from an object to its nearest neighbour."""


def measure_sizes(labelled: Sequence[LabelledArea], scale: Scale) -> Sizes:
    occupied = [item for item in labelled if item.count]
    per_px = [math.sqrt(math.prod(scale.pixels_of(item.scene))) for item in occupied]
    pairs = list(zip(occupied, per_px, strict=True))
    if occupied[0].total is not None:
        # Scattered at random, objects stand half the side of their share of the ground apart.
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
    """Stack the pictures around the dots: an object ends where they stop agreeing with each other.

    Near the dot, the stack's mean differs from the ground's, or, for objects of many colours, its
    spread does. The size is the diameter at which that contrast has fallen to a quarter.
    It is 0 where the dots are too few for any contrast to stand out.
    """
    step = max(1.5 * spacing_px / _RINGS, 1)
    pictures = _pictures(labelled, Scale(scale.size * step, scale.in_metres))
    ring = np.hypot(*np.mgrid[-_RINGS : _RINGS + 1, -_RINGS : _RINGS + 1]).round().astype(int)
    planes = np.ma.concatenate([pictures.mean(axis=0), pictures.std(axis=0)])
    profiles = np.ma.stack([planes[:, ring == radius].mean(axis=1) for radius in range(_RINGS)])
    contrast = np.linalg.norm((profiles - profiles[_RINGS // 2 :].mean(axis=0)).filled(0), axis=1)
    noise = np.linalg.norm(planes[:, ring >= _RINGS // 2].std(axis=1).filled(0))
    peak = int(contrast[: _RINGS // 2].argmax())
    if contrast[peak] <= 2 * noise:
        return 0
    edge = peak + int(np.append(contrast[peak:] <= contrast[peak] / 4, True).argmax())
    size_px = 2 * step * (edge - 0.5)
    if edge <= _RINGS // 4 and step > 1:  # Too few rings to tell. Look closer.
        return _apparent_size(labelled, scale, size_px)
    return size_px


def _pictures(labelled: list[LabelledArea], scale: Scale) -> np.ma.MaskedArray:
    """(dots, bands, side, side), each scene's brought to a mean of 0 and a spread of 1."""
    chosen = labelled[:: math.ceil(len(labelled) / _SAMPLE_SCENES)]
    stacks = []
    for item in chosen:
        grid = Grid.of(item.scene, scale)
        dots = item.dots[np.argsort(item.dots[:, 1])]  # Top down, the order in which PNGs decode.
        dots = dots[:: math.ceil(len(dots) * len(chosen) / _SAMPLE_DOTS)]
        centres = np.floor(grid.from_scene(dots, item.scene)).astype(int).tolist()
        boxes = [Box(col, row, col + 1, row + 1).grown(_RINGS) for col, row in centres]
        windows = [read_mosaic([item.scene], grid, box) for box in boxes]
        stack = np.ma.masked_invalid([np.where(c.valid, c.pixels, np.nan) for c in windows])
        stack -= stack.mean((0, 2, 3), keepdims=True)
        stacks.append(stack / (stack.std((0, 2, 3), keepdims=True) + 1e-9))
    return np.ma.MaskedArray(np.ma.concatenate(stacks))
