"""From a dataset to trained weights, by way of a network for each fold."""

import logging
import time
from dataclasses import dataclass, field

import torch

from countgeo.progress import progress
from countgeo.training.adapt import resolve_auto
from countgeo.training.checkpoint import Checkpoint
from countgeo.training.dataset import Dataset, surroundings, with_inferred_labels
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Recipe, Training
from countgeo.training.schedule import Labels, plan_stages, split_last
from countgeo.training.stages import StageRunner
from countgeo.training.start import first_model
from countgeo.training.teaching import TeachersPoints
from countgeo.training.trainer import History
from countgeo.training.validation import CARRYING_PX, Validator
from countgeo_models.model_file import Model
from countgeo_models.network.network import Network
from countgeo_models.network.pretrained import Weights
from countgeo_models.training.weights import weighted_mean
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.chunks import plan_chunks
from countgeo_pipeline.labels.folds import area_px

_FIRST_STEP = 0.6
"""The share of the last stage that runs before labels are inferred around the regions."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Learned:
    start: Model
    network: Network
    scored: list[tuple[Network, list[LabelledArea]]]
    """Networks, each with the samples that it has not trained on."""
    training: Training
    histories: list[History]


@dataclass
class Learning:
    data: Dataset
    recipe: Recipe
    start: Model | Weights | None
    """An earlier model, or pretrained weights for the trunk."""
    taught: TeachersPoints
    validator: Validator
    checkpoint: Checkpoint
    deadline: float
    """When training and validation must both be over, by `time.monotonic`."""
    steps: int | None
    """If given, train for this many steps, and ignore the deadline."""
    seed: int
    second_step: bool
    _pool: ChunkPool | None = field(default=None, init=False)

    def run(self, scoring_passes: int) -> Learned:
        """Leave time to count the scored samples `scoring_passes` times."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            try:
                return self._run(scoring_passes)
            finally:
                if self._pool:
                    self._pool.close()

    def _run(self, scoring_passes: int) -> Learned:
        data = self.data
        start = first_model(data, self._read(data.training), self.recipe, self.start)
        network = start.network.to(self.validator.device).to(memory_format=torch.channels_last)
        training = resolve_auto(self.recipe.training, data.training, network.heads_block_px)
        self._announce(network, training)
        rings = self._rings(network)
        stages = plan_stages(len(data.folds), bool(self.taught), isinstance(self.start, Model))
        stages = split_last(stages, _FIRST_STEP) if rings else stages
        seconds_per_px = 0 if self.steps else self.validator.seconds_per_px(start, data.scored)
        end = self.deadline - self._reserved_s(seconds_per_px, scoring_passes)

        with progress("Training") as report:
            runner = StageRunner(
                stages,
                training,
                self.validator.duplicates,
                self.checkpoint,
                self.seed,
                self.steps,
                seconds_per_px,
                report,
            )
            if runner.upcoming.labels is Labels.TEACHERS_POINTS:
                network = runner.run(network, self._read(self.taught.together), end)
            folds = [
                runner.run(network, self._read(self.taught.beside(fold.training, index)), end)
                for index, fold in enumerate(data.folds)
            ]
            if folds:
                # Networks that began from random weights have nothing in common to average.
                akin = folds if self.taught or isinstance(self.start, Model) else folds[-1:]
                network = weighted_mean(akin, [1] * len(akin))
            network = runner.run(network, self._read(self.taught.beside(data.training)), end)
            if rings:
                model, rule = Model(start.card, network), self.validator.duplicates
                counter = self.validator.counter(model, rule)
                widened = with_inferred_labels(data, rings, counter)
                network = runner.run(network, self._read(widened), end)
        scored = [(each, fold.held_out) for each, fold in zip(folds, data.folds, strict=True)]
        return Learned(
            start, network, scored or [(network, data.validation)], training, runner.histories
        )

    def _rings(self, network: Network) -> list[LabelledArea]:
        rings = surroundings(self.data) if self.second_step and network.pet else []
        if any(ring.region.area >= 1 for ring in rings):
            return rings
        if self.second_step:
            log.warning("--second-step does nothing unless only parts of an image are dotted.")
        return []

    def _reserved_s(self, seconds_per_px: float, scoring_passes: int) -> float:
        """The time that must be left after the last step."""
        scored_px = area_px(self.data.scored, self.data.scale)
        carrying_px = 2 * min(scored_px, CARRYING_PX) if self.data.folds else 0
        reserved_s = 1.2 * (scoring_passes * scored_px + carrying_px) * seconds_per_px
        if not self.steps and self.deadline - time.monotonic() < 2 * reserved_s:
            log.warning("Reading and validation take most of --max-time. Pass a longer one.")
        return reserved_s

    def _read(self, labelled: list[LabelledArea]) -> ChunkPool:
        places = [place for item in labelled for place in plan_chunks(item, self.data.scale)]
        fill_s = None if self.steps else (self.deadline - time.monotonic()) / 20
        self._pool = ChunkPool(places, self.seed, fill_s, self._pool)
        return self._pool

    def _announce(self, network: Network, training: Training) -> None:
        data = self.data
        assert self._pool
        objects, scored = (sum(a.count for a in side) for side in (data.training, data.scored))
        log.info(
            "Training on %.0f objects. %s %.0f objects in %d images, plots or blocks.",
            *(objects, "Cross-validating on" if data.folds else "Validating on"),
            *(scored, len(data.scored)),
        )
        on_objects = training.object_share * self._pool.emptiness
        patches = f"Patches of {training.patch_px} px, {on_objects:.0%} of them placed on objects"
        log.info(
            "Working resolution: %s. %s, %s.",
            data.scale,
            "Whole regions" if data.counts_only else patches,
            "turned to any angle" if training.turns == "any" else "kept upright",
        )
        log.info(
            "A network of %s weights on the %s trunk%s.",
            f"{sum(weight.numel() for weight in network.parameters()):,}",
            network.architecture.trunk.name,
            " of --init" if isinstance(self.start, Model) else "",
        )
