"""The `refine` function: PET's annotation refinement, with the labels as queries."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from countgeo.counting.counter import Counter, counting_on_all_cores
from countgeo.errors import InputError
from countgeo.inputs.destinations import check_replaceable
from countgeo.inputs.model_store import open_model
from countgeo.inputs.options import Inputs, Labels, PathLike, as_paths
from countgeo.progress import progress
from countgeo_models.card import Calibration
from countgeo_models.network.architecture import CELL_PX, COST_PER_PX
from countgeo_pipeline.arrays import Floats, Ints
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.handles import closing_rasters
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sources import Sources
from countgeo_pipeline.imagery.window import read_mosaic
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.pairing import pair_files
from countgeo_pipeline.labels.refined import Refined, check_format, write_refined
from countgeo_pipeline.output.files import check_destination
from countgeo_pipeline.output.updating import check_layer_replaceable

_BATCH_PX = 2**20
_NEAR_PX = 8


@dataclass(frozen=True)
class RefineResult:
    out: Path
    labels: int
    doubtful: int
    """Labels with no object near them, or whose object is nearer another. They are not moved."""
    mean_shift_px: float


@closing_rasters()
def refine(
    images: Sources,
    labels: Labels = None,
    out: PathLike = "refined.gpkg",
    *,
    model: PathLike | None = None,
    precision: str = "auto",
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> RefineResult:
    """Move each label to where a model sees its object, and write the result to a new file.

    The arguments are the options of `countgeo refine`.
    """
    out, inputs, stored = Path(out), Inputs(**options), open_model(model)
    inputs.unlabelled = inputs.unlabelled or "unknown"  # Nothing is learned from the rest.
    card = stored.model.card
    _check_out(out, overwrite, [*as_paths(labels), *as_paths(inputs.regions)])
    if not card.architecture.pet:
        raise InputError(
            f"{stored.path} has no PET head, so it finds no points. Train one on dots."
        )
    areas, scale = inputs.open_labelled_for(card.imagery, images, labels)
    if not (total := sum(len(area.dots) for area in areas)):
        raise InputError("The labels hold no dots to refine.")
    scenes = [area.scene for area in areas]
    check_format(out, scenes)
    if not labels:
        _check_out(out, overwrite, pair_files(None, scenes))
    for folder in filter(Path.is_dir, as_paths(labels)):
        _check_out(out, overwrite, pair_files(folder, scenes))

    refined, done, keep_all = [], 0, Calibration(threshold=0)
    counting = counting_on_all_cores(stored.model, scale, device, precision, calibration=keep_all)
    with counting as counter, progress("Refining") as report:
        for area in areas:
            found = Points(np.empty(area.dots.shape), np.empty(len(area.dots)))
            for rows, batch in _find_objects(area, counter):
                found.xy[rows], found.scores[rows] = batch.xy, batch.scores
                done += len(rows)
                report(done / total, area.scene.name)
            refined.append(_moved_labels(area, found, scale, card.calibration.threshold / 2))
    _check_out(out, overwrite, [])  # Another run may have finished meanwhile.
    write_refined(out, refined)
    shifts_px = np.concatenate([item.shifts_px for item in refined])
    doubtful = sum(int(item.doubtful.sum()) for item in refined)
    return RefineResult(out, len(shifts_px), doubtful, float(shifts_px.mean()))


def _check_out(out: Path, overwrite: bool, inputs: Iterable[PathLike | None]) -> None:
    if out.suffix.lower() == ".gpkg":
        check_destination(out, inputs)
        check_layer_replaceable(out, "points", "shift_px", overwrite)
    else:
        check_replaceable(out, overwrite, inputs)


def _find_objects(area: LabelledArea, counter: Counter) -> Iterator[tuple[Ints, Points]]:
    """Batches of label indexes, with the object nearest each label in working pixels."""
    tiling = counter.tiling
    grid = Grid.of(area.scene, tiling.scale)
    start = grid.from_scene(area.dots, area.scene)
    order = np.argsort(start[:, 1])  # Top down, the order in which files read fastest.
    size = math.ceil(_BATCH_PX / (tiling.block_px + 2 * tiling.halo_px) ** 2)

    def find(rows: Ints) -> tuple[Ints, Points]:
        # The first pass moves each query onto its object. The second scores it there.
        closer = _query_at(counter, area.scene, grid, start[rows])
        return rows, _query_at(counter, area.scene, grid, closer.xy)

    return counter.map(find, (order[first : first + size] for first in range(0, len(order), size)))


def _moved_labels(area: LabelledArea, found: Points, scale: Scale, min_score: float) -> Refined:
    scene, grid = area.scene, Grid.of(area.scene, scale)
    doubtful = found.scores < min_score
    # Where two labels move to one object, the one that moved further is doubtful.
    shifts = np.hypot(*(found.xy - grid.from_scene(area.dots, scene)).T)
    pairs = KDTree(found.xy).query_pairs(CELL_PX / 4, output_type="ndarray")
    doubtful[pairs[np.arange(len(pairs)), shifts[pairs].argmax(axis=1)]] = True
    moved = np.where(doubtful[:, None], area.dots, scene.clamp(grid.to_scene(found.xy, scene)))
    return Refined(scene, area.dots, moved, found.scores, doubtful)


def _query_at(counter: Counter, scene: Scene, grid: Grid, at: Floats) -> Points:
    """Run the network on one block for each position, placed so that a query is anchored there."""
    side, halo_px = counter.tiling.block_px, counter.tiling.halo_px
    centre = side // 2 - CELL_PX // 2
    corners = np.round(at).astype(int) - centre
    boxes = [Box(col, row, col + side, row + side).grown(halo_px) for col, row in corners.tolist()]
    chosen = []
    for prediction in counter.predict([read_mosaic([scene], grid, box) for box in boxes]):
        # One sparse query is anchored there or, in a split region, four dense ones are around it.
        # A neighbouring query may answer for the object, so choose as training's matcher does.
        points, anchored = prediction.points, np.abs(prediction.anchors - centre) <= CELL_PX / 2
        away_px = np.hypot(*(points.xy - centre).T)
        eligible = anchored.all(axis=1) | (away_px <= _NEAR_PX)
        merit = np.where(eligible, points.scores - COST_PER_PX * away_px, -np.inf)
        chosen.append(points[merit.argmax(0, keepdims=True)])
    found = Points.concatenate(chosen)
    return found.moved_to(corners + found.xy)
