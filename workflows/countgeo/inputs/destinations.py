"""Checks on the path given to --out, made before any work."""

from collections.abc import Iterable
from pathlib import Path

from countgeo.errors import InputError
from countgeo_pipeline.output.files import check_destination


def check_replaceable(out: Path, overwrite: bool, inputs: Iterable[str | Path | None] = ()) -> None:
    check_destination(out, inputs)
    if out.exists() and not overwrite:
        raise InputError(
            f"{out} exists, and would be lost. Pass --overwrite, or choose another --out."
        )


def check_geopackage(out: Path, inputs: Iterable[str | Path | None]) -> None:
    check_destination(out, inputs)
    if out.suffix.lower() != ".gpkg":
        raise InputError(f"The output is a GeoPackage, so --out {out} must end in .gpkg.")
