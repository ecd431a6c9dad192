"""The `refine` function: PET's annotation refinement, with the labels as queries."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import msgspec
import numpy as np

from countgeo.errors import InputError
from countgeo.inputs.compatibility import working_scale
from countgeo.inputs.destinations import check_replaceable
from countgeo.inputs.model_store import open_model
from countgeo.inputs.options import Inputs, LabelKeywords, PathLike, prepare_areas
from countgeo.progress import progress
from countgeo_models.card import Calibration
from countgeo_models.inference.devices import choose_device, choose_precision
from countgeo_models.inference.predictor import Predictor
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.pet.matcher import COST_PER_PX
from countgeo_pipeline.arrays import Floats, Ints
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery import handles
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sources import Sources
from countgeo_pipeline.imagery.window import read_mosaic
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.pairing import pair_files
from countgeo_pipeline.labels.refined import Refined, check_format, write_refined

_BATCH_PX = 2**20
_NEAR_PX = 8
_PASSES = 2
"""A query that stands off its object points the way to it. One that stands on it is sure."""


@dataclass(frozen=True)
class RefineResult:
    out: Path
    labels: int
    doubtful: int
    """Labels at which the model sees no object of their own. They are not moved."""
    mean_shift_px: float


def refine(
    images: Sources,
    labels: PathLike | None = None,
    out: PathLike = "refined.gpkg",
    *,
    model: PathLike | None = None,
    precision: str = "auto",
    device: str = "auto",
    overwrite: bool = False,
    **reading: Unpack[LabelKeywords],
) -> RefineResult:
    """Move each label to where a model sees its object, and write the result to a new file.

    The arguments are the options of `countgeo refine`.
    """
    out, inputs, stored, hardware = (
        Path(out),
        Inputs(**reading),
        open_model(model),
        choose_device(device),
    )
    card, network = stored.model.card, stored.model.network
    check_replaceable(out, overwrite, [labels, inputs.regions])
    if not network.pet:
        raise InputError(
            f"{stored.path} has no PET head, so it finds no points. Train one on dots."
        )
    try:
        labelled = inputs.open_labelled(images, labels)
        if not any(len(item.dots) for item in labelled):
            raise InputError("The labels hold no dots to refine.")
        scale = working_scale(card.imagery, [item.scene for item in labelled], inputs.resolution)
        labelled = prepare_areas(labelled, card.imagery, scale)
        scenes = [item.scene for item in labelled]
        check_format(out, scenes)
        if not labels or Path(labels).is_dir():
            check_replaceable(out, overwrite, pair_files(Path(labels) if labels else None, scenes))

        every_query = Model(msgspec.structs.replace(card, calibration=Calibration(0)), network)
        predictor = Predictor(every_query, hardware, choose_precision(precision, hardware))
        refined, done, total = [], 0, sum(len(item.dots) for item in labelled)
        with progress("Refining") as report:
            for item in labelled:
                points, scores = np.empty(item.dots.shape), np.empty(len(item.dots))
                for rows, *answer in _answers(item, predictor, scale):
                    points[rows], scores[rows] = answer
                    done += len(rows)
                    report(done / total, item.scene.name)
                refined.append(_judged(item, points, scores, scale, card.calibration.threshold / 2))
    finally:
        handles.close_all()
    write_refined(out, refined)
    shifts_px = np.concatenate([item.shifts_px for item in refined])
    doubtful = sum(int(item.doubtful.sum()) for item in refined)
    return RefineResult(out, len(shifts_px), doubtful, float(shifts_px.mean()))


def _answers(
    item: LabelledArea, predictor: Predictor, scale: Scale
) -> Iterator[tuple[Ints, Floats, Floats]]:
    """A batch at a time: the rows of some labels, their objects in working pixels, and scores."""
    network, grid = predictor.network, Grid.of(item.scene, scale)
    start = grid.from_scene(item.dots, item.scene)
    order = np.argsort(start[:, 1])  # Top down, the order in which files read best.
    size = math.ceil(_BATCH_PX / (network.block_px + 2 * network.halo_px) ** 2)
    for first in range(0, len(order), size):
        rows = order[first : first + size]
        points = start[rows]
        for _ in range(_PASSES):
            points, scores = _query(predictor, item.scene, grid, points)
        yield rows, points, scores


def _judged(
    item: LabelledArea, points: Floats, scores: Floats, scale: Scale, lowest_score: float
) -> Refined:
    from scipy.spatial import KDTree

    scene, grid = item.scene, Grid.of(item.scene, scale)
    # Where two labels are drawn to one object, it belongs to the nearer.
    shifts = np.hypot(*(points - grid.from_scene(item.dots, scene)).T)
    pairs = KDTree(points).query_pairs(CELL_PX / 4, output_type="ndarray")
    doubtful = scores < lowest_score
    doubtful[pairs[np.arange(len(pairs)), shifts[pairs].argmax(axis=1)]] = True
    moved = np.where(doubtful[:, None], item.dots, scene.clamp(grid.to_scene(points, scene)))
    return Refined(scene, item.dots, moved, scores, doubtful)


def _query(predictor: Predictor, scene: Scene, grid: Grid, at: Floats) -> tuple[Floats, Floats]:
    """Slide one block of the network under each position, so that a query stands right on it."""
    side, halo_px = predictor.network.block_px, predictor.network.halo_px
    centre = side // 2 - CELL_PX // 2
    corners = np.round(at).astype(int) - centre
    boxes = [Box(col, row, col + side, row + side).grown(halo_px) for col, row in corners.tolist()]
    windows = [read_mosaic([scene], grid, box) for box in boxes]
    points, scores = [], []
    for seen in predictor([c.pixels for c in windows], [c.valid for c in windows]):
        # One sparse query is on the spot or, in a split region, four dense ones are around it.
        # A neighbour may have taken the object from them, so choose as training's matcher does.
        on_spot = np.abs(seen.anchors - centre).max(axis=1) <= CELL_PX / 2
        away_px = np.hypot(*(seen.points - centre).T)
        merit = seen.scores - COST_PER_PX * away_px
        best = np.argmax(np.where(on_spot | (away_px <= _NEAR_PX), merit, -np.inf))
        points.append(seen.points[best])
        scores.append(seen.scores[best])
    return corners + np.array(points), np.array(scores)
