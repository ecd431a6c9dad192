"""Reading a GeoPackage that a GIS has open."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from countgeo.errors import InputError
from countgeo_pipeline.output.files import as_url
from countgeo_pipeline.output.geopackage import connect, is_being_edited


@contextmanager
def as_saved(path: Path) -> Iterator[Path]:
    """The file itself or, while it is open, a copy that holds the edits saved so far."""
    if as_url(path) or not (path.is_file() and is_being_edited(path)):
        yield path
        return
    with TemporaryDirectory(prefix="countgeo-") as folder:
        copy = Path(folder, path.name)
        try:
            with connect(path.resolve(), mode="ro") as source, connect(copy) as target:
                # Take the lock here, with a time limit. The backup would wait for ever.
                source.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
                source.backup(target)
        except sqlite3.Error as error:
            raise InputError(
                f"{path} is open in another program, such as QGIS, and cannot be copied "
                f"({error}). Close it there first."
            ) from None
        yield copy
