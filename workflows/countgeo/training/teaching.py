"""Labelling unlabelled imagery with a teacher, for the fast network to learn from.

The teacher learns much more from a few labels than the fast network can, and is far slower at
counting. The fast network that learns from its points keeps most of that gain.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest

import numpy as np
import torch

from countgeo.errors import InputError, ModelError
from countgeo.inputs.compatibility import prepare_scene
from countgeo.progress import progress
from countgeo.training.adapt import duplicate_rule, enlarged_for_tokens, is_crowded, resolve_auto
from countgeo.training.dataset import Dataset
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Recipe, Training
from countgeo.training.start import describe_imagery, pretrained_weights, teacher_recipe
from countgeo.training.teacher import Teacher, Votes, threshold_for
from countgeo.training.token_cache import TokenCache
from countgeo.training.unlabelled import draw_squares, has_imagery, unlabelled_areas
from countgeo.training.validation import Validator
from countgeo_models.card import Imagery
from countgeo_models.network.network import Network
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.chunks import plan_chunks
from countgeo_pipeline.labels.folds import Fold, area_px, blocks_of, make_folds
from countgeo_pipeline.statistics.metrics import matched_distances

_CACHING, _CHECKING, _LABELLING = 0.1, 0.04, 0.15
"""The most of the training time for the teacher's features, its threshold, and its labelling."""
_MIN_SECONDS = 100
_MIN_F = 0.3
_FEW_OBJECTS = 3000
"""With more labels than this, the teacher is used only on request."""
_PROBED_SQUARES = 24
_MAX_REPEATS = 8
_CONTEXT_PX = 160
"""The imagery that is read around each labelled area, so that its windows are not half blank."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class TeachersPoints:
    """Unlabelled squares, with the teacher's points as their dots. False if there are none."""

    together: list[LabelledArea] = field(default_factory=list)
    by_fold: list[list[LabelledArea]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.together)

    def beside(self, labelled: list[LabelledArea], fold: int | None = None) -> list[LabelledArea]:
        """The squares, and the labelled areas repeated to make up about half of the whole."""
        if not self:
            return labelled
        squares = self.together if fold is None else self.by_fold[fold]
        taught, dotted = (sum(a.region.area for a in part) for part in (squares, labelled))
        return labelled * int(np.clip(round(taught / dotted), 1, _MAX_REPEATS)) + squares


@dataclass(frozen=True)
class Teaching:
    data: Dataset
    student: Training
    validator: Validator
    deadline: float
    steps: int | None
    seed: int

    def label(self, given: list[Scene], adapt_to: list[Scene]) -> TeachersPoints:
        """Label as much of these scenes as time allows, if a teacher is of use."""
        data, scale = self.data, enlarged_for_tokens(self.data.training, self.data.scale)
        groups = unlabelled_areas(data, adapt_to, given)
        if not self._is_of_use(groups, scale):
            if adapt_to:
                log.warning("The scenes of --adapt-to have no imagery outside the labelled areas.")
            return TeachersPoints()
        recipe = teacher_recipe(self.student)
        try:
            available_s = self.deadline - time.monotonic()
            folds = make_folds(data.training, data.scale, self.seed)
            teacher, imagery = self._fit(recipe, folds, scale, available_s)
            threshold = self._threshold(teacher, folds, _CHECKING * available_s)
        except (InputError, ModelError, SceneError) as error:
            log.warning(
                "Training without a teacher, so only the labelled areas are learned from. With few "
                "labels, or on imagery that differs, counts will be less accurate. %s",
                error,
            )
            return TeachersPoints()

        squares = filter(has_imagery, draw_squares(groups, scale, self.seed))
        readable = _prepared(squares, imagery, scale)
        votes = list(self._votes("Labelling", teacher, readable, _LABELLING * available_s))
        by_fold = [
            [_dotted(each, each.by_fold[fold], threshold) for each in votes]
            for fold in range(len(folds))
        ]
        count = sum(area.count for areas in by_fold for area in areas) / len(folds)
        threshold = threshold_for((each.together for each in votes), count)
        log.info("The teacher found %d more objects.", count)
        return TeachersPoints([_dotted(each, each.together, threshold) for each in votes], by_fold)

    def _is_of_use(self, groups: list[list[LabelledArea]], scale: Scale) -> bool:
        """Whether there are scenes to adapt to, or few labels and much that is unlabelled."""
        probed = list(islice(draw_squares(groups, scale, self.seed), _PROBED_SQUARES))
        if not (valid := sum(map(has_imagery, probed))):
            return False
        labelled = self.data.training
        unlabelled_px = sum(area_px(areas, scale) for areas in groups) * valid / len(probed)
        is_few = sum(area.count for area in labelled) < _FEW_OBJECTS
        return bool(groups[0]) or (is_few and unlabelled_px > area_px(labelled, scale) / 2)

    def _fit(
        self, recipe: Recipe, folds: list[Fold], scale: Scale, available_s: float
    ) -> tuple[Teacher, Imagery]:
        if is_crowded(self.data.training, self.data.scale):
            raise ModelError("The objects stand too close for the teacher to tell them apart.")
        if not self.steps and available_s < _MIN_SECONDS:
            raise ModelError("Pass a longer --max-time.")
        data, weights = replace(self.data, scale=scale), pretrained_weights(recipe)
        log.info("First a teacher learns from the labels, to label the rest of the imagery.")
        with torch.random.fork_rng(devices=[]), ExitStack() as stack:
            torch.manual_seed(self.seed)
            pools = []
            for fold in folds:
                plans = [p for a in fold.held_out for p in plan_chunks(a, scale, _CONTEXT_PX)]
                pool = ChunkPool(plans, self.seed, None, parts=len(folds))
                pools.append(stack.enter_context(closing(pool)))
            imagery = describe_imagery(data, [each.chunk for p in pools for each in p.loaded])
            network = Network(recipe.architecture, imagery.mean, imagery.spread, weights)
            network.to(self.validator.device).to(memory_format=torch.channels_last)
            training = resolve_auto(
                recipe.training.unspoiled(), data.training, network.heads_block_px
            )
            cache = TokenCache(training, network, self.seed)
            cache.fill(pools, math.inf if self.steps else _CACHING * available_s)
        duplicates = duplicate_rule(data.training, training, scale)
        return Teacher.fit(network, cache, len(folds), training, scale, duplicates), imagery

    def _threshold(self, teacher: Teacher, folds: list[Fold], seconds: float) -> float:
        """The score at which each network finds the right number in the fold that it never saw."""
        rng, turns, fold_of = np.random.default_rng(self.seed), [], dict[int, int]()
        for index, fold in enumerate(folds):
            blocks = [b for area in fold.held_out for b in blocks_of(area, teacher.scale)]
            turns.append([blocks[at] for at in rng.permutation(len(blocks))])
            fold_of |= {id(block): index for block in blocks}
        blocks = [block for block in chain.from_iterable(zip_longest(*turns)) if block]
        votes = list(self._votes("Checking the teacher", teacher, iter(blocks), seconds))
        found = [each.by_fold[fold_of[id(each.area)]] for each in votes]
        threshold = threshold_for(found, true := sum(each.area.count for each in votes))
        kept = [points.xy[points.scores >= threshold] for points in found]
        radius_px = self.validator.radius_px
        hits = sum(
            len(
                matched_distances(
                    xy, v.area.dots, radius_px * self.data.scale.pixels_of(v.area.scene)[0]
                )
            )
            for xy, v in zip(kept, votes, strict=True)
        )
        if (f := 2 * hits / max(true + sum(map(len, kept)), 1)) < _MIN_F:
            raise ModelError(f"Its points had an F of only {f:.2f} in cross-validation.")
        log.info("The teacher has a cross-validated F of %.2f.", f)
        return threshold

    def _votes(
        self, title: str, teacher: Teacher, areas: Iterator[LabelledArea], seconds: float
    ) -> Iterator[Votes]:
        """Vote on areas for `seconds` or, with --steps, on as many windows as there are steps."""
        windows, started = 0, time.monotonic()
        with progress(title) as report:
            for area in areas:
                try:
                    yield (votes := teacher.vote(area))
                except SceneError as error:
                    log.warning("%s The teacher leaves that part out.", error)
                    continue
                windows += votes.windows
                done = (
                    windows / self.steps if self.steps else (time.monotonic() - started) / seconds
                )
                report(done, area.scene.name)
                if done >= 1:
                    return


def _prepared(
    squares: Iterator[LabelledArea], imagery: Imagery, scale: Scale
) -> Iterator[LabelledArea]:
    """The squares, with their scenes' bands as the teacher reads them."""
    unusable = set[str]()
    for square in squares:
        try:
            if square.scene.name not in unusable:
                yield replace(square, scene=prepare_scene(square.scene, imagery, scale))
        except SceneError as error:
            log.warning("%s The teacher leaves it out.", error)
            unusable.add(square.scene.name)


def _dotted(votes: Votes, points: Points, threshold: float) -> LabelledArea:
    return replace(votes.area, dots=points.xy[points.scores >= threshold])
