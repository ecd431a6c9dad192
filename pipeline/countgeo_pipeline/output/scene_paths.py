"""The paths by which an output recognises its scenes when files or the current folder change."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from countgeo_pipeline.imagery.remote import is_remote


class ScenePath(NamedTuple):
    """A scene's name and paths. Two scenes are the same if either path matches."""

    scene: str
    relative_path: str
    """Relative to the output's folder, so it stays valid when the whole project moves."""
    absolute_path: str
    """This stays valid when only the output moves."""


def scene_paths(scenes: Iterable[str], out: Path) -> list[ScenePath]:
    folder = out.resolve().parent
    return [_scene_path(scene, folder) for scene in scenes]


def missing_from(now: list[ScenePath], earlier: Iterable[ScenePath]) -> list[ScenePath]:
    relative, absolute = {p.relative_path for p in now}, {p.absolute_path for p in now}
    return [
        p for p in earlier if p.relative_path not in relative and p.absolute_path not in absolute
    ]


def moved(place: ScenePath, source: Path, out: Path) -> ScenePath:
    """Convert the paths stored in the output `source` to those that `out` should store."""
    if is_remote(place.scene):
        return place
    beside = source.resolve().parent / place.relative_path
    path = beside if beside.exists() else place.absolute_path
    return _scene_path(str(path), out.resolve().parent)._replace(scene=place.scene)


def _scene_path(scene: str, folder: Path) -> ScenePath:
    if is_remote(scene):
        return ScenePath(scene, scene, scene)
    # Links are followed, since one such as `latest` leads to another flight each week.
    path = Path(os.path.realpath(scene))
    relative = Path(os.path.relpath(path, folder)) if path.drive == folder.drive else path
    return ScenePath(scene, _text(relative), _text(path))


def _text(path: Path) -> str:
    """A path as valid UTF-8, which a GeoPackage needs. Other bytes are escaped."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")
