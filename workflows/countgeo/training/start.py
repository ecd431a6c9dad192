"""The network that training starts from: a new one, or an earlier model."""

import logging

import msgspec
import numpy as np
import torch

from countgeo.errors import InputError, ModelError
from countgeo.training.adapt import is_much_reduced
from countgeo.training.dataset import Dataset
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Recipe, RecipeVariants, load_recipe
from countgeo_models.card import Card, Imagery
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import Architecture
from countgeo_models.network.network import Network
from countgeo_models.network.pretrained import Weights, load_pretrained
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.statistics.appearance import AppearanceRange

_SAMPLE_PX = 1_000_000
_FILL = -9999

log = logging.getLogger("countgeo")


def describe_imagery(pool: ChunkPool, scale: Scale, scaled: bool, takes_grey: bool) -> Imagery:
    chunks = [loaded.chunk for loaded in pool.loaded]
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
        scaled=scaled,
        takes_grey=takes_grey,
        pixel_size=scale.size,
        in_metres=scale.in_metres,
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


def continued_model(earlier: Model, architecture: Architecture, imagery: Imagery) -> Model:
    """An earlier model's weights. Shared bands keep theirs, and new bands start at zero."""
    before = earlier.card.imagery
    shared = min(before.bands, imagery.bands)
    if before.scaled and imagery.scaled and 1 / 3 < before.bright / imagery.bright < 3:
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
    return Model(Card(architecture, imagery), network)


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
            "on objects this large, and has no teacher for --adapt-to. %s",
            error,
        )
        overrides = {"turns": recipe.training.turns, "patch_px": recipe.training.patch_px}
        return load_recipe("compact", **overrides).reduced, None
