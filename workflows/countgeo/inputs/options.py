"""Opening a command's scenes, fields and labels from the options that the commands share."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from countgeo.errors import InputError
from countgeo.inputs.compatibility import check_range, prepare_scene, working_scale
from countgeo_models.card import Imagery
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.fields.fields import FieldOptions, Fields, read_regions
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import Scene, SceneOptions, open_scene
from countgeo_pipeline.imagery.sources import Sources, find_images
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.loading import load_labels
from countgeo_pipeline.labels.options import LabelOptions
from countgeo_pipeline.tiling.survey import (
    list_failures,
    no_usable_scene,
    open_each,
    warn_of_unused_bands,
)

PathLike = str | Path

log = logging.getLogger("countgeo")


@dataclass(kw_only=True)
class Inputs(SceneOptions, FieldOptions, LabelOptions):
    """The options for reading input, which the API's functions take as `**options`."""

    def __post_init__(self) -> None:
        for options in (SceneOptions, FieldOptions, LabelOptions):
            options.__post_init__(self)

    def open_regions(self) -> Fields | None:
        if not self.regions:
            return None
        return read_regions(Path(self.regions), self.fields_crs, self.regions_layer)

    def open_scenes(self, sources: Sources) -> tuple[list[Scene], list[SceneError]]:
        return open_each(find_images(sources), partial(open_scene, options=self))

    def open_for(
        self, imagery: Imagery, sources: Sources
    ) -> tuple[list[Scene], list[SceneError], Scale]:
        """The scenes that a model can count, why it cannot count the rest, and its scale."""
        opened, failures = self.open_scenes(sources)
        scale = working_scale(imagery, opened, self.resolution)
        scenes, unsuited = open_each(opened, lambda scene: prepare_scene(scene, imagery, scale))
        if imagery.takes_rgb and (rgb := [s.name for s in opened if s.bands.count == 3]):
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
        self, images: Sources, labels: PathLike | None, whole_fields: bool = True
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
        self, imagery: Imagery, images: Sources, labels: PathLike | None
    ) -> tuple[list[LabelledArea], Scale]:
        """Like `open_labelled`, with each image prepared for a model. Also returns its scale."""
        areas = self.open_labelled(images, labels, whole_fields=False)
        scenes = {area.scene.name: area.scene for area in areas}
        scale = working_scale(imagery, list(scenes.values()), self.resolution)
        scenes = {name: prepare_scene(scene, imagery, scale) for name, scene in scenes.items()}
        warn_of_unused_bands(scenes.values(), already_warned=(area.scene for area in areas))
        return [replace(area, scene=scenes[area.scene.name]) for area in areas], scale

    def label(
        self, scenes: list[Scene], labels: PathLike | None, whole_fields: bool = True
    ) -> list[LabelledArea]:
        """Read and check the labels, as every command does. Training needs `whole_fields`."""
        for scene in scenes:
            check_range(scene)
        path = Path(labels) if labels else None
        return load_labels(
            scenes, path, self, self.open_regions(), self.open_fields(), whole_fields
        )
