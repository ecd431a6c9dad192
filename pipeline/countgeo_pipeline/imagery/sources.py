"""Turning the files, folders, globs and URLs that users give into a list of images."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.remote import display_name
from countgeo_pipeline.imagery.remote import is_remote as is_remote

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

IMAGE_SUFFIXES = frozenset({".tif", ".tiff", ".vrt", ".png", ".jpg", ".jpeg", ".jp2"})
_WILDCARD = re.compile(r"[*?\[]")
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
    images = sorted(found.values(), key=display_name)
    for first, second in pairwise(map(display_name, images)):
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
    """The files in a folder and its subfolders, without hidden ones such as macOS's `._` files.

    Links are followed. A broken link to a file stays in the list, so that it fails when opened.
    """
    files, seen, waiting = [], set(), deque([folder])
    while waiting:
        current = waiting.popleft()
        if (real := current.resolve()) in seen:
            continue
        seen |= {real, *real.parents} if current == folder else {real}  # Skip links to parents.
        _check_readable(current)
        for path in sorted(current.iterdir()):
            if path.name.startswith(".") or path.name == "lost+found":
                continue
            # Unlike Path's, these tests do not raise where a link leads somewhere forbidden.
            is_folder, is_file = os.path.isdir(path), os.path.isfile(path)  # noqa: PTH112, PTH113
            if is_folder:  # Visit links last, so that a folder is listed under its real name.
                (waiting.append if path.is_symlink() else waiting.appendleft)(path)
            elif is_file or (path.is_symlink() and path.suffix):
                files.append(path)
            elif path.is_symlink():
                raise InputError(f"{path} is a broken link, perhaps to a folder. Mend it.")
    return sorted(files)


def _check_readable(folder: Path) -> None:
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"The folder {folder} cannot be read. Change its permissions, or move it.")


def as_glob(pattern: Path) -> str:
    """Escape the part of a pattern that exists, so that a folder named `a[1]` means itself."""
    real = next((path for path in (pattern, *pattern.parents) if os.path.lexists(path)), Path())
    return str(glob.escape(str(real)) / pattern.relative_to(real))


def _matches(pattern: Path) -> list[Path]:
    found = glob.glob(as_glob(pattern), recursive=True)  # noqa: PTH207 (may be absolute)
    return list(map(Path, found))


def _expand(source: str) -> list[str]:
    if is_remote(source) or Path(source).is_file():
        return [source]
    if Path(source).is_dir():
        paths = files_under(Path(source))
    elif _WILDCARD.search(source):
        for level in (Path(source), *Path(source).parents):
            if _WILDCARD.search(level.name):  # A glob silently skips folders that it cannot list.
                for folder in filter(Path.is_dir, _matches(level.parent)):
                    _check_readable(folder)
        matches = _matches(Path(source))
        paths = [file for m in matches for file in (files_under(m) if m.is_dir() else [m])]
    else:
        return [source]
    images = [str(path) for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        # A URL that lacks its scheme looks like a glob, since its query starts with a ?.
        name = re.sub(r"(?s)\?[\w-]+=.*", "?...", display_name(source))
        raise InputError(f"{name} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return images
