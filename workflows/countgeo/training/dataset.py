"""The labelled areas that are trained on, and those that are scored."""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from countgeo.counting.counter import Counter
from countgeo.counting.scoring import count_window
from countgeo.errors import InputError
from countgeo.inputs.compatibility import check_resolution, working_scale
from countgeo.inputs.options import Inputs, Labels, PathLike
from countgeo.training.adapt import check_consistent, choose_scale, enlarged_for_tokens
from countgeo.training.recipe import Recipe
from countgeo_models.card import Card
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.fields.tables import TABLE_SUFFIXES
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sources import Sources
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.folds import Fold, folds_to_score, samples_of
from countgeo_pipeline.labels.overlaps import divide

_RING_PX = 96

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Dataset:
    training: list[LabelledArea]
    validation: list[LabelledArea]
    """The samples of --val, if it is given."""
    folds: list[Fold]
    """Otherwise, the folds of `training` that are scored."""
    scale: Scale
    takes_grey: bool

    @classmethod
    def assemble(
        cls,
        training: list[LabelledArea],
        validation: list[LabelledArea] | None,
        recipe: Recipe,
        working_resolution: str | None,
        earlier: Card | None,
        resolution_m: float | None,
        seed: int,
    ) -> "Dataset":
        if not any(item.count for item in training):
            raise InputError("The training labels hold no objects. Check --labels and --class.")
        trunk = earlier.architecture.trunk if earlier else recipe.trunk
        if trunk.name == "dinov2" and training[0].total is not None:
            raise InputError(
                "The dinov2 trunk learns only from dots. Choose another --recipe or --init."
            )
        both, takes_grey = check_consistent(training + (validation or []))
        training, given = both[: len(training)], both[len(training) :]
        if earlier and not working_resolution:
            scale = working_scale(earlier.imagery, [item.scene for item in both], resolution_m)
        else:
            scale = choose_scale(training, recipe.training, working_resolution)
            if recipe.trunk.name == "dinov2" and not working_resolution:
                scale = enlarged_for_tokens(both, scale)
        for item in both:
            check_resolution(item.scene, scale)

        if validation is None:
            folds = folds_to_score(training, scale, seed, learned_digests(earlier))
            return cls(training, [], folds, scale, takes_grey)
        training = _apart(training, given)
        if not any(item.count for item in given):
            raise InputError(
                "The validation labels hold no objects. Check --val-labels and --class."
            )
        return cls(training, samples_of(given, scale), [], scale, takes_grey)

    @property
    def scored(self) -> list[LabelledArea]:
        """Every sample that the printed figures come from."""
        return self.validation + [sample for fold in self.folds for sample in fold.held_out]

    @property
    def counts_only(self) -> bool:
        return self.training[0].total is not None

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for item in self.training + self.validation:
            digest.update(
                repr((item.scene, item.total)).encode() + item.region.wkb + item.dots.tobytes()
            )
        return digest.hexdigest()


def learned_digests(card: Card | None) -> set[str]:
    """The digests of the samples that a model, or one that it began from, has trained on."""
    return set(card.training.get("sample_digests", ())) if card else set()


def open_labelled_sets(
    inputs: Inputs,
    images: Sources,
    labels: Labels,
    val: Sources | None,
    val_labels: PathLike | None,
) -> tuple[list[LabelledArea], list[LabelledArea] | None]:
    if val_labels and not val:
        raise InputError("--val-labels needs --val, with the images that they label.")
    training = inputs.open_labelled(images, labels)
    if not val:
        return training, None
    if val_labels and not (labels and Path(val_labels).suffix.lower() in TABLE_SUFFIXES):
        inputs = replace(inputs, count_column=None)
    scenes, _ = inputs.open_scenes(val)
    if not any(_lie_on(regions, scenes) for regions in inputs.open_regions()):
        inputs = replace(inputs, regions=None, regions_layer=None)
    if val_labels:
        inputs = inputs.for_other_labels()
    if not _lie_on(inputs.open_fields(), scenes) and not inputs.count_column:
        inputs = replace(inputs, fields=None, fields_layer=None, id_column=None, inset=0)
    return training, inputs.open_labelled(val, val_labels or labels)


def _lie_on(polygons: Fields | None, scenes: list[Scene]) -> bool:
    return any(polygons and len(polygons.near(s.footprint(s.crs), s.crs)[0]) for s in scenes)


def _apart(training: list[LabelledArea], validation: list[LabelledArea]) -> list[LabelledArea]:
    """The training set without the areas that it shares with the validation set."""
    kept, shared = divide(training, validation)
    if not any(item.count for item in kept):
        raise InputError(
            f"The area of {shared[0].scene.name} is both trained and validated on. Keep them "
            "apart, or leave --val out."
        )
    if shared:
        log.info("Not training on the area that %d images share with --val.", len(shared))
    return kept


def surroundings(data: Dataset) -> list[LabelledArea]:
    """For PET's second step: the unlabelled ring, perhaps empty, around each scene's regions."""
    rings = []
    for item in data.training:
        width = _RING_PX * math.sqrt(math.prod(data.scale.pixels_of(item.scene)))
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
    inferred = sum(w.count - t.count for w, t in zip(widened, data.training, strict=True))
    log.info("Inferred %d more labels around the labelled regions.", inferred)
    return widened
