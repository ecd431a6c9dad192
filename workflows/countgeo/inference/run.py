"""The `infer` function."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import countgeo
from countgeo.errors import InputError
from countgeo.inference.cluster import Cluster
from countgeo.inference.dispatch import Dispatcher, dispatching
from countgeo.inference.request import Request
from countgeo.inference.worker import Job, resolve_precision
from countgeo.inputs import Inputs, PathLike, SceneKeywords
from countgeo.model_store import open_model
from countgeo.progress import progress
from countgeo.units import parse_seconds
from countgeo_models.hardware import DTYPES
from countgeo_pipeline import datasets
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.mosaics import Overlap
from countgeo_pipeline.output.files import check_destination
from countgeo_pipeline.output.geopackage import read_totals
from countgeo_pipeline.output.journal import Journal, open_journal, tile_key
from countgeo_pipeline.output.previous import Previous
from countgeo_pipeline.output.writer import write_output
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
    scheduler: str | None = None,
    wait: str | float = "2m",
    overwrite: bool = False,
    **reading: Unpack[SceneKeywords],
) -> InferResult:
    """Count the objects in scenes, for each field or each scene, and write a GeoPackage.

    The arguments are the options of `countgeo infer`. A bad scene among good ones raises nothing:
    look at the result's `failed`.
    """
    started, out, inputs = time.monotonic(), Path(out), Inputs(**reading)
    if out.suffix.lower() != ".gpkg":
        raise InputError(f"The output is a GeoPackage, so --out {out} must end in .gpkg.")
    if precision not in ("auto", *DTYPES):
        raise InputError(f"--precision is auto, {', '.join(DTYPES)}, not {precision!r}.")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"--batch-size must be 1 or more, not {batch_size}.")
    check_destination(out, [inputs.fields])
    cluster = Cluster(scheduler, workers, device, parse_seconds(wait, "--wait"))

    with ExitStack() as stack:
        stack.callback(datasets.close_all)
        request = Request.check(
            scenes, open_model(model), inputs, points, overlap, group_by, tile_size
        )
        journal = stack.enter_context(open_journal(out))
        previous = Previous.find(out, overwrite)
        if overwrite:
            journal.forget_if_published()
            previous = None
        elif previous:
            asked = {} if precision == "auto" else {"precision": precision}
            previous.check_extended_by(request.settings | asked, request.survey.names)
        for name, cause in request.survey.errors.items():
            log.error("%s %s", name, cause)

        counted = 0
        if previous and previous.settings.get("inputs_sha256") == request.inputs_digest():
            log.info("%s is up to date.", out)
        else:
            if precision == "auto":  # Keep to the first choice, whatever hardware resumes the run.
                first = previous.settings["precision"] if previous else journal.recall("precision")
                precision = first or "auto"
            request, precision, counted = _count(request, cluster, journal, precision, batch_size)
            _write(out, request, journal, precision)

    rows, not_covered, count, found = read_totals(out)
    survey, seconds = request.survey, round(time.monotonic() - started, 2)
    return InferResult(
        out, count, rows, not_covered, found, len(survey.names), survey.errors, counted, seconds
    )


def _count(
    request: Request, cluster: Cluster, journal: Journal, precision: str, batch_size: int | None
) -> tuple[Request, str, int]:
    """Get every tile into the journal. Returns the request less its failed scenes."""
    saved = len(journal)
    with cluster.connect() as client:
        chosen = client.submit(resolve_precision, cluster.device, precision, pure=False).result()
        if precision == "auto":
            journal.note("precision", chosen)
        job = Job(
            model=request.stored.data,
            tiling=request.tiling,
            device=cluster.device,
            precision=chosen,
            points=request.blend.pet,
            batch_size=batch_size,
            spare_threads=cluster.spare_threads,
        )
        with dispatching(client, job, cluster.wait_s) as dispatcher:
            # A scene that fails counts for nothing, so the tiles around it are planned again.
            while failures := _count_missing(request, dispatcher, journal, chosen):
                request = replace(request, survey=request.survey.without(failures))
                for failure in failures:
                    log.error("%s", failure)
    return request, chosen, len(journal) - saved


def _count_missing(
    request: Request, dispatcher: Dispatcher, journal: Journal, precision: str
) -> list[SceneError]:
    identity = request.identity(precision)
    failures: dict[str, SceneError] = {}

    def skip(tile: Tile) -> bool:
        return tile_key(tile, identity) in journal or any(s.name in failures for s in tile.scenes)

    total_px, done_px = sum(tile.box.area for tile in request.tiles() if not skip(tile)), 0
    with progress("Counting") as report:
        for tile, outcome in dispatcher.run(request.tiles(), total_px, skip):
            if isinstance(outcome, SceneError):
                failures[outcome.scene] = outcome
            else:
                journal.add(tile_key(tile, identity), outcome)
            done_px += tile.box.area
            report(done_px / total_px, f"{done_px / 1e6:,.0f} of {total_px / 1e6:,.0f} Mpx")
    return list(failures.values())


def _write(out: Path, request: Request, journal: Journal, precision: str) -> None:
    identity = request.identity(precision)
    keys = set()

    def results() -> Iterator[tuple[Tile, Tally]]:
        for tile in request.tiles():
            keys.add(key := tile_key(tile, identity))
            if tally := journal.read(key):
                yield tile, tally

    fields = request.survey.fields
    settings = {
        "countgeo_version": countgeo.__version__,
        "model": str(request.stored.path),
        "fields": str(fields.path) if fields else "",
        **request.settings,
        "precision": precision,
        "tile_size": str(request.tiling.tile_px),
        "working_resolution": str(request.tiling.scale),
        "inputs_sha256": request.inputs_digest(),
    }
    write_output(out, request.survey, results, request.blend, settings)
    journal.mark_published(keys)
