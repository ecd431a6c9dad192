"""A survey: the scenes and fields of one run, checked against each other."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from countgeo_pipeline.arrays import Floats, Shapes
from countgeo_pipeline.errors import InputError, SceneError
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.geometry.crs import areas_m2
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.tiling.mosaics import Grouping, Mosaic

_Source = TypeVar("_Source")
_OPENERS = 4
"""Threads that open scenes. They help because GDAL frees the GIL for much of that time."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Survey:
    scenes: list[Scene]
    """The scenes that could be opened."""
    fields: Fields | None
    grouping: Grouping
    errors: dict[str, str] = field(default_factory=dict)
    """Why each failed scene failed, by name, whether or not it could be opened."""

    @cached_property
    def names(self) -> list[str]:
        """The names of all the scenes, including those that failed."""
        return sorted({scene.name for scene in self.scenes} | set(self.errors))

    @cached_property
    def group_names(self) -> list[str]:
        """The names of all the groups. A failed scene that matches no group adds none."""
        names = {self.grouping.name_of(scene.name) for scene in self.scenes}
        failed = map(self.grouping.find_name, self.errors)
        return sorted(names | {name for name in failed if name is not None})

    @property
    def crs(self) -> str | None:
        """The CRS of the output."""
        return self.fields.crs if self.fields else self.scenes[0].crs

    def mosaics(self) -> list[Mosaic]:
        return self.grouping.mosaics([s for s in self.scenes if s.name not in self.errors])

    def without(self, failures: Iterable[SceneError]) -> "Survey":
        errors = self.errors | {failure.scene: failure.cause for failure in failures}
        if all(scene.name in errors for scene in self.scenes):
            raise no_usable_scene([SceneError(*error) for error in errors.items()])
        return replace(self, errors=errors)

    def by_name(self) -> list[Scene | None]:
        """Return the scene for each of `names`, or None where it could not be opened."""
        scenes = {scene.name: scene for scene in self.scenes}
        return [scenes.get(name) for name in self.names]

    def footprints(self) -> Shapes:
        return np.array([scene and scene.footprint(self.crs) for scene in self.by_name()])

    def scene_areas_m2(self) -> Floats:
        scenes = self.by_name()
        areas = np.array([_stated_area_m2(scene) if scene else np.nan for scene in scenes])
        for crs in {scene.crs for scene in self.scenes if scene.crs}:
            in_crs = {i: s.footprint(crs) for i, s in enumerate(scenes) if s and s.crs == crs}
            areas[list(in_crs)] = areas_m2(np.array(list(in_crs.values())), crs)
        return areas

    def field_areas_m2(self) -> Floats:
        assert self.fields
        first = self.scenes[0]
        if first.crs:
            return areas_m2(self.fields.shapes, self.fields.crs)
        per_unit = _stated_area_m2(first) / first.footprint(None).area
        return np.array([shape.area * per_unit for shape in self.fields.shapes])


def open_each(
    sources: Sequence[_Source], opener: Callable[[_Source], Scene]
) -> tuple[list[Scene], list[SceneError]]:
    """Open sources in parallel. Return the scenes, and an error for each source that failed."""

    def attempt(source: _Source) -> Scene | SceneError:
        try:
            return opener(source)
        except SceneError as error:
            return error

    with ThreadPoolExecutor(_OPENERS) as pool:
        outcomes = list(pool.map(attempt, sources))
    scenes = [outcome for outcome in outcomes if isinstance(outcome, Scene)]
    warn_of_unused_bands(scenes, [source for source in sources if isinstance(source, Scene)])
    return scenes, [outcome for outcome in outcomes if isinstance(outcome, SceneError)]


def warn_of_unused_bands(scenes: Iterable[Scene], already_warned: Iterable[Scene] = ()) -> None:
    """Log one warning for each reason that a band is not read as imagery."""
    known = {(scene.name, note) for scene in already_warned for note in scene.bands.notes}
    names = defaultdict(list)
    for scene in scenes:
        for note in scene.bands.notes:
            if (scene.name, note) not in known:
                names[note].append(scene.name)
    for note, (first, *others) in names.items():
        log.warning(
            "In %s, %s. That band is not read as imagery unless --bands names it.",
            f"{first} and {len(others):,} other scenes" if others else first,
            note,
        )


def no_usable_scene(failures: list[SceneError]) -> InputError:
    if len(failures) == 1:
        return failures[0]
    return InputError(f"None of the {len(failures)} scenes can be used.{list_failures(failures)}")


def list_failures(failures: Sequence[InputError]) -> str:
    more = [f"And {len(failures) - 3} more."] if len(failures) > 3 else []
    return "\n  ".join(["", *map(str, failures[:3]), *more])


def _stated_area_m2(scene: Scene) -> float:
    """Return the area that follows from a scene's resolution, for one that has no CRS."""
    return scene.width * scene.height * scene.resolution_m**2 if scene.resolution_m else np.nan
