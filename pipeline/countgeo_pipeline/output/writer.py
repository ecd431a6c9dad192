"""The one writer: from saved tiles to a whole GeoPackage."""

import logging
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path

from countgeo_pipeline.output.counts import Blend, Counts
from countgeo_pipeline.output.files import replacing
from countgeo_pipeline.output.geopackage import FORMAT_VERSION, digest_layers, write_layer
from countgeo_pipeline.output.layers import (
    Results,
    count_map_layer,
    points_layer,
    run_layer,
    scenes_layer,
)
from countgeo_pipeline.output.previous import Previous
from countgeo_pipeline.survey import Survey

_EDITABLE = ("counts", "points", "scenes")

log = logging.getLogger("countgeo")


def write_output(
    out: Path,
    survey: Survey,
    results: Callable[[], Results],
    blend: Blend,
    settings: Mapping[str, str],
) -> None:
    """Replace `out`, keeping any layers and styles that a user added to it.

    `results` is read once for each layer, so that no more than a tile is held at a time.
    """
    counts = Counts(survey, blend)
    seconds: dict[str, float] = defaultdict(float)
    for tile, tally in results():
        counts.add(tile, tally)
        for scene in (
            own := [s for s, counted in zip(tile.scenes, tile.counted, strict=True) if counted]
        ):
            seconds[scene.name] += tally.seconds.item() / len(own)

    # SQLite's locks fail on some network file systems, so the file is built on local disk.
    with tempfile.TemporaryDirectory(prefix="countgeo-") as folder:
        local = Path(folder, "counts.gpkg")
        previous, before = Previous.find(out, overwrite=True), _state(out)
        holds_more = previous is not None and _carry_over(previous, local, survey)
        write_layer(local, counts.layer())
        write_layer(local, points_layer(survey, results()))
        write_layer(local, scenes_layer(survey, seconds))
        write_layer(local, count_map_layer(results()))
        own_settings = {
            "format_version": str(FORMAT_VERSION),
            "count_is": str(blend),
            "written": datetime.now().astimezone().isoformat(timespec="seconds"),
            "rows_digest": digest_layers(local, _EDITABLE),
        }
        write_layer(local, run_layer({**settings, **own_settings}))
        with replacing(out) as draft:
            shutil.copyfile(local, draft)
            if Previous.find(out, overwrite=True) and (holds_more or _state(out) != before):
                _keep_dated_copy(out)


def _carry_over(previous: Previous, local: Path, survey: Survey) -> bool:
    """Start from the earlier file. Returns whether it has rows that the new one will not."""
    shutil.copyfile(previous.path, local)
    edited = digest_layers(local, _EDITABLE) != previous.settings.get("rows_digest")
    return edited or not previous.done.isdisjoint(survey.errors)


def _state(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _keep_dated_copy(out: Path) -> None:
    copy = out.with_stem(f"{out.stem}.{datetime.now():%Y-%m-%d-%H%M%S-%f}")
    with replacing(copy) as draft:
        shutil.copyfile(out, draft)
    log.warning(
        "%s had edited rows, or counts of a scene that now fails. It is kept as %s.", out, copy
    )
