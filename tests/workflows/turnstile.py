"""Loaded into the tests' workers, to record each tile and to hold a run still at a chosen one."""

import os
import time
from pathlib import Path

from countgeo.counting.counter import Counter


class Turnstile:
    def __init__(self, folder):
        self._log, self._limit = Path(folder, "tiles.log"), Path(folder, "limit")
        self._log.touch()

    @property
    def passed(self):
        """For each tile that a worker has begun to count, that worker's process."""
        return [int(pid) for pid in self._log.read_text().split()]

    def reset(self):
        self._log.write_text("")
        self.open()

    def close_after(self, tiles):
        self._limit.write_text(str(tiles))

    def open(self):
        self._limit.write_text("")

    def enter(self, tiles):
        while (limit := self._limit.read_text()) and len(self.passed) >= int(limit):
            time.sleep(0.05)
        with self._log.open("a") as log:
            log.write(f"{os.getpid()}\n" * len(tiles))


def dask_setup(worker):
    turnstile, count = Turnstile(os.environ["TURNSTILE"]), Counter.count

    def count_in_turn(self, tiles):
        turnstile.enter(tiles)
        return count(self, tiles)

    Counter.count = count_in_turn
