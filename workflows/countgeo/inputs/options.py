"""Opening a command's scenes, fields and labels from the options that the commands share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from countgeo.errors import InputError
from countgeo.inputs.compatibility import check_range, prepare_scene, working_scale
from countgeo_models.card import Imagery
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.fields.fields import FieldOptions, Fields, read_regions
from countgeo_pipeline.geometry.crs import reproject_shapes
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import Scene, SceneOptions, open_scene
from countgeo_pipeline.imagery.sources import Sources, find_images
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.options import LabelOptions, SharedLabelOptions
from countgeo_pipeline.tiling.survey import (
    list_failures,
    no_usable_scene,
    open_each,
    warn_of_unused_bands,
)

PathLike = str | Path
Labels = PathLike | Sequence[PathLike] | None
PerLabels = PathLike | Sequence[PathLike | None] | None
"""One value for all the labels, or a list with one for each. In a list, "none" is None."""

log = logging.getLogger("countgeo")


@dataclass(kw_only=True)
class Inputs(SceneOptions, FieldOptions, SharedLabelOptions):
    """The options for reading input, which the API's functions take as `**options`."""

    regions: PerLabels = None
    regions_layer: PerLabels = None
    labels_layer: PerLabels = None
    labels_crs: PerLabels = None

    def __post_init__(self) -> None:
        for options in (SceneOptions, FieldOptions, SharedLabelOptions):
            options.__post_init__(self)

    def open_regions(self) -> list[Fields | None]:
        """The polygons of each --regions."""
        paths = _listed(self.regions)
        layers = _one_each(self.regions_layer, len(paths), "--regions-layer", "--regions")
        return [
            read_regions(Path(path), self.fields_crs, layer) if path else None
            for path, layer in zip(paths, layers, strict=True)
        ]

    def for_other_labels(self) -> "Inputs":
        """The options for --val-labels, without a layer or CRS that is for one --labels alone."""
        return replace(
            self,
            labels_layer=None if _listed(self.labels_layer)[1:] else self.labels_layer,
            labels_crs=None if _listed(self.labels_crs)[1:] else self.labels_crs,
        )

    def open_scenes(self, sources: Sources) -> tuple[list[Scene], list[SceneError]]:
        return open_each(find_images(sources), partial(open_scene, options=self))

    def open_for(
        self, imagery: Imagery, sources: Sources, has_rgb_intervals: bool = False
    ) -> tuple[list[Scene], list[SceneError], Scale]:
        """The scenes that a model can count, why it cannot count the rest, and its scale."""
        opened, failures = self.open_scenes(sources)
        scale = working_scale(imagery, opened, self.resolution)
        scenes, unsuited = open_each(opened, lambda scene: prepare_scene(scene, imagery, scale))
        rgb = [scene.name for scene in opened if scene.bands.count == 3]
        if rgb and imagery.takes_rgb and not has_rgb_intervals:
            log.warning(
                "%d scenes, such as %s, are read as RGB. The model was calibrated on %d bands, so "
                "their errors may be larger than the intervals say.",
                *(len(rgb), rgb[0], imagery.bands),
            )
        if not scenes:
            raise no_usable_scene(failures + unsuited)
        if self.resolution and imagery.in_metres and all(scene.crs for scene in scenes):
            log.warning("--resolution is not used: the model and the scenes both state theirs.")
        return scenes, failures + unsuited, scale

    def open_labelled(
        self, images: Sources, labels: Labels, whole_fields: bool = True
    ) -> list[LabelledArea]:
        """Open every image with its labels. Any unusable image is an error: none is skipped."""
        scenes, failures = self.open_scenes(images)
        if len(failures) == 1:
            raise failures[0]
        if failures:
            raise InputError(
                f"{len(failures)} of the images cannot be used.{list_failures(failures)}"
            )
        return self.label(scenes, labels, whole_fields)

    def open_labelled_for(
        self, imagery: Imagery, images: Sources, labels: Labels
    ) -> tuple[list[LabelledArea], Scale]:
        """Like `open_labelled`, with each image prepared for a model. Also returns its scale."""
        areas = self.open_labelled(images, labels, whole_fields=False)
        scenes = {area.scene.name: area.scene for area in areas}
        scale = working_scale(imagery, list(scenes.values()), self.resolution)
        scenes = {name: prepare_scene(scene, imagery, scale) for name, scene in scenes.items()}
        warn_of_unused_bands(scenes.values(), already_warned=(area.scene for area in areas))
        return [replace(area, scene=scenes[area.scene.name]) for area in areas], scale

    def label(
        self, scenes: list[Scene], labels: Labels, whole_fields: bool = True
    ) -> list[LabelledArea]:
        """Read and check the labels, as every command does. Training needs `whole_fields`."""
        # `infer` reads no labels, and starts sooner without their readers.
        from countgeo_pipeline.labels.combining import Given, combine_labels
        from countgeo_pipeline.labels.loading import load_labels

        for scene in scenes:
            check_range(scene)
        paths, regions, fields = as_paths(labels), self.open_regions(), self.open_fields()
        options = self._label_options(max(len(paths), 1))
        if len(paths) <= 1:
            path = paths[0] if paths else None
            return load_labels(scenes, path, options[0], _joined(regions), fields, whole_fields)
        _check_number(len(regions), len(paths), "--regions", "--labels")
        is_own = len(regions) > 1
        regions *= 1 if is_own else len(paths)
        given = [Given(*each, is_own) for each in zip(paths, options, regions, strict=True)]
        return combine_labels(scenes, given, self, fields, whole_fields)

    def _label_options(self, number: int) -> list[LabelOptions]:
        shared = {name: getattr(self, name) for name in vars(SharedLabelOptions())}
        layers = _one_each(self.labels_layer, number, "--labels-layer", "--labels")
        crss = _one_each(self.labels_crs, number, "--labels-crs", "--labels")
        return [
            LabelOptions(**shared, labels_layer=layer, labels_crs=crs)
            for layer, crs in zip(layers, crss, strict=True)
        ]


def as_paths(given: PerLabels) -> list[Path]:
    """The files and folders that a repeatable option names."""
    paths = [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
    return [Path(path) for path in paths if path]


def _listed(given: PerLabels) -> list[str | None]:
    """The values of a repeatable option, of which there is always one, if only None."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [str(given) if given else None]
    return [str(value) if value and value != "none" else None for value in given] or [None]


def _one_each(given: PerLabels, number: int, option: str, of: str) -> list[str | None]:
    values = _listed(given)
    _check_number(len(values), number, option, of)
    return values if len(values) > 1 else values * number


def _check_number(given: int, needed: int, option: str, of: str) -> None:
    if given not in (1, needed):
        raise InputError(
            f"There are {given} {option} for {needed} {of}. Give one for them all, or one for each "
            f"in the same order, with {option} none for any that needs none."
        )


def _joined(regions: list[Fields | None]) -> Fields | None:
    """The polygons of all the files as one set, whose ids say which file each is from."""
    if len(files := [file for file in regions if file]) <= 1:
        return files[0] if files else None
    first = files[0]
    if lacking := [file.path for file in files if first.crs and not file.crs]:
        raise InputError(f"{lacking[0]} has no CRS. Pass --fields-crs, e.g. EPSG:32612.")
    shapes = np.concatenate([reproject_shapes(f.shapes, f.crs, first.crs) for f in files])
    ids = pa.array([f"{name} of {file.path}" for file in files for name in file.ids.to_pylist()])
    return Fields(shapes, first.crs, Path("--regions"), first.stored, ids)
