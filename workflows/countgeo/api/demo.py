"""The `demo` function: the whole job, on imagery that it draws itself."""

import logging
from dataclasses import dataclass
from pathlib import Path

from countgeo.api.infer import infer
from countgeo.api.report import report
from countgeo.api.train import train
from countgeo.errors import InputError
from countgeo.inputs.options import PathLike
from countgeo.inputs.units import parse_seconds
from countgeo_pipeline.output.files import check_destination
from countgeo_pipeline.output.geopackage import query
from countgeo_pipeline.synthetic import draw_trial

_NOTICE = "SYNTHETIC.txt"

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class DemoPlot:
    name: str
    true: int
    count: float
    gsp_count: float
    point_count: int


@dataclass(frozen=True)
class DemoResult:
    scene: Path
    counts: Path
    report: Path
    plots: list[DemoPlot]
    percent_error: float
    """The plots' absolute errors, as a percentage of all the plants."""


def demo(
    out: PathLike = "countgeo-demo", *, max_time: str | float = "90s", seed: int = 0
) -> DemoResult:
    """Draw two synthetic field trials in the folder `out`, train on one, count the other.

    It ends with a report on the counts.
    """
    folder = Path(out)
    parse_seconds(max_time, "--max-time")
    check_destination(folder / _NOTICE)
    if any(folder.glob("*")) and not (folder / _NOTICE).exists():
        raise InputError(
            f"{folder} holds other files, which the demo could replace. Choose another --out."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _NOTICE).write_text("countgeo demo drew these images. They show no real place.\n")

    log.info("Drawing two synthetic field trials in %s.", folder)
    labelled, scene = folder / "labelled.tif", folder / "trial.tif"
    plants, plots = folder / "plants.gpkg", folder / "plots.gpkg"
    first, second = draw_trial(3, 6, abs(seed)), draw_trial(3, 6, abs(seed) + 1, easting=500_100)
    first.write_scene(labelled.absolute())  # rasterio would read `file:a/b.tif` as a URL.
    first.write_plants(plants)
    second.write_scene(scene.absolute())
    second.write_plots(plots)

    model = train(
        labelled, plants, folder / "model.safetensors", max_time=max_time, seed=seed, overwrite=True
    )
    counts = infer(
        scene,
        folder / "counts.gpkg",
        model=model.out,
        fields=plots,
        id_column="plot",
        overwrite=True,
    )
    sql = 'SELECT plot, true_count, "count", gsp_count, point_count FROM counts'
    rows = [DemoPlot(*row) for row in query(counts.out, sql)]
    error = sum(abs(row.count - row.true) for row in rows) / sum(row.true for row in rows)
    return DemoResult(scene, counts.out, report(counts.out, overwrite=True).out, rows, 100 * error)
