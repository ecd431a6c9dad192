"""Ctrl-C ends every command with status 130, and no traceback."""

import os
import signal
from functools import partial

import pytest

import countgeo
from countgeo.cli.main import cli
from tests.workflows.rig import PATIENCE_S, run_cli, until


@pytest.mark.parametrize("command", cli.commands)
def test_every_command(command, monkeypatch):
    def interrupted(**arguments):
        raise KeyboardInterrupt

    monkeypatch.setitem(vars(countgeo), command, interrupted)
    assert run_cli(command, *["a.tif"] * (command != "demo")).exit_code == 130


def test_while_worker_processes_start(job, processes):
    # A shell starts background jobs, such as perhaps these tests, with Ctrl-C ignored.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    run = processes.countgeo(
        "infer", "--config", "job.toml", "--workers", 2, start_new_session=True, preexec_fn=restore
    )

    def is_importing(child):
        return "spawn_main" in " ".join(child.cmdline()) and child.cpu_times().user > 0.1

    until(lambda: any(map(is_importing, run.children())))
    os.killpg(run.pid, signal.SIGINT)  # A terminal signals every process of the job.
    _, errors = run.communicate(timeout=PATIENCE_S)
    assert "Traceback" not in errors
    assert run.returncode == 130
    assert not (job / "counts.gpkg").exists()
