"""Labelling unlabelled imagery with a teacher, for the fast network to learn from.

The teacher learns much more from a few labels than the fast network can, and is far slower at
counting. The fast network that learns from its points keeps most of that gain.
"""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import shapely

from countgeo.counting.counter import Counter
from countgeo.errors import InputError, ModelError
from countgeo.inputs.compatibility import prepare_scene
from countgeo.progress import progress
from countgeo.training.adapt import enlarged_for_tokens
from countgeo.training.dataset import Dataset
from countgeo.training.learning import Learning
from countgeo.training.recipe import load_recipe
from countgeo.training.start import pretrained_weights
from countgeo.training.teacher_fit import fit_teacher
from countgeo.training.unlabelled import draw_squares, has_imagery, unlabelled_areas
from countgeo_models.card import Imagery
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.window import read_mosaic
from countgeo_pipeline.labels.area import LabelledArea

_CACHING, _LABELLING = 0.15, 0.2
"""The most of the training time for computing the teacher's features, and for labelling."""
_MIN_SECONDS = 100
_MIN_F = 0.3
_PROBED_SQUARES = 24
_CALIBRATION_SQUARES = 12

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Teaching:
    student: Learning
    given: list[Scene]
    """The images given to `train`. Any part of them may be unlabelled."""
    adapt_to: list[Scene]

    def dataset(self) -> Dataset:
        """The student's dataset, with as many areas as the teacher has had time to label."""
        data = self.student.data
        scale = enlarged_for_tokens(data.training, data.scale)
        groups = unlabelled_areas(data, self.adapt_to, self.given)
        probed = islice(draw_squares(groups, scale, self.student.seed), _PROBED_SQUARES)
        if not any(map(has_imagery, probed)):
            log.warning("The scenes of --adapt-to have no imagery outside the labelled areas.")
            return data
        try:
            counter, imagery, available_s = self._fit(scale)
        except (ModelError, SceneError) as error:
            log.warning(
                "Training without a teacher, so only the labelled areas are learned from. With few "
                "labels, or on imagery that differs, counts will be less accurate. %s",
                error,
            )
            return data

        squares = filter(has_imagery, draw_squares(groups, scale, self.student.seed))
        inferred, windows, started = [], 0, time.monotonic()
        with progress("Labelling") as report:
            for area, cost in _labelled_by(counter, imagery, squares):
                inferred.append(area)
                windows += cost
                steps, elapsed_s = self.student.steps, time.monotonic() - started
                done = windows / steps if steps else elapsed_s / (_LABELLING * available_s)
                report(done, area.scene.name)
                if done >= 1:
                    break
        log.info("The teacher found %d more objects.", sum(area.count for area in inferred))
        held_out = range(5, len(inferred), 6)[:_CALIBRATION_SQUARES]
        training = [area for at, area in enumerate(inferred) if at not in held_out]
        return replace(data, inferred=training, inferred_validation=[inferred[i] for i in held_out])

    def _fit(self, scale: Scale) -> tuple[Counter, Imagery, float]:
        """The trained teacher, its imagery, and the seconds that training had when it began."""
        student = self.student
        recipe = load_recipe(
            student.recipe.training.teacher, turns=student.recipe.training.turns
        ).usual
        if recipe.trunk.name != "dinov2" or "pet" not in recipe.heads:
            raise InputError(
                f"The teacher {student.recipe.training.teacher} needs the dinov2 trunk, and PET."
            )
        if not student.steps and student.deadline - time.monotonic() < _MIN_SECONDS:
            raise ModelError("Pass a longer --max-time.")
        weights = pretrained_weights(recipe)
        available_s = max(student.deadline - time.monotonic(), 1)
        log.info("First a teacher learns from the labels, to label the rest of the imagery.")
        data, validator = (
            replace(student.data, scale=scale),
            replace(student.validator, scale=scale),
        )
        caching_s = math.inf if student.steps else _CACHING * available_s
        model, f = fit_teacher(data, recipe, weights, validator, student.seed, caching_s)
        if f < _MIN_F:
            raise ModelError(f"Its points had an F of only {f:.2f} in cross-validation.")
        threshold = model.card.calibration.threshold
        log.info(
            "The teacher has a cross-validated F of %.2f, at a threshold of %.2f.", f, threshold
        )
        return Counter(model, scale, validator.device), model.card.imagery, available_s


def _labelled_by(
    counter: Counter, imagery: Imagery, squares: Iterable[LabelledArea]
) -> Iterator[tuple[LabelledArea, int]]:
    """Each square with the teacher's points as its dots, and the number of windows that it took."""
    tiling, unusable = counter.tiling, set[str]()
    for square in (square for square in squares if square.scene.name not in unusable):
        try:
            scene = prepare_scene(square.scene, imagery, tiling.scale)
            grid = Grid.of(scene, tiling.scale)
            corners = grid.from_scene(shapely.get_coordinates(square.region), scene)
            left, top = corners.min(axis=0).round().astype(int).tolist()
            windows = np.ceil((corners.max(axis=0) - (left, top) - 2) / tiling.block_px).astype(int)
            right, bottom = ((left, top) + windows.clip(1) * tiling.block_px).tolist()
            box = Box(left, top, right, bottom)
            window = read_mosaic([scene], grid, box.grown(tiling.halo_px))
        except SceneError as error:
            log.warning("%s The teacher leaves it out.", error)
            unusable.add(square.scene.name)
            continue
        dots = grid.to_scene(counter.predict([window])[0].points.xy + box.corner, scene)
        yield LabelledArea(scene, scene.frame, dots).within(square.region), int(windows.prod())
