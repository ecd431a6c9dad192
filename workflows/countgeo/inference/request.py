"""What `infer` has been asked to do, checked before any long work."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import shapely

import countgeo
from countgeo.counting.counter import tiling_for
from countgeo.counting.scoring import blend_for
from countgeo.errors import InputError
from countgeo.inputs.destinations import field_settings
from countgeo.inputs.model_store import StoredModel
from countgeo.inputs.options import Inputs
from countgeo_models.inference.devices import DTYPES
from countgeo_pipeline.arrays import Ints, Shapes
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sources import Sources
from countgeo_pipeline.output.counts import check_row_limit
from countgeo_pipeline.output.measures import Blend, CountRules
from countgeo_pipeline.statistics.appearance import AppearanceRange
from countgeo_pipeline.tiling.mosaics import Grouping, Overlap
from countgeo_pipeline.tiling.plan import Areas, Tile, Tiling, plan_tiles
from countgeo_pipeline.tiling.survey import Survey, list_failures


@dataclass(frozen=True)
class Request:
    stored: StoredModel
    survey: Survey
    tiling: Tiling
    rules: CountRules
    settings: dict[str, str]
    """All that decides what a count means. An output is only extended under the same settings."""
    field_options: dict[str, str]
    """How the fields were read. `settings` has the shapes that came of it."""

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
        card, network = stored.model.card, stored.model.network
        if overlap not in (None, "once", "separate"):
            raise InputError(f"--overlap is once or separate, not {overlap!r}.")
        if not (points or network.gsp):
            raise InputError(
                f"{stored.path} counts by its points alone, so --no-points leaves nothing."
            )
        fields = inputs.open_fields()
        scenes, failures, scale = inputs.open_for(card.imagery, sources)
        grouping = Grouping.choose(scenes, overlap, group_by)
        if fields:
            _check_fields(fields, scenes, failures)
            if not scenes[0].crs:  # Drawn over a plain image, they are in its pixels.
                fields = replace(fields, crs=None)
        survey = Survey(scenes, fields, grouping).without(failures)
        check_row_limit(len(fields or ()), len(survey.group_names))
        blend = blend_for(card, points)
        rules = CountRules(
            blend, card.imagery.usual_look and AppearanceRange(*card.imagery.usual_look)
        )
        settings = {
            "model_sha256": stored.sha256,
            "fields_sha256": fields and fields.digest,
            "id_column": inputs.id_column,
            "points": blend.pet,
            "overlap": "separate" if overlap == "separate" else "once",
            "group_by": group_by,
            "bands": inputs.bands and list(inputs.bands),
            "value_range": inputs.value_range and list(map(float, inputs.value_range)),
            "resolution": inputs.resolution and float(inputs.resolution),
            "scene_crs": inputs.scene_crs,
        }
        tiling = tiling_for(network, scale, tile_size)
        return cls(stored, survey, tiling, rules, _texts(settings), field_settings(inputs))

    @property
    def blend(self) -> Blend:
        return self.rules.blend

    def tiles(self) -> Iterator[Tile]:
        return self._plan(self.survey.fields)

    def bare_tiles(self) -> Iterator[Tile]:
        """The same tiles, for any use but counting. They lack the fields, which cost the most."""
        return self._plan(self.survey.fields and _FirstOf(self.survey.fields))

    def _plan(self, fields: Areas | None) -> Iterator[Tile]:
        for mosaic in self.survey.mosaics():
            yield from plan_tiles(mosaic, self.tiling, fields)

    def all_tiles(self) -> Iterator[Tile]:
        """Those far from any field too. This is the quickest to plan."""
        return self._plan(None)

    def identity(self, precision: str) -> str:
        """What every tile's result depends on, besides its own ground."""
        return json.dumps([countgeo.__version__, precision, self.settings])

    def inputs_digest(self) -> str:
        """Changes when a scene, a failure or a field's attribute does."""
        survey = self.survey
        digest = hashlib.sha256(repr((survey.scenes, sorted(survey.errors.items()))).encode())
        if survey.fields:
            attributes = survey.fields.stored.attributes
            digest.update(repr(attributes.column_names).encode())
            for batch in attributes.to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()


@dataclass(frozen=True)
class _FirstOf:
    fields: Fields

    def near(self, area: shapely.Geometry, crs: str | None) -> tuple[Ints, Shapes]:
        rows, shapes = self.fields.near(area, crs)
        return rows[:1], shapes[:1]


def check_precision(precision: str) -> None:
    if precision not in ("auto", *DTYPES):
        raise InputError(f"--precision is auto, {', '.join(DTYPES)}, not {precision!r}.")


def _check_fields(fields: Fields, scenes: list[Scene], failures: list[SceneError]) -> None:
    try:
        fields.check_against(scenes)
    except InputError as error:
        if not failures:
            raise
        # The fields may well lie on one of these.
        raise InputError(
            f"{error} These scenes cannot be used, and were left out:{list_failures(failures)}"
        ) from None


def _texts(settings: Mapping[str, object]) -> dict[str, str]:
    return {name: "" if value is None else str(value) for name, value in settings.items()}
