"""Running the stages of a schedule one after another, within a budget."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, field

import msgspec

from countgeo.progress import Report
from countgeo.training.balance import balance_heads
from countgeo.training.checkpoint import Checkpoint
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Training
from countgeo.training.sampler import Sampler
from countgeo.training.schedule import Stage, steps_of
from countgeo.training.token_cache import TokenStream
from countgeo.training.trainer import History, Trainer
from countgeo_models.card import Calibration
from countgeo_models.network.dinov2 import Dinov2Trunk
from countgeo_models.network.network import Network
from countgeo_models.training.weights import copy_of

_MAX_BALANCING_PX = 2**21
_BALANCING_SHARE = 0.1
"""The most of a stage's time for balancing its heads."""
_BALANCING_PATCH_PX, _BALANCING_BATCH = 256, 4


@dataclass
class StageRunner:
    stages: list[Stage]
    training: Training
    duplicates: Calibration
    checkpoint: Checkpoint
    seed: int
    steps: int | None
    """If given, the stages share this many steps, and the clock is ignored."""
    seconds_per_px: float
    """How long the network takes to count, or 0 if the clock is ignored."""
    report: Report
    histories: list[History] = field(default_factory=list)

    @property
    def upcoming(self) -> Stage:
        return self.stages[len(self.histories)]

    def run(self, start: Network, pool: ChunkPool, end: float) -> Network:
        """Train a copy of `start` for the next stage. All that are left must be over by `end`."""
        index, stage = len(self.histories), self.upcoming
        trainer = Trainer(copy_of(start), self.training, stage)
        self.checkpoint.resume(index, trainer)
        steps = steps_of(self.stages, self.steps)[index] if self.steps else None
        history, later = trainer.history, sum(s.share for s in self.stages[index + 1 :])
        if history.done < 1:
            own = stage.share * (1 - history.done)
            seconds = (end - self.checkpoint.earlier_s - time.monotonic()) * own / (own + later)
            balancing_px: float = min(3 * pool.labelled_px, _MAX_BALANCING_PX)
            if self.seconds_per_px:
                balancing_px = min(balancing_px, _BALANCING_SHARE * seconds / self.seconds_per_px)
            if steps != 0:
                stage_end = time.monotonic() + seconds - balancing_px * self.seconds_per_px
                self._train(trainer, pool, stage_end, steps)
                if stage.finishes_a_network:
                    self._balance(trainer.network, pool, balancing_px)
        history.done = 1
        self.checkpoint.keep(index, trainer)
        self.histories.append(history)
        return trainer.network.eval()

    def _train(self, trainer: Trainer, pool: ChunkPool, end: float, steps: int | None) -> None:
        index, history = len(self.histories), trainer.history
        kind = TokenStream if isinstance(trainer.network.trunk, Dinov2Trunk) else Sampler
        seed = self.seed + 1_000_000 * index + history.steps
        source = kind(pool, self.training, trainer.network, seed)
        earlier_steps = sum(each.steps for each in self.histories)
        earlier_share = sum(stage.share for stage in self.stages[:index])
        with closing(trainer.run(source, end - time.monotonic(), steps)) as training:
            for _ in training:
                done = earlier_share + self.upcoming.share * history.done
                self.report(done, f"step {earlier_steps + history.steps:,}")
                if history.done < 1:
                    self.checkpoint.keep(index, trainer)

    def _balance(self, network: Network, pool: ChunkPool, pixels: float) -> None:
        side = _BALANCING_PATCH_PX + -_BALANCING_PATCH_PX % network.heads_block_px
        plain = msgspec.structs.replace(
            self.training.unspoiled(), patch_px=side, batch=_BALANCING_BATCH
        )
        count = max(math.ceil(pixels / side**2 / _BALANCING_BATCH), 1)
        sampler = Sampler(pool, plain, network, self.seed)
        balance_heads(network, (sampler.draw(1)[0]() for _ in range(count)), self.duplicates)
