import logging
import os
import pty
import re

from countgeo import progress as module
from countgeo.progress import progress
from tests.workflows.rig import run_cli


def test_plain_lines_without_a_terminal(monkeypatch, caplog):
    monkeypatch.setattr(module, "_LINE_EVERY_S", 0)
    monkeypatch.setattr(logging.getLogger("countgeo"), "propagate", True)
    with caplog.at_level(logging.INFO, "countgeo"), progress("Counting") as report:
        report(0.25, "1 of 4 Mpx")
    line = caplog.messages[-1]
    assert line.startswith("Counting: 25%, ")
    assert line.endswith(" left, 1 of 4 Mpx")


def test_log_lines_without_a_terminal_tell_the_time(job):
    (job / "scenes/b.tif").write_text("not an image")
    log = run_cli("infer", "scenes").stderr
    assert re.search(r"^\d{4}-\d\d-\d\dT[\d:]{8}[+-][\d:]{5} Error: scenes/b.tif", log, re.M)


def test_a_bar_on_a_terminal(monkeypatch, caplog):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(terminal, "w") as stderr, os.fdopen(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr("sys.stderr", stderr)
        with caplog.at_level(logging.INFO, "countgeo"), progress("Counting") as report:
            report(0.25, "[1 of 4]")
        text = b""
        while b"[1 of 4]" not in text:
            text += shown.read(4096)
    assert b"25%" in text
