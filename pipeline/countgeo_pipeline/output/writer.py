"""The one writer: from saved tiles to a whole GeoPackage."""

import hashlib
import json
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import compress
from pathlib import Path

import msgspec

from countgeo_pipeline.output.count_maps import count_map_layer
from countgeo_pipeline.output.counts import counts_for
from countgeo_pipeline.output.extending import LAYERS, Previous, check_closed
from countgeo_pipeline.output.files import explaining, file_state, keep_dated_copy, replacing
from countgeo_pipeline.output.geopackage import (
    FORMAT_VERSION,
    Layer,
    digest_layers,
    query,
    write_layer,
)
from countgeo_pipeline.output.layers import Results, points_layer, run_layer, scenes_layer
from countgeo_pipeline.output.measures import CountRules
from countgeo_pipeline.output.styles import write_styles
from countgeo_pipeline.statistics.intervals import LEVEL
from countgeo_pipeline.tiling.survey import Survey

PASSES = 3
"""How often the results are read: for `counts`, for `points` and for `count_map`."""


@dataclass(frozen=True)
class Totals:
    """An output in brief. Its `run` layer keeps this, so a run with nothing to do reads no more."""

    count: float
    """The sum of the `count` column."""
    rows: int
    rows_not_covered: int
    rows_flagged: int
    """Of those that have a count."""
    points: int
    has_intervals: bool

    @classmethod
    def read(cls, settings: Mapping[str, str]) -> "Totals":
        return cls(**json.loads(settings["totals"]))


def write_output(
    out: Path,
    survey: Survey,
    results: Callable[[], Results],
    rules: CountRules,
    settings: Mapping[str, str],
) -> Totals:
    """`results` is read once for each layer, so that no more than a tile is held at a time."""
    counts = counts_for(survey, rules)
    seconds: dict[str, float] = defaultdict(float)
    for tile, result in results():
        counts.add(tile, result)
        own = list(compress(tile.scenes, tile.counted))
        for scene in own:
            seconds[scene.name] += result.seconds.item() / len(own)
    layers = [
        counts.layer(),
        points_layer(survey, results()),
        scenes_layer(survey, seconds, out),
        count_map_layer(results()),
    ]
    first = survey.scenes[0]
    pixel_m2 = math.prod(first.pixel_m) if first.pixel_m and not first.crs else None
    settings = {
        **settings,
        "rows_by": survey.grouping.column or "",
        "unit_area_m2": str(pixel_m2 / abs(first.transform.determinant)) if pixel_m2 else "",
    }
    return publish(out, layers, rules, settings, failed=survey.errors)


def publish(
    out: Path,
    layers: list[Layer],
    rules: CountRules,
    settings: Mapping[str, str],
    failed: Iterable[str] = (),
    template: Path | None = None,
) -> Totals:
    """Replace `out`, keeping the layers and styles that a user added to it, or else to `template`.

    `failed` are the scenes that the new file has no counts of.
    """
    # SQLite's locks fail on some network file systems, so the file is built on local disk.
    with tempfile.TemporaryDirectory(prefix="countgeo-") as folder:
        local = Path(folder, "counts.gpkg")
        previous, before = Previous.find(out, overwrite=True), file_state(out)
        with explaining(local, "Make room there or set TMPDIR to a larger disk"):
            if start := (previous.path if previous else template):
                shutil.copyfile(start, local)
            loss = _loss(previous, local, failed, settings)
            rows = {layer.name: write_layer(local, layer) for layer in layers}
            totals = _totals(local, rows, rules)
            settings = {
                "format_version": str(FORMAT_VERSION),
                **settings,
                "crs": layers[0].crs or "",
                "count_is": str(rules.blend),
                "interval": f"{LEVEL:.0%}" if rules.blend.margin else "none",
                "rules": msgspec.json.encode(rules).decode(),
                "totals": json.dumps(asdict(totals)),
                "written": datetime.now().astimezone().isoformat(timespec="seconds"),
            }
            write_layer(local, run_layer(settings | {"rows_digest": _digest(local, settings)}))
            write_styles(local)
        with explaining(out), replacing(out) as draft:
            shutil.copyfile(local, draft)
            check_closed(out)
            if file_state(out) != before:
                loss = "changed while the new file was written"
            if loss and out.exists() and out.stat().st_size:
                keep_dated_copy(out, loss)
    return totals


def _totals(path: Path, rows: dict[str, int], rules: CountRules) -> Totals:
    [(count, covered, flagged)] = query(
        path, 'SELECT total("count"), count("count"), count("count" || flag) FROM counts'
    )
    not_covered = rows["counts"] - covered
    return Totals(
        count, rows["counts"], not_covered, flagged, rows["points"], bool(rules.blend.margin)
    )


def _loss(
    previous: Previous | None, copy: Path, failed: Iterable[str], settings: Mapping[str, str]
) -> str | None:
    """What the earlier file holds that the new one will not, if anything."""
    if not previous:
        return "could not be carried over"
    if _digest(copy, previous.settings) != previous.settings.get("rows_digest"):
        return "had edited rows"
    if "recounted_from" in previous.settings.keys() - settings.keys():
        return "was a recount, whose points may have been corrected"
    return "had counts of a scene that now fails" if previous.has_counts_of(failed) else None


def _digest(path: Path, settings: Mapping[str, str]) -> str:
    """Changes when any row of ours is edited."""
    rest = [item for item in settings.items() if item[0] != "rows_digest"]
    return hashlib.sha256(repr((digest_layers(path, LAYERS), rest)).encode()).hexdigest()
