"""Opening a command's scenes, fields and labels from the options that the commands share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypedDict

from countgeo.errors import InputError
from countgeo.inputs.compatibility import check_range, prepare_scene, working_scale
from countgeo_models.card import Imagery
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.fields.fields import Fields, read_fields, read_regions
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import Scene, SceneOptions, open_scene
from countgeo_pipeline.imagery.sources import Sources, find_images
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.completeness import Unlabelled
from countgeo_pipeline.labels.loading import LabelOptions, load_field_counts, load_labels
from countgeo_pipeline.tiling.survey import list_failures, no_usable_scene, open_each

PathLike = str | Path

log = logging.getLogger("countgeo")


class SceneKeywords(TypedDict, total=False):
    """How to read scenes and fields. Every command takes these."""

    bands: Sequence[int] | None
    value_range: tuple[float, float] | None
    resolution: float | None
    scene_crs: str | None
    fields: PathLike | None
    fields_layer: str | None
    fields_crs: str | None
    id_column: str | None
    inset: float


class LabelKeywords(SceneKeywords, total=False):
    """How to read labels too."""

    regions: PathLike | None
    unlabelled: Unlabelled | None
    classes: Sequence[str]
    labels_crs: str | None
    labels_layer: str | None
    count_column: str | None


@dataclass(frozen=True)
class Inputs:
    bands: Sequence[int] | None = None
    value_range: tuple[float, float] | None = None
    resolution: float | None = None
    scene_crs: str | None = None
    fields: PathLike | None = None
    fields_layer: str | None = None
    fields_crs: str | None = None
    id_column: str | None = None
    inset: float = 0
    regions: PathLike | None = None
    unlabelled: Unlabelled | None = None
    classes: Sequence[str] = ()
    labels_crs: str | None = None
    labels_layer: str | None = None
    count_column: str | None = None

    def __post_init__(self) -> None:
        if self.unlabelled not in (None, "empty", "unknown"):
            raise InputError(f"--unlabelled is empty or unknown, not {self.unlabelled!r}.")
        if not self.inset >= 0:
            raise InputError("--inset is the width to trim from each field, in metres: 0 or more.")
        for option in ("fields_layer", "id_column", "inset", "count_column"):
            if getattr(self, option) and not self.fields:
                raise InputError(f"--{option.replace('_', '-')} needs --fields.")

    def open_fields(self) -> Fields | None:
        if not self.fields:
            return None
        path = Path(self.fields)
        return read_fields(path, self.fields_layer, self.fields_crs, self.id_column, self.inset)

    def open_scenes(self, sources: Sources) -> tuple[list[Scene], list[SceneError]]:
        options = SceneOptions(self.bands, self.value_range, self.resolution, self.scene_crs)
        return open_each(find_images(sources), partial(open_scene, options=options))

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
                len(rgb),
                rgb[0],
                imagery.bands,
            )
        if not scenes:
            raise no_usable_scene(failures + unsuited)
        if self.resolution and imagery.in_metres and all(scene.crs for scene in scenes):
            log.warning("--resolution is not used: the model and the scenes both state theirs.")
        return scenes, failures + unsuited, scale

    def open_labelled(self, images: Sources, labels: PathLike | None) -> list[LabelledArea]:
        """Every image with its labels. One bad image would skew the result, so it is a refusal."""
        scenes, failures = self.open_scenes(images)
        if len(failures) == 1:
            raise failures[0]
        if failures:
            raise InputError(
                f"{len(failures)} of the images cannot be used.{list_failures(failures)}"
            )
        return self.label(scenes, labels)

    def label(self, scenes: list[Scene], labels: PathLike | None) -> list[LabelledArea]:
        for scene in scenes:
            check_range(scene)
        if self.count_column and (fields := self.open_fields()):
            if labels:
                raise InputError("--count-column and --labels both give labels. Pass one.")
            if self.regions:
                raise InputError(
                    "--regions is for dots. With --count-column, leave unknown counts blank."
                )
            return load_field_counts(scenes, fields, self.count_column)
        regions = read_regions(Path(self.regions), self.fields_crs) if self.regions else None
        classes = [self.classes] if isinstance(self.classes, str) else self.classes
        options = LabelOptions(
            regions, self.unlabelled, classes, self.labels_crs, self.labels_layer
        )
        return load_labels(scenes, Path(labels) if labels else None, options)


def prepare_areas(
    labelled: list[LabelledArea], imagery: Imagery, scale: Scale
) -> list[LabelledArea]:
    scenes = {item.scene.name: item.scene for item in labelled}
    scenes = {name: prepare_scene(scene, imagery, scale) for name, scene in scenes.items()}
    return [replace(item, scene=scenes[item.scene.name]) for item in labelled]
