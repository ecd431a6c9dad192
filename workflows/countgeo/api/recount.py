"""The `recount` function."""

import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import countgeo
from countgeo.errors import InputError
from countgeo.inputs.destinations import check_geopackage, check_replaceable, field_settings
from countgeo.inputs.options import Inputs, PathLike
from countgeo_pipeline.output.exports import Exports
from countgeo_pipeline.output.journal import open_journal
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.output.recounts import placed_on, recounted_layers
from countgeo_pipeline.output.scene_paths import moved
from countgeo_pipeline.output.writer import Totals, publish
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
    fields_layer: str | None = None,
    fields_crs: str | None = None,
    id_column: str | None = None,
    inset: float = 0,
    csv: PathLike | None = None,
    parquet: PathLike | None = None,
    density: PathLike | None = None,
    overwrite: bool = False,
) -> RecountResult:
    """Count other fields from an output's count map and points, without the model or the scenes.

    The arguments are the options of `countgeo recount`.
    """
    started, source = time.monotonic(), Output.open(Path(counts))
    out = Path(out) if out else source.path.with_stem(f"{source.path.stem}-recount")
    check_geopackage(out, [counts, fields])
    scenes = [moved(place, source.path, out).absolute_path for place in source.places]
    exports = Exports.check([fields, *scenes], csv=csv, parquet=parquet, density=density)
    inputs = Inputs(
        fields=fields,
        fields_layer=fields_layer,
        fields_crs=fields_crs,
        id_column=id_column,
        inset=inset,
    )
    with open_journal(out) as journal:
        check_replaceable(out, overwrite)
        if not (opened := inputs.open_fields()):
            raise InputError("recount needs --fields, with the polygons to count in.")
        placed = placed_on(source, opened)
        settings = source.settings | {
            "countgeo_version": countgeo.__version__,
            "fields": str(fields),
            "fields_sha256": placed.digest,
            "id_column": id_column or "",
            **field_settings(inputs),
            "recounted_from": str(counts),
            # Ground may have been skipped, so no run of `infer` is up to date with this file.
            "inputs_sha256": "",
        }
        layers = recounted_layers(source, placed, out)
        totals = publish(out, layers, source.rules, settings, template=source.path)
        exported = exports.write(out, journal)
    if not totals.has_intervals:
        log.warning(NO_INTERVALS)
    seconds = round(time.monotonic() - started, 2)
    return RecountResult(**asdict(totals), out=out, exports=exported, seconds=seconds)
