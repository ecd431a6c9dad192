"""Finding the scenes of an earlier run again."""

import os
from collections.abc import Sequence
from pathlib import Path

from countgeo.reporting.results import Input, Results
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.imagery.remote import display_name, is_remote
from countgeo_pipeline.imagery.scene import Scene, SceneOptions, open_scene


class Imagery:
    def __init__(self, results: Results, folder: Path, offered: Sequence[str]) -> None:
        """`folder` is the GeoPackage's. `offered` are images that the user says the scenes are."""
        self._results, self._folder = results, folder
        self._moved = _paired([item.name for item in results.inputs], offered)
        self._options = SceneOptions(
            results.option("bands"),
            results.option("value_range"),
            results.option("resolution"),
            results.settings.get("scene_crs") or None,
        )
        self._opened: dict[str, Scene] = {}
        self.lost: dict[str, str] = {}
        """Why each scene that was wanted cannot be shown."""

    def open(self, item: Input) -> Scene | None:
        if item.name not in self._opened and item.name not in self.lost:
            try:
                self._opened[item.name] = self._find(item)
            except SceneError as error:
                self.lost[item.name] = error.cause
        return self._opened.get(item.name)

    def _find(self, item: Input) -> Scene:
        relative, absolute = item.relative_path or "", item.absolute_path or ""
        if item.name in self._moved:
            places = [self._moved[item.name]]
        elif is_remote(absolute):
            places = [absolute]
        else:
            places = list(filter(os.path.isfile, [str(self._folder / relative), absolute]))
        cause = "has moved, or is gone."
        for place in places:
            scene = open_scene(place, self._options)
            footprint = scene.footprint(self._results.crs)
            if footprint.hausdorff_distance(item.footprint) < footprint.length * 1e-5:
                return scene
            cause = "now covers other ground, so it is not the image that was counted."
        raise SceneError(item.name, cause)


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
