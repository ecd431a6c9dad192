"""The network that training starts from: a new one, or an earlier model."""

import logging

import msgspec
import numpy as np
import torch

from countgeo.errors import InputError, ModelError
from countgeo.inputs.compatibility import check_training_scenes
from countgeo.training.adapt import check_consistent, choose_scale, is_crowded, is_much_reduced
from countgeo.training.dataset import Dataset
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Recipe, RecipeVariants, Training, load_recipe
from countgeo_models.card import Card, Imagery
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import Architecture, GspSize
from countgeo_models.network.network import Network
from countgeo_models.network.pretrained import Weights, load_pretrained
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.chunks import Chunk
from countgeo_pipeline.statistics.appearance import AppearanceRange

_SAMPLE_PX = 1_000_000
_FILL = -9999

log = logging.getLogger("countgeo")


def first_model(
    data: Dataset, pool: ChunkPool, recipe: Recipe, start: Model | Weights | None
) -> Model:
    """The model before training. `pool` holds the labelled imagery, which its card describes."""
    chunks = [loaded.chunk for loaded in pool.loaded]
    imagery = describe_imagery(data, chunks)
    if recipe.training.rgb_share and imagery.bands > 3:
        imagery = msgspec.structs.replace(imagery, takes_rgb=True)
    scenes = {item.scene for item in data.training + data.validation}
    check_training_scenes(scenes, imagery, data.scale)
    architecture = _architecture(data, recipe, start if isinstance(start, Model) else None)
    if not isinstance(start, Model):
        network = Network(architecture, imagery.mean, imagery.spread, start)
        return Model(Card(architecture, imagery), network)
    if (look := start.card.imagery.usual_look) and _has_like_values(start.card.imagery, imagery):
        look = AppearanceRange(*look).widened_for([(c.pixels, c.valid) for c in chunks])
        imagery = msgspec.structs.replace(imagery, usual_look=look)
    return _continued_model(start, architecture, imagery)


def _architecture(data: Dataset, recipe: Recipe, earlier: Model | None) -> Architecture:
    base = earlier.card.architecture if earlier else recipe.architecture
    if data.counts_only:
        # Counts say nothing of positions, and the trunk would drift from under a PET head.
        return Architecture(base.trunk, base.gsp or GspSize(), None)
    if not base.pet and base.trunk.pyramid:  # A model that learned from counts gains PET.
        return msgspec.structs.replace(base, pet=recipe.architecture.pet)
    return base


def _has_like_values(before: Imagery, now: Imagery) -> bool:
    return before.scaled == now.scaled and 1 / 3 < before.bright / now.bright < 3


def describe_imagery(data: Dataset, chunks: list[Chunk]) -> Imagery:
    step = int(np.sqrt(sum(chunk.valid.size for chunk in chunks) / _SAMPLE_PX)) + 1
    values = np.hstack([c.pixels[:, ::step, ::step][:, c.valid[::step, ::step]] for c in chunks])
    spread = values.std(axis=1, dtype=np.float64)
    if not values.size or not spread.any():
        raise InputError(
            "The training images are one flat colour. Check --bands and --value-range."
        )
    if values.min() <= _FILL:
        raise InputError(
            f"The training images hold the value {values.min():g}, which must be a fill. Mark it "
            "as no-data, as with gdal_edit -a_nodata."
        )
    return Imagery(
        mean=tuple(values.mean(axis=1, dtype=np.float64).tolist()),
        spread=tuple(np.where(spread > 0, spread, spread.max()).tolist()),
        bright=float(np.percentile(values, 99)),
        scaled=data.training[0].scene.bands.value_range is not None,
        takes_grey=data.takes_grey,
        pixel_size=data.scale.size,
        in_metres=data.scale.in_metres,
        usual_look=AppearanceRange.of((chunk.pixels, chunk.valid) for chunk in chunks),
    )


def pretrained_weights(recipe: Recipe) -> Weights | None:
    source = recipe.training.pretrained
    if not source and recipe.trunk.name == "dinov2":
        log.warning('The dinov2 trunk stays random without `pretrained`. Set base = "teacher".')
    if not source or recipe.trunk.name == "compact":
        return None
    log.info("Starting from the pretrained weights %s.", source)
    return load_pretrained(source)


def _continued_model(earlier: Model, architecture: Architecture, imagery: Imagery) -> Model:
    """An earlier model's weights. Shared bands keep theirs, and new bands start at zero."""
    before = earlier.card.imagery
    shared = min(before.bands, imagery.bands)
    if _has_like_values(before, imagery):
        # Keep the scaling of pixel values that the weights were trained with.
        imagery = msgspec.structs.replace(
            imagery,
            mean=before.mean[:shared] + imagery.mean[shared:],
            spread=before.spread[:shared] + imagery.spread[shared:],
        )
    network = Network(architecture, imagery.mean, imagery.spread)
    weights, saved = network.state_dict(), earlier.network.state_dict()
    for name in weights.keys() & saved.keys():
        if weights[name].shape == saved[name].shape:
            weights[name] = saved[name]
        else:  # Only the first convolution depends on the bands.
            weights[name] = torch.zeros_like(weights[name])
            weights[name][:, :shared] = saved[name][:, :shared]
            if before.takes_rgb and shared == 3:  # Fold the other bands into green.
                for band in range(3, before.bands):
                    gain = before.spread[1] / before.spread[band]
                    weights[name][:, 1] += gain * saved[name][:, band]
    network.load_state_dict(weights)
    return Model(Card(architecture, imagery, earlier.card.calibration), network)


def teacher_recipe(student: Training, patch_px: int | None = None) -> Recipe:
    recipe = load_recipe(student.teacher, turns=student.turns, patch_px=patch_px).usual
    if recipe.trunk.name != "dinov2" or "pet" not in recipe.heads:
        raise InputError(f"The teacher {student.teacher} needs the dinov2 trunk, and PET.")
    return recipe


def teacher_if_kept(
    variants: RecipeVariants,
    labelled: list[LabelledArea],
    working_resolution: str | None,
    patch_px: int | None = None,
) -> RecipeVariants:
    """The teacher's recipe, if this one keeps its teacher and that can learn from the labels."""
    training = variants.usual.training
    has_dots = any(len(area.dots) for area in labelled)
    if not (training.keep_teacher and training.teacher and has_dots):
        return variants
    labelled = check_consistent(labelled)[0]
    if is_crowded(labelled, choose_scale(labelled, training, working_resolution)):
        log.info("The objects stand too close for the teacher, so the model is a ResNet.")
        return variants
    teacher = teacher_recipe(training, patch_px)
    return RecipeVariants(teacher, teacher, teacher)


def starting_point(
    variants: RecipeVariants, data: Dataset, earlier: Model | None, is_default: bool
) -> tuple[Recipe, Model | Weights | None]:
    """The variant of the recipe that suits the data, and the weights to start from."""
    recipe = variants.usual
    if is_much_reduced(data.training, data.scale):
        recipe = variants.reduced_for_counts if data.counts_only else variants.reduced
    if earlier:
        return recipe, earlier
    try:
        return recipe, pretrained_weights(recipe)
    except ModelError as error:
        if not is_default:
            raise
        log.warning(
            "Training with --recipe compact, which needs no download. It is usually less accurate "
            "on objects this large, and has no teacher to learn from unlabelled imagery. %s",
            error,
        )
        overrides = {"turns": recipe.training.turns, "patch_px": recipe.training.patch_px}
        return load_recipe("compact", **overrides).reduced, None
