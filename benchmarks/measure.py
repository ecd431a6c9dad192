"""Timing a whole command, and watching the memory of all its processes."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

COUNTGEO = (sys.executable, "-m", "countgeo")


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gib: float
    """The most resident memory that the process and its children held together."""
    stdout: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gib:.2f} GiB"


def measure(command: Sequence[object], **popen: object) -> Measured:
    with tempfile.TemporaryFile("w+") as stdout:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, **popen)
        family, polls = [process], 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if polls % 20 == 0:
                    family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            polls += 1
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        stdout.seek(0)
        return Measured(seconds, peak / 2**30, stdout.read())


def median_of(repeats: int, run: Callable[[], Measured]) -> Measured:
    """The median time, and the highest peak."""
    runs = [run() for _ in range(repeats)]
    seconds = statistics.median(run.seconds for run in runs)
    return Measured(seconds, max(run.peak_gib for run in runs), runs[-1].stdout)
