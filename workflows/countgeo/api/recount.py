"""The `recount` function."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import countgeo
from countgeo.errors import InputError
from countgeo.inputs.destinations import check_geopackage, check_replaceable
from countgeo.inputs.options import PathLike
from countgeo_pipeline.fields.fields import FieldOptions
from countgeo_pipeline.output.exports import Exports
from countgeo_pipeline.output.extending import find_previous
from countgeo_pipeline.output.journal import open_journal
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.output.recounts import placed_on, recounted_layers
from countgeo_pipeline.output.scene_paths import moved
from countgeo_pipeline.output.totals import Totals
from countgeo_pipeline.output.writer import publish
from countgeo_pipeline.statistics.intervals import NO_INTERVALS

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class RecountResult(Totals):
    out: Path
    exports: list[Path]
    seconds: float


def recount(
    counts: PathLike,
    fields: PathLike,
    out: PathLike | None = None,
    *,
    csv: PathLike | None = None,
    parquet: PathLike | None = None,
    density: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> RecountResult:
    """Count other fields from an output's count map and points, without the model or the scenes.

    The arguments are the options of `countgeo recount`.
    """
    started, source = time.monotonic(), Output.open(Path(counts))
    out = Path(out) if out else source.path.with_stem(f"{source.path.stem}-recount")
    check_geopackage(out, [counts, fields])
    scenes = [moved(scene.path, source.path, out).absolute_path for scene in source.scenes]
    exports = Exports.check([fields, *scenes], csv=csv, parquet=parquet, density=density)
    field_options = FieldOptions(fields=fields, **options)
    with open_journal(out) as journal:
        check_replaceable(out, overwrite)
        find_previous(out, overwrite)  # It refuses a file that cannot be written into.
        if not (opened := field_options.open_fields()):
            raise InputError("recount needs --fields, with the polygons to count in.")
        placed = placed_on(source, opened)
        settings = replace(
            source.settings,
            **vars(field_options),
            countgeo_version=countgeo.__version__,
            fields_sha256=placed.digest,
            recounted_from=str(counts),
            # The source may not cover the new fields, so `infer` must never find this up to date.
            inputs_sha256=None,
        )
        layers = recounted_layers(source, placed, out)
        totals = publish(out, layers, settings, template=source.path)
        exported = exports.write(out, journal)
    if not totals.has_intervals:
        log.warning(NO_INTERVALS)
    seconds = round(time.monotonic() - started, 2)
    return RecountResult(**vars(totals), out=out, exports=exported, seconds=seconds)
