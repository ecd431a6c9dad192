"""Filling a template, and writing it as one file."""

import base64
import hashlib
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import jinja2
from markupsafe import Markup

import countgeo
from countgeo.errors import InputError
from countgeo_pipeline.output.files import check_destination, keep_dated_copy, replacing

_TEMPLATES = Path(__file__).with_name("templates")
_FOOTER = b"<footer>Written by countgeo "


def check_report(path: Path, overwrite: bool, others: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before any work, a report that cannot be written. `others` are the run's files."""
    check_destination(path, option="the report")
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is a web page, so {path} must end in .html.")
    if any(other and os.path.realpath(other) == str(path.resolve()) for other in others):
        raise InputError(f"{path} is another of this command's files. Give the report its own.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists, and would be lost. Pass --overwrite, or another name.")


def write_page(
    path: Path, overwrite: bool, template: str, scripts: Iterable[str] = (), **values: object
) -> None:
    """Write a page whose Content Security Policy allows only `scripts`, and no requests."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = figure
    script = "\n".join((_TEMPLATES / name).read_text("utf-8") for name in scripts)
    text = environment.get_template(template).render(
        values,
        script=Markup(script),
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=countgeo.__version__,
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )
    with replacing(path) as draft:
        draft.write_text(text, "utf-8", errors="replace", newline="\n")
        check_report(path, overwrite)  # Another run may have finished meanwhile.
        if path.exists() and _FOOTER not in path.read_bytes():
            keep_dated_copy(path, "was not a report of countgeo's")


def data_url(kind: str, content: bytes) -> Markup:
    return Markup(f"data:{kind};base64,{base64.b64encode(content).decode()}")


def figure(value: float | None, decimals: int = 0) -> str:
    return "\N{EN DASH}" if value is None or value != value else f"{value:z,.{decimals}f}"
