"""Reading YOLO text: a line for each object, with its class and then fractions of the image."""

from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.annotations import Annotations, Label


def read_yolo(path: Path, scene: Scene) -> Annotations:
    lines = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    rows: list[Floats] = [np.array(line[1:], dtype=np.float64) for line in lines]
    if short := [values for values in rows if len(values) < 4]:
        raise ValueError(f"a line has {len(short[0]) + 1} values, where a box has 5")
    size = np.array([scene.width, scene.height], np.float64)
    long = [values for values in rows if len(values) >= 6]
    posed = bool(long) and _are_poses(long, size, path)
    labels = []
    for line, values in zip(lines, rows, strict=True):
        if posed or len(values) < 6:  # Keypoints or a score may follow the box.
            corners: Floats = values[:2] + np.outer([-0.5, 0.5], values[2:4])
        else:
            corners = _corners(values)
        labels.append(Label.of_box(corners * size)._replace(kind=line[0]))
    return Annotations.of(labels, {"": ()})


def _are_poses(rows: list[Floats], size: Floats, path: Path) -> bool:
    """Whether long lines are boxes with keypoints, and not the corners of polygons."""
    lengths = {len(values) for values in rows}
    if all(_has_visibility_flags(values) for values in rows) and len(lengths) == 1:
        return True
    if all(_is_rectangle(_corners(values) * size) for values in rows):
        return False
    if (stated := _states_poses(path)) is not None:
        return stated
    # Every pose has the same number of keypoints, and its box lies on the image.
    off_image = [(np.abs(v[:2] - 0.5) + v[2:4] / 2).max() > 0.6 for v in rows]
    if len(lengths) > 1 or sum(off_image) > len(rows) / 4:
        return False
    raise InputError(
        f"The lines of {path} could be polygons, or boxes with keypoints. Put the dataset's "
        "data.yaml beside the labels' folder. It has kpt_shape only if they are keypoints."
    )


def _corners(values: Floats) -> Floats:
    """A polygon's corners, without the score that may follow them."""
    return values[: len(values) // 2 * 2].reshape(-1, 2)


def _has_visibility_flags(values: Floats) -> bool:
    """Whether a box is followed by keypoints of x, y and a flag, which is 0, 1 or 2."""
    flags = values[6::3]
    could_be_corners = len(values) % 2 == 0 and flags.max(initial=0) < 2 and len(flags) < 4
    return len(values) % 3 == 1 and bool(np.isin(flags, (0, 1, 2)).all()) and not could_be_corners


def _is_rectangle(corners: Floats) -> bool:
    """Whether two diagonals share their middle and their length, to within a pixel or so."""
    if len(corners) != 4:
        return False
    a, b, c, d = corners
    return bool(np.abs(a + c - b - d).max() < 2 and abs(np.hypot(*a - c) - np.hypot(*b - d)) < 2)


def _states_poses(path: Path) -> bool | None:
    """What the nearest dataset file says. It lies up to two folders above the labels' own."""
    for folder in path.absolute().parents[:3]:
        if stated := _datasets_in(folder, folder.stat().st_mtime_ns):
            return next(iter(stated)) if len(stated) == 1 else None
    return None


@lru_cache(maxsize=16)  # Listing a folder for each of its files would take quadratic time.
def _datasets_in(folder: Path, _modified: int) -> frozenset[bool]:
    """For each YOLO dataset file in a folder, whether it has keypoints."""
    found = set()
    for file in (*folder.glob("*.yaml"), *folder.glob("*.yml")):
        try:
            settings = msgspec.yaml.decode(file.read_bytes())
        except (msgspec.DecodeError, OSError):  # It may be any other program's file.
            continue
        if isinstance(settings, dict) and settings.keys() & {"names", "nc", "kpt_shape"}:
            found.add("kpt_shape" in settings)
    return frozenset(found)
