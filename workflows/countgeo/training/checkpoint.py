"""A run's state, saved beside the output so that the same command can resume the run."""

import logging
import pickle
import time
from pathlib import Path
from typing import Any

import torch

from countgeo.training.trainer import Trainer
from countgeo_pipeline.output.files import replacing

_SAVE_EVERY_S = 30

log = logging.getLogger("countgeo")


class Checkpoint:
    def __init__(self, out: Path, identity: str) -> None:
        """`identity` changes with the data and the settings. No other run's state is resumed."""
        self._path, self._identity = out.with_name(f".{out.name}.checkpoint"), identity
        self._saved = time.monotonic()
        self._stages = self._load()
        self.earlier_s = sum(stage["history"]["seconds"] for stage in self._stages)
        """How long the stopped run had trained."""

    def resume(self, stage: int, trainer: Trainer) -> None:
        if stage < len(self._stages):
            trainer.restore(self._stages[stage])

    def keep(self, stage: int, trainer: Trainer) -> None:
        """Note a stage's state, and write the file if that is due."""
        is_due = time.monotonic() - self._saved >= _SAVE_EVERY_S
        if is_due or trainer.history.done >= 1:
            self._stages[stage : stage + 1] = [trainer.state()]
        if is_due:
            with replacing(self._path) as draft:
                torch.save({"identity": self._identity, "stages": self._stages}, draft)
            self._saved = time.monotonic()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def _load(self) -> list[dict[str, Any]]:
        try:
            saved = torch.load(self._path, map_location="cpu", weights_only=True)
        except (FileNotFoundError, EOFError, RuntimeError, pickle.UnpicklingError):
            return []
        if saved["identity"] != self._identity:
            log.warning("A stopped run had other data or options, so training starts afresh.")
            return []
        log.info("Resuming a stopped run.")
        return list(saved["stages"])
