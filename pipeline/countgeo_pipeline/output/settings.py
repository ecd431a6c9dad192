"""A run's settings, and how the `run` layer stores them as rows of text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_type_hints

import msgspec

from countgeo_pipeline.fields.fields import FieldOptions
from countgeo_pipeline.imagery.scene import SceneOptions
from countgeo_pipeline.output.geopackage import FORMAT_VERSION
from countgeo_pipeline.output.measures import CountRules
from countgeo_pipeline.output.totals import PointTotals, Totals, sum_layers
from countgeo_pipeline.statistics.intervals import LEVEL

COUNT_SETTINGS = (
    *("model_sha256", "fields_sha256", "id_column", "points", "overlap", "group_by"),
    *(option.name for option in fields(SceneOptions)),
)
"""The rows that decide what a count means. An output is extended only while they stay the same."""
BOOKKEEPING = ("totals", "inputs_sha256", "rows_digest", "rules", "rows_by", "unit_area_m2")
"""The rows that only countgeo reads, and that the report leaves out."""


@dataclass(kw_only=True)
class RunSettings(SceneOptions, FieldOptions):
    """A run's settings. Each is a row of the `run` layer, which docs/output.md describes."""

    countgeo_version: str
    rules: CountRules
    model: str = ""
    model_sha256: str = ""
    fields_sha256: str | None = None
    overlap: str = "once"
    group_by: str | None = None
    precision: str = "auto"
    tile_size: str = ""
    working_resolution: str = ""
    """Both are for display. The exact grid is in the `count_map` layer."""
    rows_by: str | None = None
    """The column that tells a field's rows apart: `scene` or `group`."""
    crs: str | None = None
    unit_area_m2: float | None = None
    """The area of one square unit of coordinates, for images with a resolution but no CRS."""
    inputs_sha256: str | None = None
    recounted_from: str | None = None
    totals: Totals | None = None
    """Stored so that a run with nothing to do reads no layer."""
    written: str = ""
    users_rows: dict[str, str] = field(default_factory=dict)
    """Any other rows, which a user has added."""

    def sum_layers(self, path: Path, points: PointTotals | None = None) -> Totals:
        """The totals of the output that has these settings, from its layers as they now are."""
        # With no fields, images that have no CRS are just the parts of one collection.
        may_repeat = self.fields_sha256 or self.group_by or self.overlap == "separate"
        by = self.rows_by if may_repeat else None
        return sum_layers(path, by, bool(self.fields_sha256), bool(self.rules.blend.margin), points)

    @classmethod
    def from_rows(cls, rows: Mapping[str, str]) -> "RunSettings":
        """Text is stored as it is, any other type as JSON, and an unset value as an empty text."""
        values: dict[str, Any] = {
            name: text if str in (kind, *get_args(kind)) else msgspec.json.decode(text, type=kind)
            for name, kind in get_type_hints(cls).items()
            if (text := rows.get(name))
        }
        values["rules"] = msgspec.json.decode(rows["rules"], type=CountRules)
        known = {*get_type_hints(cls), *cls(**values).to_rows(), "rows_digest"}
        return cls(**values, users_rows={name: rows[name] for name in rows if name not in known})

    def to_rows(self) -> dict[str, str]:
        rows = {name: _as_text(value) for name, value in vars(self).items()}
        del rows["users_rows"]
        if not self.recounted_from:
            del rows["recounted_from"]
        blend = self.rules.blend
        for_display = {
            "points": str(blend.pet),
            "count_is": str(blend),
            "interval": f"{LEVEL:.0%}" if blend.margin else "none",
        }
        return {"format_version": str(FORMAT_VERSION), **rows, **for_display, **self.users_rows}


def values_of(kind: type[SceneOptions | FieldOptions], options: object) -> dict[str, Any]:
    """The options of one kind, taken from an object that holds those of several."""
    return {option.name: getattr(options, option.name) for option in fields(kind)}


def _as_text(value: object) -> str:
    if not value:
        return ""
    return str(value) if isinstance(value, str | Path) else json.dumps(msgspec.to_builtins(value))
