"""What `infer` has been asked to do, checked before any long work."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import countgeo
from countgeo.counting.counter import blend_for, tiling_for
from countgeo.errors import InputError
from countgeo.inputs.model_store import StoredModel
from countgeo.inputs.options import Inputs
from countgeo_models.inference.devices import PRECISIONS
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.fields.fields import FieldOptions, Fields
from countgeo_pipeline.imagery.scene import Scene, SceneOptions
from countgeo_pipeline.imagery.sources import Sources
from countgeo_pipeline.output.counts import check_row_limit
from countgeo_pipeline.output.measures import CountRules
from countgeo_pipeline.output.settings import RunSettings, values_of
from countgeo_pipeline.statistics.appearance import AppearanceRange
from countgeo_pipeline.tiling.mosaics import Grouping, Overlap
from countgeo_pipeline.tiling.plan import Tile, Tiling, plan_tiles
from countgeo_pipeline.tiling.survey import Survey, list_failures


@dataclass(frozen=True)
class Request:
    stored: StoredModel
    survey: Survey
    tiling: Tiling
    settings: RunSettings

    @classmethod
    def check(
        cls,
        sources: Sources,
        stored: StoredModel,
        inputs: Inputs,
        points: bool = True,
        overlap: Overlap | None = None,
        group_by: str | None = None,
        tile_size: int | None = None,
    ) -> "Request":
        card = stored.model.card
        if overlap not in (None, "once", "separate"):
            raise InputError(f"--overlap is once or separate, not {overlap!r}.")
        if not (points or card.architecture.gsp):
            raise InputError(
                f"{stored.path} counts by its points alone, so --no-points leaves nothing."
            )
        fields = inputs.open_fields()
        rgb_margin = card.calibration.rgb_margin if points else card.calibration.rgb_gsp_margin
        scenes, failures, scale = inputs.open_for(card.imagery, sources, bool(rgb_margin))
        grouping = Grouping.choose(scenes, overlap, group_by)
        if fields:
            _check_fields(fields, scenes, failures)
            if not scenes[0].crs:  # Fields drawn over an image with no CRS are in its pixels.
                fields = replace(fields, crs=None)
        survey = Survey(scenes, fields, grouping).without(failures)
        check_row_limit(len(fields or ()), len(survey.group_names))
        appearance = card.imagery.usual_look and AppearanceRange(*card.imagery.usual_look)
        tiling = tiling_for(stored.model.margins, scale, tile_size)
        settings = RunSettings(
            countgeo_version=countgeo.__version__,
            rules=CountRules(blend_for(card, points, scenes), appearance),
            model=stored.name,
            model_sha256=stored.sha256,
            fields_sha256=fields.digest if fields else None,
            overlap=overlap or "once",
            group_by=group_by,
            tile_size=str(tiling.tile_px),
            working_resolution=str(scale),
            **values_of(SceneOptions, inputs),
            **values_of(FieldOptions, inputs),
        )
        return cls(stored, survey, tiling, settings)

    def tiles(self) -> Iterator[Tile]:
        for mosaic in self.survey.mosaics():
            yield from plan_tiles(mosaic, self.tiling, self.survey.fields)

    def inputs_digest(self) -> str:
        """A hash of the scenes, their failures and the fields' attributes."""
        survey = self.survey
        digest = hashlib.sha256(repr((survey.scenes, sorted(survey.errors.items()))).encode())
        if survey.fields:
            attributes = survey.fields.stored.attributes
            digest.update(repr(attributes.column_names).encode())
            for batch in attributes.to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()


def check_precision(precision: str) -> None:
    if precision not in ("auto", *PRECISIONS):
        raise InputError(f"--precision is auto, {', '.join(PRECISIONS)}, not {precision!r}.")


def _check_fields(fields: Fields, scenes: list[Scene], failures: list[SceneError]) -> None:
    try:
        fields.check_against(scenes)
    except InputError as error:
        if not failures:
            raise
        # The fields may lie on a scene that failed, so name those too.
        raise InputError(
            f"{error} These scenes cannot be used, and were left out:{list_failures(failures)}"
        ) from None
