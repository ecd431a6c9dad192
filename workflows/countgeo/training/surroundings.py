"""PET's second step for partial annotation: infer labels around the regions, to train on both."""

import math
from dataclasses import replace

import numpy as np
import shapely

from countgeo.counting.counter import Counter
from countgeo.counting.scoring import count_window
from countgeo.training.dataset import Dataset
from countgeo_pipeline.labels.area import LabelledArea

_WIDTH_PX = 96
"""The width of the ring around the regions in which labels are inferred, in working pixels."""


def surroundings(data: Dataset) -> list[LabelledArea]:
    """For each training scene, the unlabelled ring around its regions. It may be empty."""
    rings = []
    for item in data.training:
        width = _WIDTH_PX * math.sqrt(math.prod(data.scale.pixels_of(item.scene)))
        held_out = [
            block.region for block in data.validation if block.scene.name == item.scene.name
        ]
        around = item.region.buffer(width, join_style="mitre") & item.scene.frame
        rings.append(LabelledArea(item.scene, around - shapely.union_all([item.region, *held_out])))
    return rings


def with_inferred_labels(
    data: Dataset, rings: list[LabelledArea], counter: Counter
) -> list[LabelledArea]:
    """The training set, with each ring added and the model's points there as its dots."""
    widened = []
    for item, ring in zip(data.training, rings, strict=True):
        if ring.region.area >= 1:
            found = count_window(counter, ring.scene, ring.region)
            dots = np.vstack([item.dots, found.points.xy])
            item = replace(item, region=item.region | ring.region, dots=dots)
        widened.append(item)
    return widened
