"""Writing refined labels to a file that can be reviewed and then trained on."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.output.files import keep_dated_copy, replacing
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer
from countgeo_pipeline.output.updating import save_layer
from countgeo_pipeline.tiling.mosaics import Mosaic


@dataclass(frozen=True)
class Refined:
    """One scene's labels before and after refining, in its own pixels."""

    scene: Scene
    before: Floats
    after: Floats
    scores: Floats
    doubtful: Mask

    @property
    def shifts_px(self) -> Floats:
        return np.asarray(np.hypot(*(self.after - self.before).T))

    def table(self) -> pa.Table:
        return pa.table(
            {
                "scene": pa.array([self.scene.name] * len(self.after), pa.string()),
                "col": self.after[:, 0].round(3),
                "row": self.after[:, 1].round(3),
                "shift_px": self.shifts_px.round(3),
                "score": self.scores.round(4),
                "doubtful": self.doubtful,
                "label_col": self.before[:, 0].round(3),
                "label_row": self.before[:, 1].round(3),
            }
        )


def check_format(path: Path, scenes: list[Scene]) -> None:
    """Refuse a GeoPackage for overlapping images: its points are paired with them by location."""
    if path.suffix.lower() not in (".gpkg", ".csv"):
        raise InputError(f"--out {path} must end in .gpkg or .csv.")
    shared_map = len(scenes) > 1 and path.suffix.lower() == ".gpkg"
    if shared_map and (not all(scene.crs for scene in scenes) or _overlap(scenes)):
        raise InputError("The images overlap or have no CRS. Pass --out refined.csv.")


def _overlap(scenes: list[Scene]) -> bool:
    tree = Mosaic("", tuple(scenes)).footprints
    cores = shapely.buffer(tree.geometries, -1e-3 * np.sqrt(shapely.area(tree.geometries)))
    return len(tree.query(cores, predicate="intersects").T) > len(scenes)


def write_refined(path: Path, refined: list[Refined]) -> None:
    if path.suffix.lower() == ".gpkg":
        _write_geopackage(path, refined)
        return
    with replacing(path) as draft:
        _write_csv(draft, refined)
        # A CSV has no place to record that nobody has edited it.
        if path.exists() and path.read_bytes() != draft.read_bytes():
            keep_dated_copy(path, "held other rows")


def _write_geopackage(path: Path, refined: list[Refined]) -> None:
    crs, tables = refined[0].scene.crs, []
    for item in refined:
        wkb = shapely.to_wkb(shapely.points(item.scene.to_map(item.after, crs)))
        tables.append(item.table().append_column(GEOMETRY, pa.array(wkb, pa.binary())))
    save_layer(path, Layer("points", tables, "Point", crs))


def _write_csv(path: Path, refined: list[Refined]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, refined[0].table().column_names)
        writer.writeheader()
        for item in refined:
            # A spreadsheet would run a name such as =a.tif as a formula. This is the same path.
            name = item.scene.name
            name = f"./{name}" if name[0] in "=+-@\t\r" else name
            # A row with no coordinates says that the image is empty.
            writer.writerows(row | {"scene": name} for row in item.table().to_pylist() or [{}])
