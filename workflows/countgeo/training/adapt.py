"""The settings that follow from the data, so that a user need not choose them."""

import logging
import math
from dataclasses import replace

import msgspec
import numpy as np

from countgeo.errors import InputError
from countgeo.inputs.compatibility import MAX_ENLARGEMENT, grey_as_colour
from countgeo.inputs.units import Length
from countgeo.training.recipe import Training
from countgeo_models.card import Calibration
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.chunks import MAX_COUNTED_SIDE_PX
from countgeo_pipeline.labels.completeness import neighbour_distances
from countgeo_pipeline.labels.sizing import measure_sizes

_MIN_SPACING_PX = 12
"""Neighbouring objects must stay this far apart in working pixels, so that each has a query."""
_WORTH_RESAMPLING = 1.4
_MUCH_REDUCED = 3
"""The downsampling factor at which reading dominates, so a larger network costs little."""
_EXTRA_DETAIL = 1.7
"""Past `_MUCH_REDUCED`, objects may be kept this many times as large as `object_px`."""
_CROWDED_PX = 7.5
_CLOSEST_PERCENT = 3
_MAX_APART_PX = 10
_PLENTY_OF_OBJECTS = 10_000
_PLENTY_OF_IMAGES = 50
_FROZEN_FOR_COUNTS = 0.8
"""`frozen_share` for counts. With few regions in a batch, batch norm would hide their density."""

log = logging.getLogger("countgeo")


def check_consistent(labelled: list[LabelledArea]) -> tuple[list[LabelledArea], bool]:
    """Refuse images that differ in bands or units. Also returns whether grey and RGB are mixed."""
    takes_grey = {item.scene.bands.count for item in labelled} == {1, 3}
    if takes_grey:
        labelled = [replace(item, scene=grey_as_colour(item.scene)) for item in labelled]
    first = labelled[0].scene
    for scene in (item.scene for item in labelled):
        if scene.bands.count != first.bands.count:
            fault = f"has {first.bands.count} bands, and {scene.name} has {scene.bands.count}"
            fix = "Choose the same ones from each with --bands"
        elif bool(scene.bands.value_range) != bool(first.bands.value_range):
            fault = f"holds {first.bands.dtype} values, and {scene.name} {scene.bands.dtype}"
            fix = "Save them alike"
        elif bool(scene.pixel_m) != bool(first.pixel_m):
            fault = f"and {scene.name} do not both have a known resolution"
            fix = "Pass --resolution with the size, in metres, of the pixels that lack one"
        else:
            continue
        raise InputError(f"{first.name} {fault}. {fix}.")
    return labelled, takes_grey


def choose_scale(labelled: list[LabelledArea], training: Training, given: str | None) -> Scale:
    """The coarsest resolution that still shows the objects well, never finer than the images."""
    native = _native_scale(labelled)
    if given:
        length = Length.parse(given, "--working-resolution")
        if length.in_metres and not native.in_metres:
            raise InputError("--working-resolution is in metres, so the images need --resolution.")
        return Scale(length.size * (1 if length.in_metres else native.size), native.in_metres)
    if not training.object_px:
        return native
    sizes = measure_sizes(labelled, native)
    if labelled[0].total is not None:
        log.info("Counts do not show how large the objects are. Check the working resolution.")
        room = sizes.spacing_px / training.object_px
        return Scale(native.size * _reduction_for_counts(labelled, native, room), native.in_metres)
    if not sizes.object_px:
        log.info("The size of the objects is not clear from the dots. Images are not reduced.")
        return native
    apart = f", and {sizes.spacing_px:.0f} px apart" if sizes.spacing_px < np.inf else ""
    log.info("Objects are about %.0f px across%s.", sizes.object_px, apart)
    reduction = min(sizes.object_px / training.object_px, sizes.spacing_px / _MIN_SPACING_PX)
    if reduction > _MUCH_REDUCED:
        reduction = max(reduction / _EXTRA_DETAIL, _MUCH_REDUCED)
    # Reading is several times quicker where the reduction is a whole number.
    reduction = 1 if reduction < _WORTH_RESAMPLING else 1.5 if reduction < 1.7 else round(reduction)
    return Scale(native.size * reduction, native.in_metres)


def _reduction_for_counts(labelled: list[LabelledArea], native: Scale, room: float) -> int:
    """A downsampling factor of about `room`, and enough for every region to fit in one patch."""
    widest_px = max(
        max(np.array(Box.around(*item.region.bounds).shape[::-1]) / native.pixels_of(item.scene))
        for item in labelled
    )
    return max(round(min(room, _MUCH_REDUCED)), math.ceil(widest_px / (MAX_COUNTED_SIDE_PX - 2)))


def is_much_reduced(labelled: list[LabelledArea], scale: Scale) -> bool:
    """Whether so few pixels are left that a larger network costs inference little."""
    return scale.size / _native_scale(labelled).size > _MUCH_REDUCED - 0.01


def is_crowded(labelled: list[LabelledArea], scale: Scale) -> bool:
    """Whether many objects stand too close for the teacher's tokens to tell them apart."""
    return bool(np.percentile(_spacings_px(labelled, scale), 25) < _CROWDED_PX)


def _spacings_px(labelled: list[LabelledArea], scale: Scale) -> Floats:
    """Each dot's distance from its nearest neighbour. There is always one, however far."""
    distances = [neighbour_distances(a.dots / scale.pixels_of(a.scene)) for a in labelled]
    return np.concatenate([[1e6], *distances])


def enlarged_for_tokens(labelled: list[LabelledArea], scale: Scale) -> Scale:
    """The resolution for the `dinov2` trunk, whose tokens are twice as wide as the heads' cells."""
    coarsest_m = max(max(area.scene.pixel_m or [0]) for area in labelled) if scale.in_metres else 0
    return replace(scale, size=max(scale.size / 2, 1.01 * coarsest_m / MAX_ENLARGEMENT))


def duplicate_rule(labelled: list[LabelledArea], training: Training, scale: Scale) -> Calibration:
    """How duplicate points are found: by default, as those closer than nearly all labels stand."""
    apart_px = training.apart_px
    if apart_px == "auto":
        closest = np.percentile(_spacings_px(labelled, scale), _CLOSEST_PERCENT)
        # Merging must gather all the weak points of an object, and those scatter more widely.
        reach = 1.5 if training.merge_duplicates else 1
        apart_px = round(min(float(closest), _MAX_APART_PX) * reach, 1)
    return Calibration(
        apart_px=apart_px, dense_apart_px=apart_px, merge_duplicates=training.merge_duplicates
    )


def _native_scale(labelled: list[LabelledArea]) -> Scale:
    sizes_m = sorted(item.scene.resolution_m or 0 for item in labelled)
    return Scale(float(f"{sizes_m[len(sizes_m) // 2]:.9g}") or 1, in_metres=bool(sizes_m[0]))


def resolve_auto(training: Training, labelled: list[LabelledArea], block_px: int) -> Training:
    """Resolve `auto`, and fit the patch to the network's windows.

    Turning patches helps when labels are few. With many, from many images, it only hides what the
    images have in common, such as the direction of shadows, or which way up a person stands.
    """
    turns = training.turns
    if turns == "auto":
        images = len({item.scene.name for item in labelled})
        objects = sum(len(item.dots) for item in labelled)
        turns = (
            "upright" if images >= _PLENTY_OF_IMAGES and objects >= _PLENTY_OF_OBJECTS else "any"
        )
    patch_px = training.patch_px + -training.patch_px % block_px
    frozen = max(training.frozen_share, 0 if labelled[0].total is None else _FROZEN_FOR_COUNTS)
    return msgspec.structs.replace(training, turns=turns, patch_px=patch_px, frozen_share=frozen)
