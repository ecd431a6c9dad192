"""The one writer: from saved tiles to a whole GeoPackage."""

import hashlib
import json
import logging
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import compress
from pathlib import Path

from countgeo_pipeline.output.counts import Blend, Counts
from countgeo_pipeline.output.files import explaining, replacing
from countgeo_pipeline.output.geopackage import FORMAT_VERSION, digest_layers, query, write_layer
from countgeo_pipeline.output.layers import (
    Results,
    count_map_layer,
    points_layer,
    run_layer,
    scenes_layer,
)
from countgeo_pipeline.output.previous import LAYERS, Previous, check_closed
from countgeo_pipeline.survey import Survey

PASSES = 3
"""How often the results are read: for `counts`, for `points` and for `count_map`."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Totals:
    """An output in brief. Its `run` layer keeps this, so a run with nothing to do reads no more."""

    count: float
    rows: int
    rows_not_covered: int
    points: int

    @classmethod
    def read(cls, settings: Mapping[str, str]) -> "Totals":
        return cls(**json.loads(settings["totals"]))


def write_output(
    out: Path,
    survey: Survey,
    results: Callable[[], Results],
    blend: Blend,
    settings: Mapping[str, str],
) -> Totals:
    """Replace `out`, keeping any layers and styles that a user added to it.

    `results` is read once for each layer, so that no more than a tile is held at a time.
    """
    counts = Counts(survey, blend)
    seconds: dict[str, float] = defaultdict(float)
    for tile, tally in results():
        counts.add(tile, tally)
        own = list(compress(tile.scenes, tile.counted))
        for scene in own:
            seconds[scene.name] += tally.seconds.item() / len(own)

    # SQLite's locks fail on some network file systems, so the file is built on local disk.
    with tempfile.TemporaryDirectory(prefix="countgeo-") as folder:
        local = Path(folder, "counts.gpkg")
        previous, before = Previous.find(out, overwrite=True), _state(out)
        with explaining(local, "Make room there or set TMPDIR to a larger disk"):
            loss = _carry_over(previous, local, survey) if previous else "could not be carried over"
            rows = write_layer(local, counts.layer())
            points = write_layer(local, points_layer(survey, results()))
            write_layer(local, scenes_layer(survey, seconds, out))
            write_layer(local, count_map_layer(results()))
            [(count, covered)] = query(local, 'SELECT total("count"), count("count") FROM counts')
            totals = Totals(count, rows, rows - covered, points)
            settings = {
                "format_version": str(FORMAT_VERSION),
                **settings,
                "count_is": str(blend),
                "totals": json.dumps(asdict(totals)),
                "written": datetime.now().astimezone().isoformat(timespec="seconds"),
            }
            write_layer(local, run_layer({**settings, "rows_digest": _digest(local, settings)}))
        with explaining(out), replacing(out) as draft:
            shutil.copyfile(local, draft)
            check_closed(out)
            if _state(out) != before:
                loss = "changed while the new file was written"
            if loss and out.exists() and out.stat().st_size:
                _keep_dated_copy(out, loss)
    return totals


def _carry_over(previous: Previous, local: Path, survey: Survey) -> str | None:
    """Start from the earlier file. Returns what it holds that the new one will not, if anything."""
    shutil.copyfile(previous.path, local)
    if _digest(local, previous.settings) != previous.settings.get("rows_digest"):
        return "had edited rows"
    return "had counts of a scene that now fails" if previous.has_counts_of(survey.errors) else None


def _digest(path: Path, settings: Mapping[str, str]) -> str:
    """Changes when any row of ours is edited."""
    rest = [item for item in settings.items() if item[0] != "rows_digest"]
    return hashlib.sha256(repr((digest_layers(path, LAYERS), rest)).encode()).hexdigest()


def _state(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _keep_dated_copy(out: Path, reason: str) -> None:
    copy = out.with_stem(f"{out.stem}.{datetime.now():%Y-%m-%d-%H%M%S-%f}")
    with replacing(copy) as draft:
        shutil.copyfile(out, draft)
    log.warning("%s %s. It is kept as %s.", out, reason, copy)
