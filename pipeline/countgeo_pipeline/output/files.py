"""Writing a file so that it appears whole or not at all."""

import glob
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.remote import display_name, is_connection_string, is_remote

log = logging.getLogger("countgeo")


def as_url(path: Path) -> str | None:
    """The URL that a path was made from, if any, without its secrets. `Path` turns // into /."""
    text = path.as_posix()
    is_url = is_remote(text) or is_connection_string(text)
    return display_name(text).replace(":/", "://", 1) if is_url else None


def check_destination(
    path: Path, inputs: Iterable[str | Path | None] = (), option: str = "--out"
) -> None:
    """Refuse, before any work, a place that cannot or must not be written."""
    if url := as_url(path):
        raise InputError(f"{url} is a URL. Give {option} a local path, and upload the result.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give {option} a file name.")
    if path.exists() and any(map(path.samefile, filter(os.path.exists, filter(None, inputs)))):
        raise InputError(f"{path} is one of the inputs. Choose another {option}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path} cannot be written, since {folder} is not a writable folder.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds."""
    path = path.resolve()  # If it is a symbolic link, replace its target.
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


def file_state(path: Path) -> str:
    """A file's size and modification time as text, or "" if it does not exist."""
    return f"{path.stat().st_size}@{path.stat().st_mtime_ns}" if path.exists() else ""


def keep_dated_copy(path: Path, reason: str) -> None:
    copy = path.with_stem(f"{path.stem}.{datetime.now():%Y-%m-%d-%H%M%S-%f}")
    with replacing(copy) as draft:
        shutil.copyfile(path, draft)
    log.warning("%s %s. It is kept as %s.", path, reason, copy)


def remove_drafts(path: Path) -> None:
    """Remove what `replacing` was writing when its process was killed."""
    stem, suffix = glob.escape(path.stem), glob.escape(path.suffix)
    for draft in path.parent.glob(f".{stem}.{'[0-9a-f]' * 8}.part{suffix}"):
        draft.unlink()


@contextmanager
def explaining(path: Path, fix: str = "Check that its disk has room") -> Iterator[None]:
    """Add the path and a fix to any `OSError` that the block raises."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write {path} ({error.strerror or error}). {fix}, and run the same command "
            "again: finished tiles are saved."
        ) from error
