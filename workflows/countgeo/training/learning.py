"""From a dataset to trained weights, within a budget."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass

import msgspec
import torch

from countgeo.counting.counter import Counter
from countgeo.inputs.compatibility import check_training_scenes
from countgeo.progress import progress
from countgeo.training.adapt import resolve_auto
from countgeo.training.dataset import Dataset, surroundings, with_inferred_labels
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Recipe
from countgeo.training.sampler import Sampler
from countgeo.training.start import continued_model, describe_imagery, pretrained_weights
from countgeo.training.trainer import Checkpoint, Trainer
from countgeo.training.validation import Validator
from countgeo_models.card import Card
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import Architecture, GspSize
from countgeo_models.network.network import Network
from countgeo_models.network.pretrained import Weights
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.chunks import plan_chunks

_FIRST_STEP = 0.6
"""The share of the schedule that runs before labels are inferred around the regions."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Learning:
    data: Dataset
    recipe: Recipe
    earlier: Model | None
    validator: Validator
    checkpoint: Checkpoint
    deadline: float
    """When training and validation must both be over, by `time.monotonic`."""
    steps: int | None
    """If given, train for this many steps, and ignore the deadline."""
    seed: int
    second_step: bool

    def run(self) -> tuple[Model, Trainer]:
        weights = None if self.earlier else pretrained_weights(self.recipe)
        with torch.random.fork_rng(devices=[]), closing(self._pool(self.data.training)) as pool:
            torch.manual_seed(self.seed)
            model = self._start(pool, weights)
            network = model.network.to(self.validator.device).to(memory_format=torch.channels_last)
            trainer = Trainer(
                network, resolve_auto(self.recipe.training, self.data.training, network.block_px)
            )
            self.checkpoint.resume(trainer)
            self._announce(trainer, pool)
            reserved_s = 0 if self.steps else 1.2 * self.validator.estimate_seconds(model)
            end = self.deadline - reserved_s - trainer.history.seconds
            if not self.steps and end - time.monotonic() < reserved_s:
                log.warning("Reading and validation take most of --max-time. Pass a longer one.")

            rings = surroundings(self.data) if self.second_step and network.pet else []
            if any(ring.region.area >= 1 for ring in rings):
                self._fit(trainer, pool, _FIRST_STEP, end)
                calibration, device = self.validator.calibrate(model)[0], self.validator.device
                counter = Counter(model, self.data.scale, device, calibration=calibration)
                widened = with_inferred_labels(self.data, rings, counter)
                pool.loaded.clear()
                with closing(self._pool(widened)) as wider_pool:
                    self._fit(trainer, wider_pool, 1, end)
            else:
                if self.second_step:
                    log.warning(
                        "--second-step does nothing unless only parts of an image are dotted."
                    )
                self._fit(trainer, pool, 1, end)
        return model, trainer

    def _pool(self, labelled: list[LabelledArea]) -> ChunkPool:
        places = [place for item in labelled for place in plan_chunks(item, self.data.scale)]
        return ChunkPool(
            places, self.seed, None if self.steps else (self.deadline - time.monotonic()) / 10
        )

    def _start(self, pool: ChunkPool, weights: Weights | None) -> Model:
        data = self.data
        scaled = data.training[0].scene.bands.value_range is not None
        imagery = describe_imagery(pool, data.scale, scaled, data.takes_grey)
        if self.recipe.training.rgb_share and imagery.bands > 3:
            imagery = msgspec.structs.replace(imagery, takes_rgb=True)
        scenes = {item.scene for item in data.training + data.validation}
        check_training_scenes(scenes, imagery, data.scale)
        architecture = self._architecture()
        if self.earlier:
            return continued_model(self.earlier, architecture, imagery)
        network = Network(architecture, imagery.mean, imagery.spread, weights)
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
        sampler = Sampler(pool, trainer.training, trainer.network, self.seed + history.steps)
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
