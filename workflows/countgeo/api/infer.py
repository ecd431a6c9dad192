"""The `infer` function."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from countgeo.errors import InputError
from countgeo.inference.fingerprint import Fingerprint
from countgeo.inputs.destinations import check_geopackage
from countgeo.inputs.options import Inputs, PathLike
from countgeo_pipeline.imagery.handles import closing_rasters
from countgeo_pipeline.imagery.sources import Sources, as_list, find_images
from countgeo_pipeline.output.exports import Exports
from countgeo_pipeline.output.extending import find_previous
from countgeo_pipeline.output.journal import Journal, open_journal
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.output.totals import Totals
from countgeo_pipeline.statistics.intervals import NO_INTERVALS
from countgeo_pipeline.tiling.mosaics import Overlap

if TYPE_CHECKING:
    from countgeo.inference.run import InferenceRun

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class InferResult(Totals):
    out: Path
    exports: list[Path]
    scenes: int
    failed: dict[str, str]
    """Why each failed scene failed."""
    precision: str
    tiles_counted: int
    """How many tiles this run counted. Those that an earlier run saved are not included."""
    seconds: float


@closing_rasters()
def infer(
    scenes: Sources,
    out: PathLike = "counts.gpkg",
    *,
    model: PathLike | None = None,
    points: bool = True,
    overlap: Overlap | None = None,
    group_by: str | None = None,
    csv: PathLike | None = None,
    parquet: PathLike | None = None,
    density: PathLike | None = None,
    tile_size: int | None = None,
    batch_size: int | None = None,
    precision: str = "auto",
    device: str = "auto",
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: PathLike | None = None,
    wait: str | float | None = None,
    overwrite: bool = False,
    **options: Any,
) -> InferResult:
    """Count the objects in scenes, for each field or each scene, and write a GeoPackage.

    The arguments are the options of `countgeo infer`. A bad scene among good ones raises nothing:
    look at the result's `failed`.
    """
    started, out, inputs, sources = time.monotonic(), Path(out), Inputs(**options), as_list(scenes)
    check_geopackage(out, [inputs.fields])
    if batch_size is not None and batch_size < 1:
        raise InputError(f"--batch-size must be 1 or more, not {batch_size}.")
    images = find_images(sources)
    read = [inputs.fields, *sources, *images]
    exports = Exports.check(read, csv=csv, parquet=parquet, density=density)
    asked, where = (points, overlap, group_by, tile_size), (scheduler, slurm, workers, device, wait)
    files = [*images, *filter(None, [inputs.fields, model])]
    fingerprint = Fingerprint.of(files, out, (model, inputs, precision, asked, where))

    with open_journal(out) as journal:
        previous = find_previous(out, overwrite)
        if previous and not overwrite and fingerprint.matches(journal.recall("fingerprint"), out):
            log.info("%s is up to date.", out)
            failed, tiles_counted = {}, 0
        else:
            # Dask is slow to import, and a run with nothing to do does not need it.
            from countgeo.cluster.cluster import Cluster
            from countgeo.inference.request import Request, check_precision
            from countgeo.inference.run import InferenceRun
            from countgeo.inputs.model_store import model_path, open_model

            check_precision(precision)
            cluster = Cluster.check(*where)
            # Record the model file's state before reading it, as it may change during the run.
            fingerprint = fingerprint.with_model(model_path(model))
            request = Request.check(images, open_model(model), inputs, *asked)
            if overwrite:
                journal.start_overwriting()
                previous = None
            run = InferenceRun.resume(request, journal, previous, precision)
            if not run.is_up_to_date(previous):
                run.complete(cluster, batch_size)
            previous = _published(run, previous, out, fingerprint, journal)
            failed, tiles_counted = run.request.survey.errors, run.tiles_counted
        totals = previous.totals
        if not totals.has_intervals:
            log.warning(NO_INTERVALS)
        exported = exports.write(out, journal)

    return InferResult(
        **vars(totals),
        out=out,
        exports=exported,
        scenes=len(images),
        failed=failed,
        precision=previous.settings.precision,
        tiles_counted=tiles_counted,
        seconds=round(time.monotonic() - started, 2),
    )


def _published(
    run: "InferenceRun",
    previous: Output | None,
    out: Path,
    fingerprint: Fingerprint,
    journal: Journal,
) -> Output:
    # A damaged scene is tried by every run. When it fails again, nothing has changed.
    if previous and run.is_up_to_date(previous):
        log.info("%s is up to date.", out)
    else:
        run.write(out)
        previous = find_previous(out, overwrite=False)
        assert previous
    if fingerprint.covers(run.request.survey):
        journal.note_if_room("fingerprint", fingerprint.note(out))
    return previous
