"""The `inspect` function: it runs the checks of `infer` and `train`, and lists every fault."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from countgeo.errors import InputError, ModelError
from countgeo.inference.request import Request
from countgeo.inputs.compatibility import prepare_scene, working_scale
from countgeo.inputs.model_store import StoredModel, model_path, open_model
from countgeo.inputs.options import Inputs, Labels, PathLike
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.handles import closing_rasters
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sources import Sources, as_list
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.output.files import as_url
from countgeo_pipeline.tiling.mosaics import Grouping, Overlap
from countgeo_pipeline.tiling.survey import open_each


@dataclass
class Inspection:
    """What `inspect` found, as lines of text under each heading."""

    scenes: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    model: list[str] = field(default_factory=list)
    job: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except (InputError, ModelError) as error:
            if not any(problem in str(error) for problem in self.problems):
                self.problems.append(str(error))

    @contextmanager
    def noting_warnings(self) -> Iterator[None]:
        def note(record: logging.LogRecord) -> bool:
            is_warning = record.levelno == logging.WARNING
            if is_warning and record.getMessage() not in self.warnings:
                self.warnings.append(record.getMessage())
            return not is_warning

        log = logging.getLogger("countgeo")
        log.addFilter(note)
        try:
            yield
        finally:
            log.removeFilter(note)


@closing_rasters()
def inspect(
    scenes: Sources = (),
    labels: Labels = None,
    *,
    model: PathLike | None = None,
    overlap: Overlap | None = None,
    group_by: str | None = None,
    **options: Any,
) -> Inspection:
    """Say what countgeo sees in its inputs, what `infer` would do, and all that is wrong.

    The arguments are the options of `countgeo inspect`.
    """
    found, inputs, sources = Inspection(), Inputs(**options), as_list(scenes)
    has_labels = any(
        [labels, inputs.count_column, inputs.regions, inputs.unlabelled, inputs.classes]
    )
    stored = fields = None
    with found.noting_warnings():
        # With labels the job is training, so the default model file is not looked at.
        default = model_path(None)
        has_default = as_url(default) or default.is_file() or not (sources or inputs.fields)
        if model or (has_default and not has_labels):
            with found.checking():
                stored = open_model(model)
                found.model = _describe_model(stored)
        with found.checking():
            if fields := inputs.open_fields():
                found.fields = _describe_fields(fields)
        if has_labels and not sources:
            found.problems.append("Labels are checked against their images. Give those too.")
        if not (opened := _open_scenes(found, inputs, sources)):
            return found

        if fields:
            with found.checking():
                fields.check_against(opened)
        if has_labels:
            # These import torch, which takes seconds.
            from countgeo.training.dataset import Dataset
            from countgeo.training.recipe import Recipe

            with found.checking():
                areas = inputs.label(opened, labels)
                found.labels = _describe_labels(areas, opened)
                data = Dataset.assemble(areas, None, Recipe(), None, None, inputs.resolution, 0)
                found.labels.insert(1, f"train would work at {data.scale}")
        else:
            with found.checking():
                Grouping.choose(opened, overlap, group_by)
        if stored:
            with found.checking():
                imagery = stored.model.card.imagery
                scale = working_scale(imagery, opened, inputs.resolution)
                _, unsuited = open_each(opened, lambda scene: prepare_scene(scene, imagery, scale))
                found.problems += map(str, unsuited)
        if stored and not has_labels:
            with found.checking():
                request = Request.check(sources, stored, inputs, True, overlap, group_by)
                found.job = _describe_job(request)
    return found


def _open_scenes(found: Inspection, inputs: Inputs, sources: list[str]) -> list[Scene]:
    by_source: dict[str, Scene] = {}
    for source in sources:
        with found.checking():
            good, failures = inputs.open_scenes(source)
            by_source |= {scene.source: scene for scene in good}
            found.problems += map(str, failures)
    opened = sorted(by_source.values(), key=lambda scene: scene.name)
    found.scenes = [_describe_scene(scene) for scene in opened]
    return opened


def _describe_scene(scene: Scene) -> str:
    bands = scene.bands
    masks = {
        "alpha": bands.alpha,
        "a mask": bands.has_mask,
        f"no-data {bands.nodata}": bands.nodata is not None,
    }
    facts = [
        f"{scene.width:,} x {scene.height:,} px",
        f"{scene.resolution_m:.4g} m" if scene.resolution_m else "unknown resolution",
        (scene.crs or "no CRS")[:40],
        "a palette" if bands.palette else f"bands {','.join(map(str, bands.indexes))}",
        bands.dtype
        + (" from {:g} to {:g}".format(*bands.value_range) if bands.value_range else ""),
        *(name for name, present in masks.items() if present),
        *([scene.date] if scene.date else []),
    ]
    return f"{scene.name}: {', '.join(facts)}"


def _describe_fields(fields: Fields) -> list[str]:
    columns = ", ".join(fields.stored.attributes.column_names) or "none"
    return [
        f"{fields.path}: {len(fields):,} rows, {(fields.crs or 'no CRS')[:40]}",
        f"Columns: {columns}",
    ]


def _describe_labels(areas: list[LabelledArea], scenes: list[Scene]) -> list[str]:
    used = len({area.scene.name for area in areas})
    share = sum(area.region.area for area in areas) / sum(scene.frame.area for scene in scenes)
    kind = "dots" if areas[0].total is None else "counts"
    objects = sum(area.count for area in areas)
    return [
        f"{objects:,.0f} objects, as {kind}, on {used:,} of {len(scenes):,} images",
        f"train would use {100 * share:.3g}% of the images' area, and learn any unlabelled object "
        "there as background",
    ]


def _describe_model(stored: StoredModel) -> list[str]:
    card, has = stored.model.card, stored.model.card.architecture
    heads = " and ".join(name for name, head in (("GSP", has.gsp), ("PET", has.pet)) if head)
    weights = sum(values.size for values in stored.model.weights.values())
    lines = [
        f"{stored.path}: a {card.architecture.trunk.name} trunk with {heads}, {weights:,} weights",
        f"Takes {card.imagery.bands} bands at "
        f"{Scale(card.imagery.pixel_size, card.imagery.in_metres)}",
    ]
    if card.calibration.rgb_margin:
        lines.append("Takes RGB too, and has intervals for it")
    if count := card.validation.get("count"):
        f = f", F {points['f']:.3f}" if (points := card.validation.get("points")) else ""
        lines.append(
            f"Validation: MAE {count['mae']:.2f} on {card.validation['samples']:,} images or "
            f"blocks{f}"
        )
    return lines


def _describe_job(request: Request) -> list[str]:
    survey, scale = request.survey, request.tiling.scale
    areas = [tile.box.area for tile in request.tiles()]
    rows = len(survey.fields) * len(survey.group_names) if survey.fields else len(survey.names)
    resampled = sum(not scale.is_native_to(scene) for scene in survey.scenes)
    return [
        f"{len(areas):,} tiles, {math.ceil(sum(areas) / 1e6):,} Mpx at {scale}, in "
        f"{len(survey.mosaics()):,} mosaics",
        f"{resampled:,} of {len(survey.scenes):,} scenes would be resampled",
        f"{rows:,} rows, in which count is {request.settings.rules.blend}",
    ]
