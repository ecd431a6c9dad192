"""Writing the GeoPackage from the tiles' results, and putting it in place of the earlier one."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import chain, compress
from pathlib import Path

from countgeo_pipeline.output.count_maps import count_map_layer
from countgeo_pipeline.output.counts import counts_for
from countgeo_pipeline.output.digests import (
    PLAIN_TYPES,
    ColumnsDigest,
    digest_columns,
    digest_layers,
)
from countgeo_pipeline.output.extending import find_previous, has_counts_of
from countgeo_pipeline.output.geopackage import Layer, column_names, write_layer
from countgeo_pipeline.output.layers import Results, points_layer, run_layer, scenes_layer
from countgeo_pipeline.output.point_layer import write_points
from countgeo_pipeline.output.reader import LAYERS
from countgeo_pipeline.output.settings import RunSettings
from countgeo_pipeline.output.styles import write_styles
from countgeo_pipeline.output.totals import PointTotals, Totals
from countgeo_pipeline.output.updating import updating
from countgeo_pipeline.tiling.survey import Survey
from countgeo_pipeline.tiling.tile_fields import first_hits

PASSES = 3
"""How often the results are read: for `counts`, for `points` and for `count_map`."""


def write_output(
    out: Path, survey: Survey, results: Callable[[], Results], settings: RunSettings
) -> Totals:
    """Write `infer`'s output. `results` is called for each layer, to hold few tiles at a time."""
    counts = counts_for(survey, settings.rules)
    seconds: dict[str, float] = defaultdict(float)
    points: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    for tile, result in results():
        counts.add(tile, result)
        held = int(first_hits(result.hits).sum())
        inside, outside = points[tile.mosaic]
        points[tile.mosaic] = inside + held, outside + len(result.scores) - held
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
    if first.pixel_m and not first.crs:
        unit_area_m2 = math.prod(first.pixel_m) / abs(first.transform.determinant)
        settings = replace(settings, unit_area_m2=unit_area_m2)
    settings = replace(settings, rows_by=survey.grouping.column)
    return publish(out, layers, settings, failed=survey.errors, points=points)


def publish(
    out: Path,
    layers: list[Layer],
    settings: RunSettings,
    failed: Iterable[str] = (),
    template: Path | None = None,
    points: PointTotals | None = None,
) -> Totals:
    """Replace `out`, keeping the layers and styles that a user added to it, or else to `template`.

    `failed` are the scenes that the new file has no counts of. `points` saves counting them.
    """
    with updating(out, template) as draft:
        path = draft.path
        draft.loss = draft.loss or _reason_to_keep(out, path, failed, settings)
        digests = {layer.name: _write(path, layer) for layer in layers}
        totals = settings.sum_layers(path, points)
        written = datetime.now().astimezone().isoformat(timespec="seconds")
        run_rows = replace(settings, crs=layers[0].crs, totals=totals, written=written).to_rows()
        run_rows["rows_digest"] = _digest(run_rows, [digests[name] for name in LAYERS])
        write_layer(path, run_layer(run_rows))
        write_styles(path)
    return totals


def _write(path: Path, layer: Layer) -> str:
    """Write a layer and return its digest. It is read back only if GDAL may alter its values."""
    tables = iter(layer.batches)
    first = next(tables)
    batches = chain([first], tables)
    if layer.geometry_type not in (None, "Point") or not set(first.schema.types) <= PLAIN_TYPES:
        write_layer(path, replace(layer, batches=batches))
        return digest_columns(path, layer.name)
    digest, write = ColumnsDigest(), write_points if layer.geometry_type else write_layer
    write(path, replace(layer, batches=map(digest.add, batches)))
    return digest.text()


def _reason_to_keep(
    out: Path, copy: Path, failed: Iterable[str], settings: RunSettings
) -> str | None:
    """Why the earlier GeoPackage must be kept as a dated copy, or None if nothing would be lost."""
    if not (previous := find_previous(out, overwrite=True)):
        replaced = [name for name in (*LAYERS, "run") if column_names(copy, name)]
        return f"had a layer {replaced[0]}, which is replaced" if replaced else None
    if _is_edited(copy, previous.run_rows):
        return "had edited rows"
    if previous.settings.recounted_from and not settings.recounted_from:
        return "was a recount, whose points may have been corrected"
    return "had counts of a scene that now fails" if has_counts_of(previous, failed) else None


def _is_edited(path: Path, run_rows: Mapping[str, str]) -> bool:
    stored = run_rows.get("rows_digest")
    if stored == _digest(run_rows, [digest_columns(path, name) for name in LAYERS]):
        return False
    return stored != _digest(run_rows, digest_layers(path, LAYERS))  # As version 0.1.0 took it.


def _digest(run_rows: Mapping[str, str], of_layers: list[str] | str) -> str:
    """A hash of countgeo's own layers, which shows whether a user has edited them."""
    rest = [row for row in run_rows.items() if row[0] != "rows_digest"]
    return hashlib.sha256(repr((of_layers, rest)).encode()).hexdigest()
