"""From a dataset to trained weights, within a budget."""

import logging
import math
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import msgspec
import torch

from countgeo.counting.counter import Counter
from countgeo.counting.scoring import Accuracy
from countgeo.inputs.compatibility import check_training_scenes
from countgeo.progress import progress
from countgeo.training.adapt import resolve_auto
from countgeo.training.dataset import Dataset, surroundings, with_inferred_labels
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Recipe
from countgeo.training.sampler import BatchSource, Sampler
from countgeo.training.start import continued_model, describe_imagery
from countgeo.training.token_cache import TokenCache
from countgeo.training.trainer import Checkpoint, Trainer
from countgeo.training.validation import Validator
from countgeo_models.card import Calibration, Card
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import Architecture, GspSize
from countgeo_models.network.dinov2 import Dinov2Trunk
from countgeo_models.network.network import Network
from countgeo_models.network.pretrained import Weights
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.chunks import plan_chunks

_FIRST_STEP = 0.6
"""The share of the schedule that runs before labels are inferred around the regions."""
_OBJECTS_TO_OVERRULE_TEACHER = 500
_CACHING = 0.7
"""The most of the training time that computing a frozen trunk's features may take."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Learning:
    data: Dataset
    recipe: Recipe
    start: Model | Weights | None
    """An earlier model, or pretrained weights for the trunk."""
    validator: Validator
    checkpoint: Checkpoint
    deadline: float
    """When training and validation must both be over, by `time.monotonic`."""
    steps: int | None
    """If given, train for this many steps, and ignore the deadline."""
    seed: int
    second_step: bool

    @property
    def earlier(self) -> Model | None:
        return self.start if isinstance(self.start, Model) else None

    def run(self) -> tuple[Model, Trainer]:
        data = self.data
        with torch.random.fork_rng(devices=[]), ExitStack() as pools:

            def open_pool(areas: list[LabelledArea]) -> ChunkPool:
                pools.close()
                return pools.enter_context(closing(self._pool(areas)))

            torch.manual_seed(self.seed)
            # Only imagery with real labels is described as familiar, in the model's card.
            model = self._model(pool := open_pool(data.training))
            if data.inferred:
                pool = open_pool(data.balanced())
            network = model.network.to(self.validator.device).to(memory_format=torch.channels_last)
            training = resolve_auto(self.recipe.training, data.training, network.heads_block_px)
            trainer = Trainer(network, training)
            self.checkpoint.resume(trainer)
            self._announce(trainer, pool)
            both = replace(self.validator, samples=data.validation + data.inferred_validation)
            reserved_s = 0 if self.steps else 1.2 * both.estimate_seconds(model)
            end = self.deadline - reserved_s - trainer.history.seconds
            if not self.steps and end - time.monotonic() < reserved_s:
                log.warning("Reading and validation take most of --max-time. Pass a longer one.")

            rings = surroundings(data) if self.second_step and network.pet else []
            if any(ring.region.area >= 1 for ring in rings):
                self._fit(trainer, pool, _FIRST_STEP, end)
                calibration, device = self.validator.calibrate(model)[0], self.validator.device
                counter = Counter(model, data.scale, device, calibration=calibration)
                pool = open_pool(with_inferred_labels(data, rings, counter))
            elif self.second_step:
                log.warning("--second-step does nothing unless only parts of an image are dotted.")
            self._fit(trainer, pool, 1, end)
        return model, trainer

    def calibrate(self, model: Model) -> tuple[Calibration, Accuracy]:
        """Calibrate on the teacher's points first, if any, since a few labels are a noisy guide."""
        validator = self.validator
        if inferred := self.data.inferred_validation:
            prior, _ = replace(validator, samples=inferred, quiet=True).calibrate(model)
            evidence = min(sum(area.count for area in inferred), _OBJECTS_TO_OVERRULE_TEACHER)
            enough = max(round(evidence), validator.enough_objects)
            validator = replace(validator, prior=prior, enough_objects=enough)
        return validator.calibrate(model)

    def _pool(self, labelled: list[LabelledArea]) -> ChunkPool:
        places = [place for item in labelled for place in plan_chunks(item, self.data.scale)]
        return ChunkPool(
            places, self.seed, None if self.steps else (self.deadline - time.monotonic()) / 10
        )

    def _model(self, pool: ChunkPool) -> Model:
        data = self.data
        scaled = data.training[0].scene.bands.value_range is not None
        imagery = describe_imagery(pool, data.scale, scaled, data.takes_grey)
        if self.recipe.training.rgb_share and imagery.bands > 3:
            imagery = msgspec.structs.replace(imagery, takes_rgb=True)
        scenes = {item.scene for item in data.training + data.validation}
        check_training_scenes(scenes, imagery, data.scale)
        architecture = self._architecture()
        if isinstance(self.start, Model):
            return continued_model(self.start, architecture, imagery)
        network = Network(architecture, imagery.mean, imagery.spread, self.start)
        return Model(Card(architecture, imagery), network)

    def _architecture(self) -> Architecture:
        base = self.earlier.card.architecture if self.earlier else self.recipe.architecture
        if self.data.counts_only:
            # Counts say nothing of positions, and the trunk would drift from under a PET head.
            return Architecture(base.trunk, base.gsp or GspSize(), None)
        if not base.pet and base.trunk.pyramid:  # A model that learned from counts gains PET.
            return msgspec.structs.replace(base, pet=self.recipe.architecture.pet)
        return base

    def _fit(self, trainer: Trainer, pool: ChunkPool, until: float, end: float) -> None:
        history = trainer.history
        settings = trainer.training, trainer.network, self.seed + history.steps
        sampler: BatchSource = Sampler(pool, *settings)
        if isinstance(trainer.network.trunk, Dinov2Trunk):
            seconds = math.inf if self.steps else _CACHING * max(end - time.monotonic(), 1)
            sampler = TokenCache([pool], *settings, seconds)
        steps = trainer.run(sampler, end - time.monotonic(), self.steps)
        with progress("Training") as report, closing(steps):
            for _ in steps:
                loss = f", loss {history.losses[-1]:.3f}" if history.losses else ""
                report(history.done, f"step {history.steps:,}{loss}")
                self.checkpoint.save_if_due(trainer)
                if history.done >= until:
                    break

    def _announce(self, trainer: Trainer, pool: ChunkPool) -> None:
        data, training = self.data, trainer.training
        objects = (sum(item.count for item in side) for side in (data.training, data.validation))
        log.info("Training on %.0f objects, and validating on %.0f.", *objects)
        on_objects = training.object_share * pool.emptiness
        patches = f"Patches of {training.patch_px} px, {on_objects:.0%} of them placed on objects"
        log.info(
            "Working resolution: %s. %s, %s.",
            data.scale,
            "Whole regions" if data.counts_only else patches,
            "turned to any angle" if training.turns == "any" else "kept upright",
        )
        network = trainer.network
        log.info(
            "A network of %s weights on the %s trunk%s.",
            f"{sum(weight.numel() for weight in network.parameters()):,}",
            network.architecture.trunk.name,
            " of --init" if self.earlier else "",
        )
