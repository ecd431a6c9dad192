"""The `countgeo` command: its log, and how errors become messages and exit statuses."""

import gc
import logging
import os
import signal
import sys
import time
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
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if command := super().get_command(ctx, cmd_name):
            command.allow_extra_args = True  # `prints_result` refuses them.
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would exit with status 1.
            raise SystemExit(128 + signal.SIGINT) from None
        except (InputError, ModelError) as error:
            raise _Refusal(str(error)) from error
        except (ClusterError, OSError, FloatingPointError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException(str(error) or "This machine ran out of memory.") from error


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since a progress bar stands in for it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.title()}: "
        when = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="seconds")
        stamp = "" if sys.stderr.isatty() else f"{when} "  # A job's log is read days later.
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


class _Stopper:
    """Raises on SIGTERM or Ctrl-C, so that drafts are removed and SLURM jobs are cancelled."""

    status: int | None = None
    _first_s = 0.0

    def __call__(self, number: int, frame: object) -> None:
        if self.status is None:
            self.status, self._first_s = 128 + number, time.monotonic()
            raise SystemExit(self.status)
        # SLURM, systemd and `timeout` signal twice. A later Ctrl-C is a user who will not wait.
        if number == signal.SIGINT and time.monotonic() - self._first_s > 1:
            os._exit(self.status)


def main() -> None:
    stopper = _Stopper()
    signal.signal(signal.SIGTERM, stopper)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # As it is in a shell's background job.
        signal.signal(signal.SIGINT, stopper)
    # Importing torch makes a million lasting objects. Searching them for cycles, again and again
    # as they are made and once more at exit, takes a second.
    gc.set_threshold(100_000)
    try:
        # On Windows, Click would expand wildcards and variables in every path.
        cli(prog_name="countgeo", windows_expand_args=False)
    finally:
        gc.freeze()
        if stopper.status:  # A library may have turned the handler's exception into another.
            raise SystemExit(stopper.status)
