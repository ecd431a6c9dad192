"""Writing a file so that it appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from countgeo_pipeline.errors import InputError


def check_destination(path: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before any work, a place that cannot or must not be written."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name.")
    if path.exists() and any(i and Path(i).exists() and path.samefile(i) for i in inputs):
        raise InputError(f"{path} is one of the inputs. Choose another --out.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path} cannot be written, since {folder} is not a writable folder.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a name beside `path` to write to, and rename it into place if all goes well."""
    path = path.resolve()  # Write through a link, and leave the link.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.part{path.suffix}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
