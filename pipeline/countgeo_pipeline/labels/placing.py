"""Converting labels to a scene's pixels, and refusing those that do not fit it."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.annotations import Annotations

_SLACK_PX = 4
"""A dot on an object at the edge of an image can lie just outside it, and is moved in."""

log = logging.getLogger("countgeo")


class NoLabelsError(InputError):
    """A file or folder labels none of the images, which is no fault if another one does."""


@dataclass
class Placer:
    """Places the labels of any number of files, and then warns about all of them at once."""

    outside: list[Path] = field(default_factory=list)
    repeated: list[Path] = field(default_factory=list)

    def place(
        self, annotations: Annotations, scene: Scene, path: Path, listed_as: str = ""
    ) -> Annotations:
        """Convert labels that all belong to this scene to its pixels."""
        _check_usable(annotations, path)
        _check_image_size(annotations.drawn_on.get(listed_as), scene, path)
        if annotations.space == "either":
            annotations = _pixels_or_map(annotations, scene, path)
        _check_axes(annotations, [scene], path)
        placed = _in_pixels(annotations, scene)
        inside = _on_scene(placed, scene)
        # A map layer may reach beyond its image. Pixels cannot, unless they are another image's.
        if not inside.all() and (annotations.space == "pixels" or inside.mean() < 0.5):
            raise InputError(
                f"{(~inside).sum()} of the {len(inside)} labels in {path} lie outside "
                f"{scene.name}, such as ({_example(annotations.xy[~inside])}). Check that the "
                "files belong together, and that the image is the size at which it was labelled. "
                "Give the CRS of map coordinates with --labels-crs."
            )
        _check_not_one_pixel(annotations, placed, scene, path)
        self.outside += [path] * int((~inside).sum())
        return self._distinct(placed[inside], scene, path)

    def spread(
        self, annotations: Annotations, scenes: list[Scene], path: Path
    ) -> list[Annotations]:
        """Give each scene those of the labels, in map coordinates, that lie on it."""
        _check_usable(annotations, path)
        _check_axes(annotations, scenes, path)
        used = np.zeros(len(annotations.xy), dtype=bool)
        shares = []
        tree = shapely.STRtree(shapely.points(annotations.xy))
        for scene in scenes:
            surroundings = scene.shapes_to_map(np.array([scene.frame.buffer(1)]), annotations.crs)
            near = np.sort(tree.query(surroundings[0]))
            placed = _in_pixels(annotations[near], scene)
            if len(near) == len(annotations.xy):
                _check_not_one_pixel(annotations, placed, scene, path)
            # A dot on the line between two scenes belongs to one of them.
            inside = scene.contains(placed.xy, 1 if len(scenes) == 1 else 0)
            used[near[inside]] = True
            shares.append(self._distinct(placed[inside], scene, path))
        if len(used) and not used.any():
            raise NoLabelsError(
                f"No label in {path} lies on any scene: the first is at "
                f"({_example(annotations.xy)}). "
                "Check that the files belong together. Give the CRS of map coordinates with "
                "--labels-crs, or add an image column to pixel coordinates."
            )
        self.outside += [path] * int((~used).sum())
        return shares

    def report(self) -> None:
        for paths, fault in ((self.outside, "outside the images"), (self.repeated, "duplicates")):
            if paths:
                log.warning(
                    "Left out %d labels that are %s, first in %s.", len(paths), fault, paths[0]
                )

    def _distinct(self, annotations: Annotations, scene: Scene, path: Path) -> Annotations:
        """Drop the labels that repeat another exactly, as a double click does."""
        sizes = np.zeros(len(annotations.xy)) if annotations.sizes is None else annotations.sizes
        shapes = np.column_stack([annotations.xy, sizes])
        first = np.sort(np.unique(shapes, axis=0, return_index=True)[1])
        self.repeated += [path] * (len(annotations.xy) - len(first))
        return replace(annotations[first], xy=scene.clamp(annotations.xy[first]))


def _check_usable(annotations: Annotations, path: Path) -> None:
    """Refuse labels that cannot be read as one object each, so that none is learned as empty."""
    if annotations.faults is not None and len(bad := np.flatnonzero(annotations.faults != "")):
        image = "" if annotations.images is None else f" on {annotations.images[bad[0]]}"
        raise InputError(
            f"{len(bad)} labels in {path} cannot be used. The first{image} "
            f"{annotations.faults[bad[0]]}."
        )


def _on_scene(placed: Annotations, scene: Scene) -> Mask:
    """Which labels, in pixels, lie on a scene or reach onto it."""
    size = np.array([scene.width, scene.height])
    reach = _SLACK_PX if placed.sizes is None else np.fmax(placed.sizes / 2, _SLACK_PX)
    return np.asarray(np.maximum(-placed.xy, placed.xy - size).max(axis=1) <= reach)


def _check_axes(annotations: Annotations, scenes: list[Scene], path: Path) -> None:
    """Refuse labels that miss the scenes, but would fit with x and y exchanged."""
    if not len(annotations.xy):
        return
    fit = _fit(annotations, scenes)
    if fit < 0.95 and _fit(replace(annotations, xy=annotations.xy[:, ::-1]), scenes) > 0.99:
        raise InputError(
            f"{path} seems to have x and y swapped: {1 - fit:.0%} of its labels miss the imagery "
            "as they stand, and they fit when exchanged. Exchange the two columns."
        )


def _check_not_one_pixel(
    annotations: Annotations, placed: Annotations, scene: Scene, path: Path
) -> None:
    if len(placed.xy) > 2 and 0 < np.ptp(placed.xy, axis=0).max() <= 1:
        raise InputError(
            f"All the labels in {path} fall on one pixel of {scene.name}, such as "
            f"({_example(annotations.xy)}). Give pixels, not fractions of the image. Degrees need "
            "a georeferenced image and, in a table, columns named lon and lat."
        )


def _check_image_size(stated: tuple[float, ...] | None, scene: Scene, path: Path) -> None:
    if stated and all(stated) and stated != (scene.width, scene.height):
        raise InputError(
            f"{path} was drawn on an image of {stated[0]:g} x {stated[1]:g} pixels, and "
            f"{scene.name} has {scene.width} x {scene.height}. Use the image at the size, and the "
            "way up, that it was labelled."
        )


def _fit(annotations: Annotations, scenes: list[Scene]) -> float:
    """The fraction of the labels that lie on any scene, from a sample of up to 1,000."""
    sample = annotations[np.arange(0, len(annotations.xy), len(annotations.xy) // 1000 + 1)]
    inside = [_on_scene(_in_pixels(sample, scene), scene) for scene in scenes]
    return float(np.any(inside, axis=0).mean())


def _pixels_or_map(annotations: Annotations, scene: Scene, path: Path) -> Annotations:
    """Columns named x and y can hold pixels or map coordinates. Take whichever is on the scene."""
    as_pixels, on_map = replace(annotations, space="pixels"), replace(annotations, space="map")
    if not len(annotations.xy):
        return as_pixels
    in_pixels, in_map = (_fit(option, [scene]) for option in (as_pixels, on_map))
    if min(in_pixels, in_map) > 0.5:
        raise InputError(
            f"The x and y in {path} fit {scene.name} both as pixels and as map coordinates. Name "
            "the columns col and row, or easting and northing."
        )
    swapped_on_map = _fit(replace(on_map, xy=annotations.xy[:, ::-1]), [scene])
    return on_map if max(in_map, swapped_on_map) > in_pixels else as_pixels


def _in_pixels(annotations: Annotations, scene: Scene) -> Annotations:
    if annotations.space == "pixels":
        return annotations
    xy, sizes = scene.to_pixels(annotations.xy, annotations.crs), None
    if annotations.sizes is not None:
        corner = scene.to_pixels(annotations.xy + annotations.sizes[:, None], annotations.crs)
        with np.errstate(invalid="ignore"):
            sizes = np.hypot(*(corner - xy).T) / np.sqrt(2)
    return replace(annotations, xy=xy, sizes=sizes, space="pixels")


def _example(xy: Floats) -> str:
    return ", ".join(f"{value:.8g}" for value in xy[0])
