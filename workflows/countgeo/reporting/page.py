"""Filling a template, and writing it as one file."""

import base64
import hashlib
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import jinja2
from markupsafe import Markup

import countgeo
from countgeo.errors import InputError
from countgeo_pipeline.imagery.remote import without_secrets
from countgeo_pipeline.output.files import check_destination, replacing

_TEMPLATES = Path(__file__).with_name("templates")


def check_report(path: Path, overwrite: bool, others: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before any work, a report that cannot be written. `others` are the run's files."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is a web page, so {path} must end in .html.")
    check_destination(path, option="the report")
    if any(other and Path(other).resolve() == path.resolve() for other in others):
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
        finalize=lambda value: censored(value) if type(value) is str else value,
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


def censored(text: str) -> str:
    """Any text, without the passwords and tokens of the URLs in it."""
    if ":/" not in text and "/vsi" not in text:
        return text
    return re.sub(r"(/vsi|:/)\S+", lambda url: without_secrets(url[0]), text)


def data_url(kind: str, content: bytes) -> Markup:
    return Markup(f"data:{kind};base64,{base64.b64encode(content).decode()}")


def figure(value: float | None, decimals: int = 0) -> str:
    return "\N{EN DASH}" if value is None or value != value else f"{value:z,.{decimals}f}"
