"""Counting the tiles that the journal lacks, and writing the output from the journal."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from countgeo.cluster.cluster import Cluster
from countgeo.cluster.dispatch import Dispatcher
from countgeo.cluster.worker import Job
from countgeo.counting.counter import announce
from countgeo.inference.request import Request
from countgeo.progress import progress
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.output.extending import check_extends
from countgeo_pipeline.output.journal import Journal, tile_key
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.output.settings import COUNT_SETTINGS, RunSettings
from countgeo_pipeline.output.writer import PASSES, write_output
from countgeo_pipeline.tiling.plan import Tile, with_fields
from countgeo_pipeline.tiling.result import TileResult

log = logging.getLogger("countgeo")


@dataclass
class InferenceRun:
    request: Request
    """When a scene fails, this is replaced by a request whose survey records the failure."""
    journal: Journal
    precision: str
    """`auto` until a worker has chosen."""
    tiles_counted: int = 0
    _tiles: dict[bytes, Tile] = field(default_factory=dict)
    """Every tile of the request, by its key in the journal."""

    @classmethod
    def resume(
        cls, request: Request, journal: Journal, previous: Output | None, precision: str
    ) -> "InferenceRun":
        """Go on from an earlier output, if this run would lose nothing of it."""
        run = cls(request, journal, precision)
        if previous:
            check_extends(previous, run.settings, request.survey.names, request.stored.is_bundled)
        for name, cause in request.survey.errors.items():
            log.error("%s %s", name, cause)
        if precision == "auto":  # Keep the first choice, whatever hardware resumes the run.
            first = previous.run_rows.get("precision") if previous else journal.recall("precision")
            run.precision = first or "auto"
        return run

    @property
    def settings(self) -> RunSettings:
        return replace(self.request.settings, precision=self.precision)

    def is_up_to_date(self, output: Output | None) -> bool:
        if not output or output.fault() or not output.settings.totals:
            return False
        return output.settings.inputs_sha256 == self.request.inputs_digest()

    def complete(self, cluster: Cluster, batch_size: int | None) -> None:
        """Get every tile into the journal. No cluster is started if they are all there."""
        missing = None if self.precision == "auto" else self._plan()
        if missing == []:
            return
        with cluster.connect(self.journal.folder) as client:
            dispatcher = Dispatcher(client, cluster.wait_s)
            has_graphs = bool(self.request.stored.model.graphs)
            hardware = dispatcher.probe(cluster.device, self.precision, has_graphs)
            announce(hardware.device, hardware.precision)
            if missing is None:
                self.precision = hardware.precision
                self.journal.note("precision", self.precision)
                missing = self._plan()
            job = Job(
                model=self.request.stored.data,
                tiling=self.request.tiling,
                device=cluster.device,
                precision=self.precision,
                points=self.settings.rules.blend.pet,
                batch_size=batch_size,
                spare_threads=cluster.spare_threads,
            )
            with dispatcher.working_on(job):
                # A scene that fails is left out whole, so the tiles around it are planned again.
                on_gpus = hardware.device.is_gpu
                while missing and (failures := self._count(dispatcher, missing, on_gpus)):
                    survey = self.request.survey.without(failures)
                    self.request = replace(self.request, survey=survey)
                    for failure in failures:
                        log.error("%s", failure)
                    missing = self._plan()

    def write(self, out: Path) -> None:
        settings = replace(self.settings, inputs_sha256=self.request.inputs_digest())
        with progress("Writing") as report:
            steps = count(1)

            def results() -> Iterator[tuple[Tile, TileResult]]:
                for key, tile in self._tiles.items():
                    report(next(steps) / (PASSES * len(self._tiles)), "")
                    if result := self.journal.read(key):
                        yield tile, result

            write_output(out, self.request.survey, results, settings)
        self.journal.mark_published(self._tiles)

    def _plan(self) -> list[Tile]:
        """Plan the request's tiles, and return those that are not in the journal."""
        identity = self._identity()
        self._tiles = {tile_key(tile, identity): tile for tile in self.request.tiles()}
        missing = [tile for key, tile in self._tiles.items() if key not in self.journal]
        if saved := len(self._tiles) - len(missing):
            log.info("%d of %d tiles are saved already.", saved, len(self._tiles))
        return missing

    def _identity(self) -> str:
        """The settings that every tile's result depends on, as text for `tile_key`."""
        rows = self.settings.to_rows()
        counting = {name: rows[name] for name in COUNT_SETTINGS}
        return json.dumps([rows["countgeo_version"], self.precision, counting])

    def _count(self, dispatcher: Dispatcher, tiles: list[Tile], on_gpus: bool) -> list[SceneError]:
        identity, request = self._identity(), self.request
        done_px, total_px = 0, sum(tile.box.area for tile in tiles)
        failures: dict[str, SceneError] = {}
        pending = (
            tile
            for tile in with_fields(tiles, request.survey.fields, request.tiling)
            if not any(scene.name in failures for scene in tile.scenes)
        )
        with progress("Counting") as report:
            for finished in dispatcher.count(pending, total_px, on_gpus):
                for tile, outcome in finished:
                    if isinstance(outcome, SceneError):
                        failures[outcome.scene] = outcome
                    else:
                        self.journal.add(tile_key(tile, identity), outcome)
                        self.tiles_counted += 1
                    done_px += tile.box.area
                report(done_px / total_px, f"{done_px / 1e6:,.0f} of {total_px / 1e6:,.0f} Mpx")
        return list(failures.values())
