"""Where a scene lies, since one name can mean two files, and two names one file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from countgeo_pipeline.imagery.remote import is_remote


class ScenePath(NamedTuple):
    """A scene is the same one while either path is."""

    scene: str
    relative_path: str
    """From the output's folder. It holds when a project moves as a whole."""
    absolute_path: str
    """It holds when the output moves alone."""


def scene_paths(scenes: Iterable[str], out: Path) -> list[ScenePath]:
    folder = out.resolve().parent
    return [_place(scene, folder) for scene in scenes]


def missing_from(now: list[ScenePath], earlier: Iterable[ScenePath]) -> list[ScenePath]:
    relative, absolute = {p.relative_path for p in now}, {p.absolute_path for p in now}
    return [
        p for p in earlier if p.relative_path not in relative and p.absolute_path not in absolute
    ]


def moved(place: ScenePath, source: Path, out: Path) -> ScenePath:
    """A place that one output records, as another must."""
    if is_remote(place.scene):
        return place
    beside = source.resolve().parent / place.relative_path
    path = beside if beside.exists() else place.absolute_path
    return _place(str(path), out.resolve().parent)._replace(scene=place.scene)


def _place(scene: str, folder: Path) -> ScenePath:
    if is_remote(scene):
        return ScenePath(scene, scene, scene)
    # Links are followed, since one such as `latest` leads to another flight each week.
    path = Path(os.path.realpath(scene))
    relative = Path(os.path.relpath(path, folder)) if path.drive == folder.drive else path
    return ScenePath(scene, _text(relative), _text(path))


def _text(path: Path) -> str:
    """A GeoPackage holds UTF-8, which a folder's name need not be."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")
