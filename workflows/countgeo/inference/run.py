"""A run's account of its tiles: which the journal has, getting the rest, and writing them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import countgeo
from countgeo.cluster.cluster import Cluster
from countgeo.cluster.dispatch import Dispatcher
from countgeo.cluster.worker import Job
from countgeo.inference.request import Request
from countgeo.progress import progress
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.output.extending import Previous
from countgeo_pipeline.output.journal import Journal, tile_key
from countgeo_pipeline.output.writer import PASSES, write_output
from countgeo_pipeline.tiling.plan import Tile
from countgeo_pipeline.tiling.result import TileResult

log = logging.getLogger("countgeo")


@dataclass
class InferenceRun:
    request: Request
    """Less the scenes that have failed so far."""
    journal: Journal
    precision: str
    """`auto` until a worker has chosen."""
    tiles_counted: int = 0
    keys: set[bytes] = field(default_factory=set)
    """Of every tile that the request needs, once it is complete."""

    @classmethod
    def resume(
        cls, request: Request, journal: Journal, previous: Previous | None, precision: str
    ) -> "InferenceRun":
        """Go on from an earlier output, if this run would lose nothing of it."""
        if previous:
            asked = {} if precision == "auto" else {"precision": precision}
            previous.check_extended_by(
                request.settings | asked, request.field_options, request.survey.names
            )
        for name, cause in request.survey.errors.items():
            log.error("%s %s", name, cause)
        if precision == "auto":  # Keep to the first choice, whatever hardware resumes the run.
            first = previous.settings.get("precision") if previous else journal.recall("precision")
            precision = first or "auto"
        return cls(request, journal, precision)

    def is_in(self, output: Previous | None) -> bool:
        return output is not None and output.inputs_digest == self.request.inputs_digest()

    def complete(self, cluster: Cluster, batch_size: int | None) -> None:
        """Get every tile into the journal. No cluster is started if they are all there."""
        missing_px = None if self.precision == "auto" else self._take_stock()
        if missing_px == 0:
            return
        with cluster.connect(self.journal.folder) as client:
            dispatcher = Dispatcher(client, cluster.wait_s)
            hardware = dispatcher.probe(cluster.device, self.precision)
            if missing_px is None:
                self.precision = hardware.precision
                self.journal.note("precision", self.precision)
                missing_px = self._take_stock()
            job = Job(
                model=self.request.stored.data,
                tiling=self.request.tiling,
                device=cluster.device,
                precision=self.precision,
                points=self.request.blend.pet,
                batch_size=batch_size,
                spare_threads=cluster.spare_threads,
            )
            with dispatcher.working_on(job):
                # A scene that fails counts for nothing, so the tiles around it are planned again.
                while missing_px and (
                    failures := self._count_missing(dispatcher, missing_px, hardware.is_gpu)
                ):
                    survey = self.request.survey.without(failures)
                    self.request = replace(self.request, survey=survey)
                    for failure in failures:
                        log.error("%s", failure)
                    missing_px = self._take_stock()

    def write(self, out: Path) -> None:
        request, fields = self.request, self.request.survey.fields
        settings = {
            "countgeo_version": countgeo.__version__,
            "model": request.stored.name,
            "fields": str(fields.path) if fields else "",
            **request.settings,
            **request.field_options,
            "precision": self.precision,
            "tile_size": str(request.tiling.tile_px),
            "working_resolution": str(request.tiling.scale),
            "inputs_sha256": request.inputs_digest(),
        }
        with progress("Writing") as report:
            steps = count(1)

            def results() -> Iterator[tuple[Tile, TileResult]]:
                for key, tile in self._keyed(request.all_tiles()):
                    if key in self.keys:
                        report(next(steps) / (PASSES * len(self.keys)), "")
                        if result := self.journal.read(key):
                            yield tile, result

            write_output(out, request.survey, results, request.rules, settings)
        self.journal.mark_published(self.keys)

    def _keyed(self, tiles: Iterator[Tile]) -> Iterator[tuple[bytes, Tile]]:
        identity = self.request.identity(self.precision)
        return ((tile_key(tile, identity), tile) for tile in tiles)

    def _take_stock(self) -> int:
        """Find the request's keys, and return the pixels that are still to be counted."""
        self.keys, missing, missing_px = set(), 0, 0
        for key, tile in self._keyed(self.request.bare_tiles()):
            self.keys.add(key)
            if key not in self.journal:
                missing, missing_px = missing + 1, missing_px + tile.box.area
        if missing < len(self.keys):
            log.info("%d of %d tiles are saved already.", len(self.keys) - missing, len(self.keys))
        return missing_px

    def _count_missing(
        self, dispatcher: Dispatcher, total_px: int, on_gpus: bool
    ) -> list[SceneError]:
        identity = self.request.identity(self.precision)
        failures: dict[str, SceneError] = {}
        missing = (
            tile
            for key, tile in self._keyed(self.request.tiles())
            if key not in self.journal and not any(s.name in failures for s in tile.scenes)
        )
        with progress("Counting") as report:
            done_px = 0
            for finished in dispatcher.count(missing, total_px, on_gpus):
                for tile, outcome in finished:
                    if isinstance(outcome, SceneError):
                        failures[outcome.scene] = outcome
                    else:
                        self.journal.add(tile_key(tile, identity), outcome)
                        self.tiles_counted += 1
                    done_px += tile.box.area
                report(done_px / total_px, f"{done_px / 1e6:,.0f} of {total_px / 1e6:,.0f} Mpx")
        return list(failures.values())
