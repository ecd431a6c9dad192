"""PET's claims about poor labels, on trees: partial annotation, and refinement."""

from collections.abc import Iterator

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

import countgeo
from benchmarks.claims.trials import Trials, summary
from countgeo.inputs.options import Inputs

_JITTER_PX = 3
"""The standard deviation along each axis: 1.8 m."""


def partial_annotation(trials: Trials) -> Iterator[str]:
    """A square at a random place in each image, of a tenth of its area, keeps its labels."""
    rng, squares = np.random.default_rng(trials.seed), []
    for item in Inputs().open_labelled(*trials.split("trees", "train")):
        side = (item.region.area / 10) ** 0.5
        corner = rng.random(2) * (np.array(item.region.bounds[2:]) - side)
        square = np.array([shapely.box(*corner, *corner + side)])
        squares.extend(item.scene.shapes_to_map(square, "EPSG:4326"))
    regions = trials.folder / "regions.gpkg"
    gpd.GeoSeries(squares, crs="EPSG:4326").to_file(regions)

    for name, options in {
        "all labels": {},
        "a tenth": {"regions": regions},
        "a tenth, with the second step": {"regions": regions, "second_step": True},
    }.items():
        trials.train("trees", {}, unlabelled="empty", **options)
        # The regions would apply to any validation image that one of them touches.
        whole = countgeo.evaluate(*trials.split("trees", "val"), model=trials.model, radius="6m")
        yield f"{name}: {summary(whole)}"


def refinement(trials: Trials) -> Iterator[str]:
    """The model that refines the jittered labels has learned from nothing else."""
    images, labels = trials.split("trees", "train")
    labelled = Inputs().open_labelled(images, labels)
    true = np.vstack([item.dots for item in labelled])
    noise = np.random.default_rng(trials.seed).normal(0, _JITTER_PX, true.shape)
    table = pd.DataFrame((true + noise).clip(0.1, 255.9).round(2), columns=["col", "row"])
    table["scene"] = [item.scene.name for item in labelled for _ in item.dots]
    jittered, refined = trials.folder / "jittered.csv", trials.folder / "refined.csv"
    table.to_csv(jittered, index=False)

    yield f"jittered: {summary(trials.train('trees', {}, labels=jittered, unlabelled='empty'))}"
    countgeo.refine(images, jittered, refined, model=trials.model, unlabelled="empty")
    table[["true_col", "true_row"]] = true
    both = (
        pd.read_csv(refined)
        .round(2)
        .merge(table.rename(columns={"col": "label_col", "row": "label_row"}))
    )
    before = np.hypot(both.label_col - both.true_col, both.label_row - both.true_row).mean()
    after = np.hypot(both.col - both.true_col, both.row - both.true_row).mean()
    yield f"{len(both):,} labels lie {before:.2f} px from the truth, and refined, {after:.2f} px"
    yield f"refined: {summary(trials.train('trees', {}, labels=refined, unlabelled='empty'))}"
