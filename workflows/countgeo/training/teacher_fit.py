"""Training a teacher on the labels, with a threshold that is set by cross-validation."""

import math
from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy

import msgspec
import numpy as np
import torch

from countgeo.training.adapt import duplicate_rule, resolve_auto
from countgeo.training.dataset import Dataset
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Recipe
from countgeo.training.start import describe_imagery
from countgeo.training.token_cache import TokenCache, Window
from countgeo.training.trainer import Trainer
from countgeo.training.unlabelled import area_px
from countgeo.training.validation import LOW_THRESHOLDS, Validator
from countgeo_models.card import Card
from countgeo_models.inference.duplicates import MIN_MERGED_SCORE, merged
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.network import Network
from countgeo_models.network.pretrained import Weights
from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.labels.chunks import plan_chunks
from countgeo_pipeline.labels.holdout import blocks_of
from countgeo_pipeline.statistics.metrics import match_points

STEPS = 150
_FOLDS = 3
_CONTEXT_PX = 160
"""The imagery that is read around each labelled area, so that its windows are not half blank."""


def fit_teacher(
    data: Dataset,
    recipe: Recipe,
    weights: Weights | None,
    validator: Validator,
    seed: int,
    caching_s: float,
) -> tuple[Model, float]:
    """The teacher, and the F of its points on training areas that their fold did not see.

    `validator` gives the device and the radius. The validation set is not used, so that it remains
    a fair test of the student.
    """
    plans = [plan for area in data.training for plan in plan_chunks(area, data.scale, _CONTEXT_PX)]
    if len(plans) < _FOLDS:
        side_px = math.sqrt(area_px(data.training, data.scale) / _FOLDS)
        blocks = [block for area in data.training for block in blocks_of(area, data.scale, side_px)]
        plans = [plan for block in blocks for plan in plan_chunks(block, data.scale, _CONTEXT_PX)]
    with torch.random.fork_rng(devices=[]), closing(ChunkPool(plans, seed, None)) as pool:
        torch.manual_seed(seed)
        scaled = data.training[0].scene.bands.value_range is not None
        imagery = describe_imagery(pool, data.scale, scaled, data.takes_grey)
        untrained = Network(recipe.architecture, imagery.mean, imagery.spread, weights)
        untrained.to(validator.device).to(memory_format=torch.channels_last)
        training = resolve_auto(recipe.training, data.training, untrained.heads_block_px)
        cache = TokenCache(pool.split(_FOLDS), training, untrained, seed, caching_s)

    def trained(on: TokenCache) -> Network:
        frozen = {id(w): w for w in untrained.parameters() if not w.requires_grad}
        network = deepcopy(untrained, frozen)
        for _ in Trainer(network, training).run(on, np.inf, STEPS):
            pass
        return network.eval()

    calibration = duplicate_rule(data.training, training, data.scale)
    found: list[tuple[Points, Floats]] = []
    for fold in range(_FOLDS):
        if 0 < len((rest := cache.without(fold)).windows) < len(cache.windows):
            held_out = [window for window in cache.windows if window.source == fold]
            found += _predictions(trained(rest), held_out, calibration.apart_px)
    threshold, f = _threshold(found, validator.radius_px())
    calibration = msgspec.structs.replace(calibration, threshold=threshold)
    return Model(Card(recipe.architecture, imagery, calibration), trained(cache)), f


@torch.no_grad()
def _predictions(
    network: Network, windows: list[Window], apart_px: float
) -> Iterator[tuple[Points, Floats]]:
    """The points and the true dots in the labelled part of each window, less its halo."""
    pet, halo_px, device = network.pet, network.halo_px, network.mean.device
    assert pet
    for window in windows:
        pixels, valid, tokens = (
            t[None].to(device) for t in (window.pixels, window.valid, window.tokens)
        )
        encoding = pet.encode(network.trunk(network.scaled(pixels, valid), tokens.float()))
        queries = pet.decode(encoding, encoding.split_logits > 0)
        queries = queries[queries.logit.sigmoid() >= MIN_MERGED_SCORE]
        anchors, xy, scores = (
            t.cpu().numpy() for t in (queries.anchor, queries.point, queries.logit.sigmoid())
        )
        points = Points(*merged(anchors, xy, scores, apart_px, len(window.valid)))
        dots = window.dots.numpy()
        yield (
            points[_is_scored(points.xy, window, halo_px)],
            dots[_is_scored(dots, window, halo_px)],
        )


def _is_scored(xy: Floats, window: Window, halo_px: int) -> Mask:
    inside = np.asarray(((xy >= halo_px) & (xy < len(window.valid) - halo_px)).all(axis=1))
    col, row = (xy[inside] // CELL_PX).astype(int).T
    inside[inside] = window.known.numpy()[row, col] > 0.5
    return inside


def _threshold(found: list[tuple[Points, Floats]], radius_px: float) -> tuple[float, float]:
    """The score that gives as many points as objects, unless a higher low one has a better F."""
    apart = [np.array([10_000 * index, 0]) for index in range(len(found))]
    points = Points.concatenate(
        p.moved_to(p.xy + by) for (p, _), by in zip(found, apart, strict=True)
    )
    dots = np.vstack(
        [np.empty((0, 2)), *(xy + by for (_, xy), by in zip(found, apart, strict=True))]
    )
    scores = np.sort(np.append(points.scores, 1))[::-1]
    # Where objects are easy, scores crowd near 1, and a threshold among them would be arbitrary.
    even = float(np.clip(scores[min(len(dots), len(scores) - 1)], MIN_MERGED_SCORE, 0.5))

    def f_at(threshold: float) -> float:
        kept = points.xy[points.scores >= threshold]
        return 2 * len(match_points(kept, dots, radius_px)[0]) / max(len(kept) + len(dots), 1)

    best = max([even, *(low for low in LOW_THRESHOLDS if low > even)], key=f_at)
    return best, f_at(best)
