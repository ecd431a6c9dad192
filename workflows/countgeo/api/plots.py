"""The `plots` function."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

import pyarrow as pa
import shapely

from countgeo.errors import InputError
from countgeo.inputs.destinations import check_geopackage
from countgeo.inputs.units import Length
from countgeo_pipeline.arrays import Shapes
from countgeo_pipeline.imagery.scene import Scene, SceneOptions, open_scene
from countgeo_pipeline.imagery.sources import Sources, as_list, find_images
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer
from countgeo_pipeline.output.updating import check_layer_replaceable, save_layer
from countgeo_pipeline.plots.corners import Corners, GivenCorners, read_corners
from countgeo_pipeline.plots.design import join_design
from countgeo_pipeline.plots.squares import metric_crs, squares_over
from countgeo_pipeline.plots.trial import Layout, Numbering, with_field_ids

_ONE_BAND = (1,)
"""Only the scenes' outlines are needed. Choosing a band avoids refusals about their order."""


@dataclass(frozen=True)
class PlotsResult:
    out: Path
    plots: int
    width: float
    """A plot's size along its row."""
    length: float
    unit: str
    crs: str | None


def plots(
    scenes: Sources = (),
    out: str | Path = "plots.gpkg",
    *,
    corners: GivenCorners | None = None,
    corners_layer: str | None = None,
    rows: int | None = None,
    columns: int | None = None,
    row_alley: str | float | None = None,
    column_alley: str | float | None = None,
    numbering: Numbering | None = None,
    first: int | None = None,
    step: int | None = None,
    design: str | Path | None = None,
    join: str | Sequence[str] | None = None,
    grid: str | float | None = None,
    crs: str | None = None,
    scene_crs: str | None = None,
    subdataset: int | None = None,
    overwrite: bool = False,
) -> PlotsResult:
    """Write the plots of a trial that has these `corners`, or a `grid` of squares over scenes.

    The arguments are the options of `countgeo plots`.
    """
    out = Path(out)
    check_geopackage(out, [design, corners if _is_file(corners) else None])
    check_layer_replaceable(out, "plots", None, overwrite)
    if join and not design:
        raise InputError("--join needs --design.")
    options = SceneOptions(bands=_ONE_BAND, scene_crs=scene_crs, subdataset=subdataset)
    images = find_images(sources) if (sources := as_list(scenes)) else []
    opened = [open_scene(image, options) for image in images]
    if len({scene.crs is None for scene in opened}) > 1:
        raise InputError("Only some of the scenes are georeferenced. Give those of one kind.")
    numbered = any(option is not None for option in (numbering, first, step))

    if grid is not None:
        if numbered or any((corners is not None, rows, columns, row_alley, column_alley, design)):
            raise InputError("--grid makes plain squares. Leave out the options of a trial.")
        table, shapes, crs, size = _grid(opened, grid, crs)
    elif corners is None or rows is None or columns is None:
        raise InputError(
            "Pass --corners, --rows and --columns for a trial, or scenes and --grid for squares."
        )
    else:
        layout = Layout(rows, columns, numbering or "row-wise", 1 if first is None else first, step)
        placed = read_corners(corners, crs, opened[0].crs if opened else None, corners_layer)
        _check_place(placed, opened)
        alleys = (
            _length(row_alley or 0, "--row-alley", placed.crs),
            _length(column_alley or 0, "--column-alley", placed.crs),
        )
        table, crs = layout.table(), placed.crs
        shapes, size = layout.shapes(placed, *alleys), layout.plot_size(placed, *alleys)
        if design:
            keys = join.split(",") if isinstance(join, str) else join or ()
            table = join_design(table, Path(design), keys, numbered)
        table = with_field_ids(table)

    table = table.append_column(GEOMETRY, pa.array(shapely.to_wkb(shapes), pa.binary()))
    check_layer_replaceable(out, "plots", None, overwrite)  # Another run may have written it.
    save_layer(out, Layer("plots", [table], "Polygon", crs))
    return PlotsResult(out, len(table), *size, "m" if crs else "px", crs)


def _is_file(corners: GivenCorners | None) -> TypeGuard[str | Path]:
    return isinstance(corners, str | Path) and os.path.isfile(corners)  # noqa: PTH113 (any length)


def _grid(
    scenes: list[Scene], grid: str | float, crs: str | None
) -> tuple[pa.Table, Shapes, str | None, tuple[float, float]]:
    if not scenes:
        raise InputError("--grid needs the scenes to cover. Pass files, folders, globs or URLs.")
    if crs and not scenes[0].crs:
        raise InputError(f"{scenes[0].name} has no CRS. Pass --scene-crs if it has a world file.")
    crs = scenes[0].crs and metric_crs(scenes[0], crs)
    if not (side := _length(grid, "--grid", crs)):
        raise InputError("--grid is the side of a square, such as 100m.")
    return *squares_over(scenes, side, crs), crs, (side, side)


def _check_place(corners: Corners, scenes: list[Scene]) -> None:
    if not scenes:
        if not corners.crs:
            raise InputError(
                "The corners have no CRS. Pass --crs, such as EPSG:32612, or the scene that they "
                "were read from."
            )
    elif not any((scene.footprint(corners.crs) & corners.outline).area for scene in scenes):
        x, y = scenes[0].footprint(corners.crs).centroid.coords[0]
        raise InputError(
            f"The corners lie on none of the scenes: the middle of {scenes[0].name} is at "
            f"{x:.8g},{y:.8g}. Give x before y, so longitude before latitude, and correct a wrong "
            "CRS with --crs."
        )


def _length(given: str | float, option: str, crs: str | None) -> float:
    """Parse a length: metres if there is a CRS, else pixels. A bare number is in that unit."""
    unit, text = "m" if crs else "px", str(given).strip()
    if re.fullmatch(r"0+\.?0*\s*(m|cm|px)?", text):
        return 0
    length = Length.parse(text + unit if text[-1:].isdigit() else text, option)
    if length.unit != unit:
        place = "on a map, so give it in metres" if crs else "on a plain image, so give it in px"
        raise InputError(f"{option} {given}: the plots are {place}.")
    return length.size
