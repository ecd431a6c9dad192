"""A run's account of its tiles: which the journal has, and getting the rest counted."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from countgeo.inference.cluster import Cluster
from countgeo.inference.dispatch import Dispatcher
from countgeo.inference.request import Request
from countgeo.inference.worker import Job
from countgeo.progress import progress
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.output.journal import Journal, tile_key
from countgeo_pipeline.plan import Tile
from countgeo_pipeline.tally import Tally

log = logging.getLogger("countgeo")


@dataclass
class Ledger:
    request: Request
    """Less the scenes that have failed so far."""
    journal: Journal
    precision: str
    """`auto` until a worker has chosen."""
    tiles_counted: int = 0
    keys: set[bytes] = field(default_factory=set)
    """Of every tile that the request needs, once it is complete."""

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

    def results(self) -> Iterator[tuple[Tile, Tally | None]]:
        for key, tile in self._keyed_tiles():
            yield tile, self.journal.read(key)

    def _keyed_tiles(self) -> Iterator[tuple[bytes, Tile]]:
        identity = self.request.identity(self.precision)
        return ((tile_key(tile, identity), tile) for tile in self.request.tiles())

    def _take_stock(self) -> int:
        """Find the request's keys, and return the pixels that are still to be counted."""
        self.keys, missing, missing_px = set(), 0, 0
        for key, tile in self._keyed_tiles():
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
            for key, tile in self._keyed_tiles()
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
