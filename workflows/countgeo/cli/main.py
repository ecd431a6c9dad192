"""The `countgeo` command: its log, and how errors become messages and exit statuses."""

import gc
import logging
import signal
import sys
from datetime import datetime
from typing import Any

import click

import countgeo
from countgeo.cli.demo import demo
from countgeo.cli.evaluate import evaluate
from countgeo.cli.infer import infer
from countgeo.cli.inspect import inspect
from countgeo.cli.plots import plots
from countgeo.cli.recount import recount
from countgeo.cli.refine import refine
from countgeo.cli.report import report
from countgeo.cli.train import train
from countgeo.errors import ClusterError, InputError, ModelError


class _Refusal(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, ModelError) as error:
            raise _Refusal(str(error)) from error
        except (ClusterError, OSError, FloatingPointError) as error:
            raise click.ClickException(str(error)) from error


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since a progress bar stands in for it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.title()}: "
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="seconds")
        stamp = "" if sys.stderr.isatty() else f"{time} "  # A job's log is read days later.
        print(stamp + level + record.getMessage(), file=sys.stderr, flush=True)


@click.group(
    cls=_Commands,
    commands=[demo, evaluate, infer, inspect, plots, recount, refine, report, train],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
)
@click.version_option(countgeo.__version__, prog_name="countgeo")
def cli() -> None:
    """Count and locate objects in very large GeoTIFFs."""
    log = logging.getLogger("countgeo")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.INFO)


def _stop(number: int, frame: object) -> None:
    """Exit by an exception, so that half-written files are removed and SLURM jobs cancelled."""
    signal.signal(number, signal.SIG_IGN)  # SLURM and systemd may signal again meanwhile.
    raise SystemExit(128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    # Importing torch makes a million lasting objects. Searching them for cycles, again and again
    # as they are made and once more at exit, takes a second.
    gc.set_threshold(100_000)
    try:
        cli(prog_name="countgeo")
    finally:
        gc.freeze()
