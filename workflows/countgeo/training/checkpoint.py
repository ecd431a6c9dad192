"""Saving a training run beside its output, so that the same command can resume it."""

import logging
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from countgeo.training.trainer import Trainer
from countgeo_pipeline.output.files import replacing

_SAVE_EVERY_S = 30

log = logging.getLogger("countgeo")


@dataclass
class Checkpoint:
    out: Path
    identity: str
    """Changes with the data and the settings. Another run's checkpoint is never resumed."""
    _saved: float = field(default_factory=time.monotonic)

    @property
    def path(self) -> Path:
        return self.out.with_name(f".{self.out.name}.checkpoint")

    def resume(self, trainer: Trainer) -> None:
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except (FileNotFoundError, EOFError, RuntimeError, pickle.UnpicklingError):
            return
        if state["identity"] == self.identity:
            trainer.restore(state)
            log.info("Resuming a stopped run from %.0f%%.", 100 * trainer.history.done)
        else:
            log.warning("A stopped run had other data or options, so training starts afresh.")

    def save_if_due(self, trainer: Trainer) -> None:
        if time.monotonic() - self._saved >= _SAVE_EVERY_S:
            with replacing(self.path) as draft:
                torch.save(trainer.state() | {"identity": self.identity}, draft)
            self._saved = time.monotonic()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
