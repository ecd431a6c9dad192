"""The `report` function."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from countgeo.errors import InputError
from countgeo.progress import progress
from countgeo.reporting.chips import Chip, cut_chip
from countgeo.reporting.doubts import most_doubtful
from countgeo.reporting.packing import pack
from countgeo.reporting.page import check_report, write_page
from countgeo.reporting.results import Results
from countgeo.reporting.scene_finder import SceneFinder
from countgeo.reporting.snapshot import as_saved
from countgeo_pipeline.imagery.handles import closing_rasters
from countgeo_pipeline.imagery.sources import Sources, as_list, find_images
from countgeo_pipeline.output.settings import BOOKKEEPING

MAX_CHIPS = 200


log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class ReportResult:
    out: Path
    rows: int
    flagged: int
    chips: int
    scenes_not_shown: dict[str, str]
    """The scenes that a picture needed and that could not be read, each with the reason."""


@closing_rasters()
def report(
    counts: str | Path = "counts.gpkg",
    out: str | Path | None = None,
    *,
    chips: int = 12,
    scenes: Sources = (),
    overwrite: bool = False,
) -> ReportResult:
    """Write one HTML file for checking a GeoPackage of counts. By default it goes beside that.

    The arguments are the options of `countgeo report`.
    """
    if not 0 <= chips <= MAX_CHIPS:
        raise InputError(f"--chips must be from 0 to {MAX_CHIPS}, not {chips}.")
    counts = Path(counts)
    with as_saved(counts) as saved:
        results = Results.read(saved)
        out = Path(out) if out else counts.with_suffix(".html")
        check_report(out, overwrite, [counts])
        offered = find_images(sources) if (sources := as_list(scenes)) else []
        finder = SceneFinder(results.output, counts.resolve().parent, offered)
        cut = _cut_chips(results, finder, chips)
    if finder.lost:
        log.warning(
            "%s %s Scenes that cannot be shown: %d. Say where they are with --scenes.",
            *next(iter(finder.lost.items())),
            len(finder.lost),
        )

    data, left_out = pack(results)
    write_page(
        out,
        overwrite,
        "counts.html",
        ["map.js", "table.js", "counts.js"],
        title=counts.name,
        results=results,
        totals=results.totals,
        flags=Counter(filter(None, results.flags)).most_common(),
        chips=cut,
        lost=list(finder.lost.items()),
        failed=[(item.name, item.error) for item in results.output.scenes if item.error],
        settings={k: v for k, v in results.output.run_rows.items() if v and k not in BOOKKEEPING},
        data=data,
        left_out=left_out,
    )
    return ReportResult(out, len(results), results.totals.rows_flagged, len(cut), finder.lost)


def _cut_chips(results: Results, finder: SceneFinder, wanted: int) -> list[Chip]:
    doubts, chips = most_doubtful(results, wanted), []
    with progress("Cutting chips") as advance:
        for doubt in doubts:
            chips.append(cut_chip(results, finder, doubt))
            advance(len(chips) / len(doubts), "")
    return chips
