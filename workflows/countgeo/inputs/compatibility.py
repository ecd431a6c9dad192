"""Checks that a scene's bands, values and resolution suit a model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from countgeo.errors import InputError
from countgeo.inputs.band_check import find_misfits, learned_eight_bits
from countgeo_models.card import Imagery
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.imagery.bands import FULL_SCALE
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.reader import PLAUSIBLE, sample_values
from countgeo_pipeline.imagery.scene import Scene

MAX_ENLARGEMENT = 3
MAX_REDUCTION = 200
_MIN_RATIO = 0.9
"""At this fraction of its training brightness, the bundled model counts 3% low."""
_MIN_RATIO_IN_SAME_RANGE = 0.7
_DIM_MODEL = 64
"""A model whose images were no brighter than this learned from a part of their range."""
_GIVE_RANGE = "Pass --value-range with its values of black and white, such as 0 4095 for 12 bits."


def working_scale(imagery: Imagery, scenes: list[Scene], resolution_m: float | None) -> Scale:
    """Return the working resolution. `resolution_m` is for scenes or a model that lack one."""
    mapped = next((scene for scene in scenes if scene.crs), None)
    if imagery.in_metres or not mapped:
        return Scale(imagery.pixel_size, imagery.in_metres)
    if resolution_m is None:
        raise InputError(
            f"{mapped.name} has pixels of {mapped.resolution_m:.3g} m, and the model was trained "
            "on images of unknown resolution. Pass --resolution with the size of their pixels in "
            "metres."
        )
    return Scale(imagery.pixel_size * resolution_m, in_metres=True)


def prepare_scene(scene: Scene, imagery: Imagery, scale: Scale) -> Scene:
    """Return the scene with the bands and range that the model needs, or raise a `SceneError`."""
    check_resolution(scene, scale)
    if imagery.takes_grey:
        scene = grey_as_colour(scene)
    if not imagery.scaled and not scene.bands.range_is_stated:  # Trained on raw values.
        scene = _with_bands(scene, value_range=None)
    if imagery.scaled and scene.bands.value_range is None:
        dtype = scene.bands.dtype
        raise SceneError(scene.name, f"holds {dtype} values of unknown range. {_GIVE_RANGE}")
    if scene.bands.count == imagery.bands or (imagery.takes_rgb and scene.bands.count == 3):
        scene = _without_misfits(scene, imagery)
    if imagery.takes_rgb and scene.bands.count == 3:
        scene = as_rgb(scene, imagery.bands)
    if scene.bands.count > imagery.bands and not sample_values(scene, windows=1).size:
        # A tile with no imagery cannot show that its extra bands are blank, and counts nothing.
        scene = _with_bands(scene, indexes=scene.bands.indexes[: imagery.bands])
    _check_bands(scene, imagery)
    _check_values(scene, imagery)
    return scene


def check_training_scenes(scenes: Collection[Scene], imagery: Imagery, scale: Scale) -> None:
    """Refuse now what `infer` would refuse later, or would read without a band that is learned."""
    reduced = [s for s in scenes if prepare_scene(s, imagery, scale).bands.notes != s.bands.notes]
    if len(reduced) > len(scenes) / 2:
        first = min(reduced, key=lambda scene: scene.name)
        indexes = first.bands.indexes
        raise SceneError(
            first.name,
            "has a band that does not look like the others, and may be a height or an index. Pass "
            f"--bands {_listed(indexes[:3])} to leave it out, or --bands {_listed(indexes)} to "
            "both train and infer to use it.",
        )


def as_rgb(scene: Scene, bands: int) -> Scene:
    """Return the scene as a model of this many bands reads its RGB: with green for the rest."""
    rgb = scene.bands.indexes[:3]
    return _with_bands(scene, indexes=rgb + rgb[1:2] * (bands - 3), statistics=None)


def is_read_as_rgb(scene: Scene) -> bool:
    """Return whether green stands in for all of a prepared scene's bands after the third."""
    indexes = scene.bands.indexes
    return len(indexes) > 3 and set(indexes[3:]) == {indexes[1]}


def grey_as_colour(scene: Scene) -> Scene:
    return _with_bands(scene, indexes=scene.bands.indexes * 3) if scene.bands.count == 1 else scene


def check_resolution(scene: Scene, scale: Scale) -> None:
    if not scale.in_metres:
        return
    if scene.resolution_m is None:
        raise SceneError(
            scene.name,
            f"has no CRS, so its resolution is unknown, and the model works at {scale}. Pass "
            "--resolution with the size of a pixel in metres, or --scene-crs if it has a world "
            "file.",
        )
    ratios = scale.pixels_of(scene)
    if min(ratios) < 1 / MAX_ENLARGEMENT or max(ratios) > MAX_REDUCTION:
        fault = "too coarse to show the objects" if min(ratios) < 1 else "implausibly fine"
        raise SceneError(
            scene.name,
            f"has a resolution of {scene.resolution_m:,.6g} m, and the model works at {scale}: "
            f"that is {fault}. Check its CRS, or train a model at its resolution.",
        )


def check_range(scene: Scene) -> None:
    """Refuse a scene whose values lie far above the range that it is said to have."""
    if not scene.bands.value_range or _is_eight_bit(scene):
        return
    values = sample_values(scene, windows=5)
    if values.size and (bright := float(np.percentile(values, 99))) > PLAUSIBLE[1]:
        black, white = scene.bands.value_range
        raise SceneError(
            scene.name,
            f"has values near {_as_stored(bright, scene):.6g}, far above the range {black:g} to "
            f"{white:g}. {_GIVE_RANGE}",
        )


def _with_bands(scene: Scene, **changes: Any) -> Scene:
    return replace(scene, bands=replace(scene.bands, **changes))


def _without_misfits(scene: Scene, imagery: Imagery) -> Scene:
    """Fall back to RGB if a band is not what the model learned, or refuse if the model cannot."""
    if not (misfits := find_misfits(scene, imagery)):
        return scene
    indexes = scene.bands.indexes
    notes = [f"band {indexes[at]} is unlike the model's band {at + 1}" for at in misfits]
    if not imagery.takes_rgb or min(misfits) < 3:
        raise SceneError(
            scene.name,
            f"does not suit the model: {', and '.join(notes)}. Say which band stands for each of "
            f"the model's with --bands. To read them as they are, pass --bands {_listed(indexes)}.",
        )
    return _with_bands(scene, indexes=indexes[:3], notes=(*scene.bands.notes, *notes))


def _listed(indexes: Sequence[int]) -> str:
    return ",".join(map(str, indexes))


def _check_bands(scene: Scene, imagery: Imagery) -> None:
    bands = scene.bands
    if bands.count == imagery.bands:
        return
    maybe_data = [bands.alpha] if bands.alpha and bands.alpha_is_assumed else []
    offered = [*bands.indexes, *maybe_data, *bands.indexes[-1:] * imagery.bands]
    besides = f" besides its alpha, band {bands.alpha}" if bands.alpha else ""
    if bands.notes and not bands.alpha:
        besides = f" of imagery ({', and '.join(bands.notes)})"
    if imagery.bands == 3 and bands.count == 1:
        offered = [*bands.indexes * 3]
    raise SceneError(
        scene.name,
        f"has {bands.count} bands{besides}, and the model takes {imagery.bands}. Train a model on "
        "such imagery, or say which band stands for each of the model's, as in --bands "
        f"{_listed(offered[: imagery.bands])}.",
    )


def _check_values(scene: Scene, imagery: Imagery) -> None:
    bands = scene.bands
    if imagery.scaled and _is_eight_bit(scene) and imagery.bright > _DIM_MODEL:
        return  # Eight bits have one range, and a dark scene is only dark.
    if not (values := sample_values(scene)).size:
        return
    bright = float(np.percentile(values, 99))
    ratio = bright / imagery.bright
    # Where the range is only assumed, a scene that looks dark is more likely to use fewer bits.
    if not 1 / (10 if bands.range_is_stated else 3) <= ratio <= 4:
        raise SceneError(
            scene.name,
            f"has bright values near {_as_stored(bright, scene):.6g}, which is {ratio:.2g} times "
            f"the brightness that the model was trained on. {_GIVE_RANGE}",
        )
    if not bands.value_range or bands.range_is_chosen or _is_eight_bit(scene):
        return
    # Data that fills only part of its range looks plausible, and is counted low.
    half = (FULL_SCALE + 0.01) / 2
    lacks_top_bit = not bands.range_is_stated and values.max() <= half < imagery.bright
    if lacks_top_bit or ratio < _least_ratio(scene, values, imagery):
        black, white = bands.value_range
        kind = "its" if bands.range_is_stated else "the 16-bit"
        raise SceneError(
            scene.name,
            f"has values up to about {_as_stored(float(values.max()), scene):.6g}, so it may use "
            f"only part of {kind} range. {_GIVE_RANGE} With {black:g} "
            f"{_as_stored(ratio * FULL_SCALE, scene):.6g} it is as bright as the training images. "
            f"If it is only dark, give {black:g} {white:g}.",
        )


def _least_ratio(scene: Scene, values: Floats, imagery: Imagery) -> float:
    """Return how dim a scene of over 8 bits may be, relative to training, with no question."""
    if imagery.bright <= _DIM_MODEL:
        return 0
    # A model of deeper data most likely learned this camera, whose darker scenes are only dark.
    if not learned_eight_bits(imagery):
        return 0 if scene.bands.range_is_stated else _MIN_RATIO_IN_SAME_RANGE
    stored = np.round(values * 257)
    was_eight_bit = not (stored % 257).any() or not (stored % 256).any()
    is_known = scene.bands.range_is_stated or was_eight_bit
    return _MIN_RATIO_IN_SAME_RANGE if is_known else _MIN_RATIO


def _is_eight_bit(scene: Scene) -> bool:
    return scene.bands.dtype == "uint8" and scene.bands.value_range == (0, FULL_SCALE)


def _as_stored(scaled: float, scene: Scene) -> float:
    black, white = scene.bands.value_range or (0, FULL_SCALE)
    return black + scaled * (white - black) / FULL_SCALE
