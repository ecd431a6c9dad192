"""Finding the scenes of an earlier run again."""

import os
from collections.abc import Sequence
from pathlib import Path

from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.imagery.remote import display_name, is_remote
from countgeo_pipeline.imagery.scene import Scene, open_scene
from countgeo_pipeline.output.reader import Output, SceneRow


class SceneFinder:
    def __init__(self, output: Output, folder: Path, offered: Sequence[str]) -> None:
        """`folder` is the GeoPackage's. `offered` are the images that the user gave as --scenes."""
        self._output, self._folder = output, folder
        self._moved = _paired([scene.name for scene in output.scenes], offered)
        self._opened: dict[str, Scene] = {}
        self.lost: dict[str, str] = {}
        """Why each scene that was wanted cannot be shown."""

    def open(self, row: SceneRow) -> Scene | None:
        if row.name not in self._opened and row.name not in self.lost:
            try:
                self._opened[row.name] = self._find(row)
            except SceneError as error:
                self.lost[row.name] = error.cause
        return self._opened.get(row.name)

    def _find(self, row: SceneRow) -> Scene:
        _, relative, absolute = row.path
        if row.name in self._moved:
            places = [self._moved[row.name]]
        elif is_remote(absolute):
            places = [absolute]
        else:
            places = list(filter(os.path.isfile, [str(self._folder / relative), absolute]))
        cause = "has moved, or is gone."
        for place in places:
            scene = open_scene(place, self._output.settings)
            footprint = scene.footprint(self._output.crs)
            if footprint.hausdorff_distance(row.footprint) < footprint.length * 1e-5:
                return scene
            cause = "now covers another area, so it is not the image that was counted."
        raise SceneError(row.name, cause)


def _paired(names: list[str], offered: Sequence[str]) -> dict[str, str]:
    """Pair by the shortest end of a path that only one scene has, and only one image.

    Flights often share a file name, and one must never be shown for another.
    """
    pairs: dict[str, str] = {}
    theirs = {
        image: display_name(image) if is_remote(image) else Path(image).absolute()
        for image in offered
    }
    for depth in range(1, max((len(Path(name).parts) for name in names), default=0) + 1):
        ends: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
        for name in names:
            ends.setdefault(Path(name).parts[-depth:], ([], []))[0].append(name)
        for image, path in theirs.items():
            ends.setdefault(Path(path).parts[-depth:], ([], []))[1].append(image)
        pairs |= {a[0]: b[0] for a, b in ends.values() if len(a) == len(b) == 1}
    return pairs
