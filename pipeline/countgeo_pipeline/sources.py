"""Turning the files, folders, globs and URLs that users give into a list of images."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.remote import is_remote as is_remote
from countgeo_pipeline.remote import shown

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

IMAGE_SUFFIXES = frozenset({".tif", ".tiff", ".vrt", ".png", ".jpg", ".jpeg", ".jp2"})
_COWC_ANNOTATION = re.compile(r"_annotated_(cars|negatives)\.png$", re.IGNORECASE)


def find_images(sources: Sources) -> list[str]:
    """Every image once, in sorted order, spelled as it was given.

    A missing file stays in the list, so that it is reported as a failed scene.
    """
    found: dict[str, str] = {}
    for source in as_list(sources):
        for path in _expand(source):
            if not _COWC_ANNOTATION.search(path):
                found.setdefault(path if is_remote(path) else os.path.realpath(path), path)
    if not found:
        raise InputError("No images were given. Pass files, folders, globs or URLs.")
    images = sorted(found.values(), key=shown)
    for first, second in pairwise(map(shown, images)):
        if first == second:
            raise InputError(
                f"{first} is given twice, with different queries or passwords. A URL is known by "
                "its path, so give each scene a path of its own."
            )
    return images


def as_list(sources: Sources) -> list[str]:
    return [
        os.fspath(s) for s in ([sources] if isinstance(sources, str | os.PathLike) else sources)
    ]


def files_under(folder: Path) -> list[Path]:
    """The files in a folder and its subfolders, without hidden ones such as macOS's `._` twins."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    )


def _expand(source: str) -> list[str]:
    if is_remote(source) or Path(source).is_file():
        return [source]
    if Path(source).is_dir():
        paths = files_under(Path(source))
    elif re.search(r"[*?\[]", source):
        matches = map(Path, glob.glob(source, recursive=True))  # noqa: PTH207 (may be absolute)
        paths = [file for m in matches for file in (files_under(m) if m.is_dir() else [m])]
    else:
        return [source]
    images = [str(path) for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{source} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return images
