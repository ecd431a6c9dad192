"""Deciding which scenes form one mosaic, and which are repeat flights."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Literal

import numpy as np
import shapely
from shapely.affinity import scale

from countgeo_pipeline.arrays import Ints
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.crs import crs_around
from countgeo_pipeline.imagery.scene import Scene

Overlap = Literal["once", "separate"]
_MOST = 0.5 + 1e-6
_ROUNDING = 1e-6
"""Scenes that only touch can seem to share up to this much of the smaller one's area."""
_MIDDLE = 0.1
"""The side of a scene's middle, as a fraction of its own side."""


@dataclass(frozen=True)
class Mosaic:
    name: str
    scenes: tuple[Scene, ...]
    """The scenes in order of name. Where they overlap, the last one is used."""

    @cached_property
    def crs(self) -> str | None:
        """A CRS that holds every scene."""
        first = self.scenes[0]
        if first.crs is None or all(scene.crs == first.crs for scene in self.scenes):
            return first.crs
        return crs_around(first.crs, *first.transform @ (0, 0))

    @cached_property
    def footprints(self) -> shapely.STRtree:
        return shapely.STRtree([scene.footprint(self.crs) for scene in self.scenes])


@dataclass(frozen=True)
class Grouping:
    """How a run's scenes are divided into mosaics."""

    column: Literal["scene", "group"] | None
    """The output column that tells the mosaics apart, where there can be several."""
    pattern: str | None = None

    @classmethod
    def choose(
        cls, scenes: list[Scene], overlap: Overlap | None, group_by: str | None
    ) -> "Grouping":
        with_crs = [scene for scene in scenes if scene.crs]
        if with_crs and len(with_crs) < len(scenes):
            plain = next(scene for scene in scenes if not scene.crs)
            raise InputError(
                f"{with_crs[0].name} is georeferenced and {plain.name} is not, so they cannot "
                "share an output. Count them in two runs, or pass --scene-crs for a world file."
            )
        if group_by and (overlap == "separate" or not with_crs):
            raise InputError(
                "--group-by joins scenes into mosaics, so it needs georeferenced scenes, and "
                "cannot go with --overlap separate."
            )
        if overlap == "separate" or (not with_crs and len(scenes) > 1):
            return cls("scene")
        grouping = cls("group", group_by) if group_by else cls(None)
        if overlap is None:
            for mosaic in grouping.mosaics(scenes):
                _refuse_repeat_flights(mosaic)
        return grouping

    def mosaics(self, scenes: list[Scene]) -> list[Mosaic]:
        members = defaultdict(list)
        for scene in scenes:
            members[self.name_of(scene.name)].append(scene)
        return [Mosaic(name, tuple(members[name])) for name in sorted(members)]

    def name_of(self, scene: str) -> str:
        if (name := self.find_name(scene)) is None:
            raise InputError(
                f"--group-by {self.pattern} matches nothing in {scene}. Correct the pattern, or "
                "leave that scene out."
            )
        return name

    def find_name(self, scene: str) -> str | None:
        """Return the name of a scene's mosaic, or None where the pattern does not match it."""
        if self.pattern is None:
            return scene if self.column else ""
        if self.pattern == "folder":
            return os.path.dirname(scene) or "."  # noqa: PTH120 (Path would spoil a URL)
        try:
            found = re.search(self.pattern, scene)
        except re.error as error:
            raise InputError(
                f"--group-by {self.pattern} is not a regular expression: {error}."
            ) from None
        if not found:
            return None
        return "_".join(filter(None, found.groups())) or found.group()


def _refuse_repeat_flights(mosaic: Mosaic) -> None:
    suspects = _may_overlap(mosaic)
    overlaps = chain(_overlapping_pairs(mosaic, suspects), _covered_scenes(mosaic, suspects))
    if overlap := next(overlaps, None):
        raise InputError(
            f"{overlap}, so they may be repeat flights. Pass --overlap once to count that area "
            "once, --overlap separate to count each scene alone, or --group-by to make a mosaic of "
            "each flight."
        )


def _may_overlap(mosaic: Mosaic) -> list[int]:
    """Return the scenes whose bounds overlap another's, and do not merely touch them."""
    shapes = mosaic.footprints.geometries
    bounds, areas = shapely.bounds(shapes), shapely.area(shapes)
    suspects = []
    for index, shape in enumerate(shapes):
        others = mosaic.footprints.query(shape)
        others = others[others != index]
        low = np.maximum(bounds[index, :2], bounds[others, :2])
        high = np.minimum(bounds[index, 2:], bounds[others, 2:])
        if ((high - low).prod(axis=1) > _ROUNDING * np.minimum(areas[index], areas[others])).any():
            suspects.append(index)
    return suspects


def _overlapping_pairs(mosaic: Mosaic, suspects: list[int]) -> Iterator[str]:
    """Describe each pair of scenes that mostly overlap, or that overlap and differ in date."""
    shapes = mosaic.footprints.geometries
    for index in suspects:
        first = mosaic.scenes[index]
        others: Ints = mosaic.footprints.query(shapes[index], predicate="intersects")
        others = np.sort(others[others > index])
        shared = shapely.area(shapely.intersection(shapes[index], shapes[others]))
        shares = shared / np.minimum(shapes[index].area, shapely.area(shapes[others]))
        for other, share in zip(others, shares, strict=True):
            second = mosaic.scenes[other]
            pair = f"{first.name} and {second.name}"
            if share > _MOST:
                yield f"{pair} share {share:.0%} of the smaller one's area"
            elif share > 1e-3 and first.date and second.date and first.date != second.date:
                yield f"{pair} overlap, and are dated {first.date} and {second.date}"


def _covered_scenes(mosaic: Mosaic, suspects: list[int]) -> Iterator[str]:
    """Describe each scene that the others together mostly cover, including its middle.

    The tiles of one flight overlap only at their borders, however much of a tile those add up to.
    The tiles of another flight lie across its middle, wherever their own edges fall.
    """
    shapes = mosaic.footprints.geometries

    def covered(area: shapely.Geometry, index: int) -> tuple[float, Ints]:
        others = mosaic.footprints.query(area, predicate="intersects")
        others = np.sort(others[others != index])
        parts = shapely.intersection(area, shapes[others])
        return shapely.union_all(parts).area / area.area, others[shapely.area(parts) > 0]

    for index in suspects:
        scene, shape = mosaic.scenes[index], shapes[index]
        if shape.area and covered(scale(shape, _MIDDLE, _MIDDLE), index)[0] > 0.8:
            share, others = covered(shape, index)
            if share > _MOST:
                yield (
                    f"{mosaic.scenes[others[0]].name} and {len(others) - 1} other scenes cover "
                    f"{share:.0%} of {scene.name}"
                )
