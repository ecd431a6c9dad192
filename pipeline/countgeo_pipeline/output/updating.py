"""Writing layers into a GeoPackage that may hold a user's own layers, tiles, styles or projects."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.digests import digest_layers
from countgeo_pipeline.output.files import explaining, file_state, keep_dated_copy, replacing
from countgeo_pipeline.output.geopackage import (
    Layer,
    check_closed,
    column_names,
    connect,
    is_geopackage,
    layer_names,
    query,
    write_layer,
)


@dataclass
class Draft:
    """A GeoPackage that is being written, and will replace another."""

    path: Path
    loss: str | None = None
    """What the earlier file holds that this will not. If set, that file is kept as a dated copy."""


@contextmanager
def updating(out: Path, template: Path | None = None) -> Iterator[Draft]:
    """Yield a copy of `out`, or else of `template`, to write to. It replaces `out` at the end."""
    # SQLite's locks fail on some network file systems, so the file is built on local disk.
    with tempfile.TemporaryDirectory(prefix="countgeo-") as folder:
        draft, before = Draft(Path(folder, "draft.gpkg")), file_state(out)
        check_closed(out)
        if not (is_usable := is_geopackage(out)):
            draft.loss = "could not be read as a GeoPackage"
        with explaining(draft.path, "Make room there or set TMPDIR to a larger disk"):
            if start := (out if is_usable else template):
                shutil.copyfile(start, draft.path)
            earlier = _lower_names(draft.path)
            yield draft
        # pyogrio starts a new file if GDAL cannot open the old one.
        if not earlier <= _lower_names(draft.path):
            draft.loss = "had layers that could not be carried over"
        with explaining(out), replacing(out) as beside:
            shutil.copyfile(draft.path, beside)
            check_closed(out)
            if file_state(out) != before:
                draft.loss = "changed while the new file was written"
            if draft.loss and out.exists() and out.stat().st_size:
                keep_dated_copy(out, draft.loss)


def check_names_free(out: Path, layers: Mapping[str, str | None]) -> None:
    """Refuse a GeoPackage in which a user's own layer has the name of one that is to be written.

    `layers` gives, for each name, a column by which countgeo's layer of that name is recognised.
    With None, any layer but raster tiles may be replaced.
    """
    for name, column in layers.items() if is_geopackage(out) else ():
        present = column_names(out, name)
        if "tile_data" in present or (present and column and column not in present):
            raise InputError(
                f"{out} has a layer named {name} that this command did not write, and that would "
                "be lost. Rename that layer, or choose another --out."
            )


def check_layer_replaceable(out: Path, name: str, column: str | None, overwrite: bool) -> None:
    """Refuse, before any work, what `save_layer` must not replace. Adding a layer is allowed."""
    if not out.exists():
        return
    check_closed(out)
    check_names_free(out, {name: column})
    if not overwrite and (not is_geopackage(out) or column_names(out, name)):
        what = f"The layer {name} of {out}" if is_geopackage(out) else out
        raise InputError(
            f"{what} exists, and would be lost. Pass --overwrite, or choose another --out."
        )


def save_layer(out: Path, layer: Layer) -> None:
    """Add or replace one layer. A dated copy is kept unless the old layer is as we wrote it."""
    with updating(out) as draft:
        if layer.name in _lower_names(draft.path):
            sql = "SELECT description FROM gpkg_contents WHERE lower(table_name) = ?"
            if query(draft.path, sql, layer.name) != [(_signature(draft.path, layer.name),)]:
                draft.loss = f"had a layer {layer.name} that may be your own work"
        write_layer(draft.path, layer)
        sql = "UPDATE gpkg_contents SET description = ? WHERE table_name = ?"
        signature = _signature(draft.path, layer.name)
        try:
            with connect(draft.path) as database, database:
                database.execute(sql, (signature, layer.name))
        except sqlite3.Error as error:
            raise OSError(f"the {layer.name} layer failed: {error}") from error


def _signature(path: Path, layer: str) -> str:
    """A layer's description. It holds a hash, which shows whether a user has edited the layer."""
    return f"Written by countgeo ({digest_layers(path, [layer])[:12]})"


def _lower_names(path: Path) -> set[str]:
    return {name.lower() for name in layer_names(path)} if path.exists() else set()
