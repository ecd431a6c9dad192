"""Progress on stderr: a bar on a terminal, and plain lines in a job's log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Report = Callable[[float, str], None]
"""Called with the fraction of the work that is done, and a remark to show."""

_LINE_EVERY_S = 30

log = logging.getLogger("countgeo")


@contextmanager
def progress(title: str) -> Iterator[Report]:
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield _lines(title)
        return
    columns = (
        title,
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        "left",
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task("", total=1)
        yield lambda done, remark: bar.update(task, completed=done, description=remark)


def _lines(title: str) -> Report:
    started = written = time.monotonic()

    def report(done: float, remark: str) -> None:
        nonlocal written
        now = time.monotonic()
        if done and now - written >= _LINE_EVERY_S:
            left = timedelta(seconds=round((now - started) * max(1 - done, 0) / done))
            log.info("%s: %.0f%%, %s left%s", title, 100 * done, left, remark and f", {remark}")
            written = now

    return report
