"""The `infer` function."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Unpack

import countgeo
from countgeo.errors import InputError
from countgeo.inference.cluster import Cluster
from countgeo.inference.ledger import Ledger
from countgeo.inference.request import Request
from countgeo.inputs import Inputs, PathLike, SceneKeywords
from countgeo.model_store import open_model
from countgeo.progress import progress
from countgeo_models.hardware import DTYPES
from countgeo_pipeline import datasets
from countgeo_pipeline.mosaics import Overlap
from countgeo_pipeline.output.files import check_destination
from countgeo_pipeline.output.journal import open_journal
from countgeo_pipeline.output.previous import Previous
from countgeo_pipeline.output.writer import PASSES, Totals, write_output
from countgeo_pipeline.plan import Tile
from countgeo_pipeline.sources import Sources
from countgeo_pipeline.tally import Tally

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class InferResult:
    out: Path
    count: float
    """The sum of the `count` column."""
    rows: int
    rows_not_covered: int
    points: int
    scenes: int
    failed: dict[str, str]
    """Why each failed scene failed."""
    precision: str
    tiles_counted: int
    """By this run. Tiles that an earlier run saved are not counted again."""
    seconds: float


def infer(
    scenes: Sources,
    out: PathLike = "counts.gpkg",
    *,
    model: PathLike | None = None,
    points: bool = True,
    overlap: Overlap | None = None,
    group_by: str | None = None,
    tile_size: int | None = None,
    batch_size: int | None = None,
    precision: str = "auto",
    device: str = "auto",
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: PathLike | None = None,
    wait: str | float | None = None,
    overwrite: bool = False,
    **reading: Unpack[SceneKeywords],
) -> InferResult:
    """Count the objects in scenes, for each field or each scene, and write a GeoPackage.

    The arguments are the options of `countgeo infer`. A bad scene among good ones raises nothing:
    look at the result's `failed`.
    """
    started, out, inputs = time.monotonic(), Path(out), Inputs(**reading)
    check_destination(out, [inputs.fields])
    if out.suffix.lower() != ".gpkg":
        raise InputError(f"The output is a GeoPackage, so --out {out} must end in .gpkg.")
    if precision not in ("auto", *DTYPES):
        raise InputError(f"--precision is auto, {', '.join(DTYPES)}, not {precision!r}.")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"--batch-size must be 1 or more, not {batch_size}.")
    cluster = Cluster.check(scheduler, slurm, workers, device, wait)

    with ExitStack() as stack:
        stack.callback(datasets.close_all)
        request = Request.check(
            scenes, open_model(model), inputs, points, overlap, group_by, tile_size
        )
        journal = stack.enter_context(open_journal(out))
        previous = Previous.find(out, overwrite)
        if overwrite:
            journal.start_overwriting()
            previous = None
        elif previous:
            asked = {} if precision == "auto" else {"precision": precision}
            previous.check_extended_by(
                request.settings | asked, request.field_options, request.survey.names
            )
        for name, cause in request.survey.errors.items():
            log.error("%s %s", name, cause)

        if precision == "auto":  # Keep to the first choice, whatever hardware resumes the run.
            first = previous.settings.get("precision") if previous else journal.recall("precision")
            precision = first or "auto"
        ledger = Ledger(request, journal, precision)
        if not (previous and previous.inputs_digest == request.inputs_digest()):
            ledger.complete(cluster, batch_size)
        # A damaged scene is tried by every run. When it fails again, nothing has changed.
        if previous and previous.inputs_digest == ledger.request.inputs_digest():
            log.info("%s is up to date.", out)
            totals = Totals.read(previous.settings)
        else:
            totals = _write(out, ledger)

    survey = ledger.request.survey
    return InferResult(
        out=out,
        count=totals.count,
        rows=totals.rows,
        rows_not_covered=totals.rows_not_covered,
        points=totals.points,
        scenes=len(survey.names),
        failed=survey.errors,
        precision=ledger.precision,
        tiles_counted=ledger.tiles_counted,
        seconds=round(time.monotonic() - started, 2),
    )


def _write(out: Path, ledger: Ledger) -> Totals:
    request, fields = ledger.request, ledger.request.survey.fields
    settings = {
        "countgeo_version": countgeo.__version__,
        "model": str(request.stored.path),
        "fields": str(fields.path) if fields else "",
        **request.settings,
        **request.field_options,
        "precision": ledger.precision,
        "tile_size": str(request.tiling.tile_px),
        "working_resolution": str(request.tiling.scale),
        "inputs_sha256": request.inputs_digest(),
    }
    with progress("Writing") as report:
        steps = count(1)

        def results() -> Iterator[tuple[Tile, Tally]]:
            for tile, tally in ledger.results():
                report(next(steps) / (PASSES * len(ledger.keys)), "")
                if tally:
                    yield tile, tally

        totals = write_output(out, request.survey, results, request.blend, settings)
    ledger.journal.mark_published(ledger.keys)
    return totals
