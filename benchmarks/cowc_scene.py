"""A synthetic scene in COWC's layout: sparse drawn cars and look-alikes on real imagery."""

import math
from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
import shapely
from PIL import Image, ImageDraw

from benchmarks.tree_scene import parcels

_PATCH_PX = 512
_SPRITE_PX = 56
_FINER = 4
_PX_PER_CAR = 50_000
_SLOT_PX = (24, 56)
"""The width and the length of a parking place."""


def build_cowc(data: Path, folder: Path, seed: int, side_px: int = 18_000) -> Path:
    """Write `folder/City/scene.png` and its two annotation images, unless they are there.

    Seed 0 takes its background from the training images of trees and wheat, and any other from
    their validation images. So a second scene shares no pixels with the first.
    """
    path = folder / "City" / "scene.png"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    scene = _ground(data, "val" if seed else "train", side_px, rng)
    places = _parking_places(side_px, rng)
    is_car = rng.random(len(places)) < 0.75
    for (col, row, degrees), car in zip(places.tolist(), is_car, strict=True):
        sprite = _sprite(car, degrees + rng.normal(0, 3), rng)
        scene.paste(sprite, (int(col) - _SPRITE_PX // 2, int(row) - _SPRITE_PX // 2), sprite)
    for name, chosen in (("Cars", is_car), ("Negatives", ~is_car)):
        marks = Image.new("RGBA", scene.size)
        ImageDraw.Draw(marks).point(places[chosen, :2].astype(int).ravel().tolist(), "red")
        marks.save(path.with_stem(f"scene_Annotated_{name}"), compress_level=1)
    np.save(cars_path(path), places[is_car, :2].astype(int) + 0.5)
    scene.save(draft := path.with_suffix(".part"), "PNG", compress_level=1)
    return draft.replace(path)


def cars_path(scene: Path) -> Path:
    """Where the cars' (col, row) positions are kept, outside the city's folder."""
    return scene.parents[1].with_suffix(".npy")


def build_cowc_fields(path: Path, side_px: int = 18_000) -> Path:
    """2,000 parcels over an image with no georeferencing, where y is minus the row."""
    if not path.exists():
        shapes = shapely.transform(parcels(2000, side_px), lambda xy: xy * (1, -1))
        gpd.GeoDataFrame(geometry=shapes).to_file(path)
    return path


def _ground(data: Path, split: str, side_px: int, rng: np.random.Generator) -> Image.Image:
    """Suburbs at several enlargements, at the least of which a house is a car's size, and crops."""
    pictures = []
    for path in sorted((data / "trees" / split / "images").glob("*.tif")):
        with rasterio.open(path) as tile:
            pictures.append(Image.fromarray(np.dstack(tile.read([1, 2, 3]))))
    for path in sorted((data / "wheat" / split / "images").glob("*.jpg"))[: len(pictures) // 8]:
        pictures.append(Image.open(path).convert("RGB").reduce(2))
    scene = Image.new("RGB", (side_px, side_px))
    for corner in np.ndindex((math.ceil(side_px / _PATCH_PX),) * 2):
        picture = pictures[rng.integers(len(pictures))].transpose(int(rng.integers(7)))
        shown = picture.width * rng.uniform(0.5, 1)
        patch = picture.resize((_PATCH_PX,) * 2, Image.Resampling.BICUBIC, (0, 0, shown, shown))
        scene.paste(patch, tuple(_PATCH_PX * np.array(corner)))
    return scene


def _parking_places(side_px: int, rng: np.random.Generator) -> np.ndarray:
    """Rows of col, row and heading, in lots that hold from one car to some dozens."""
    lots: list[np.ndarray] = []
    for patch in rng.permutation(list(np.ndindex((side_px // _PATCH_PX,) * 2))):
        if sum(map(len, lots)) * 0.75 * _PX_PER_CAR > side_px**2:
            break
        slots = np.array(list(np.ndindex(rng.integers(1, 15), rng.integers(1, 6)))) * _SLOT_PX
        slots = (slots - slots.mean(axis=0))[rng.random(len(slots)) < rng.uniform(0.3, 1)]
        angle = rng.uniform(0, 2 * np.pi)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        xy = slots @ turn + (patch + 0.5) * _PATCH_PX
        lots.append(np.column_stack([xy, np.degrees(angle) + rng.choice([0, 180], len(xy))]))
    return np.vstack(lots)


def _sprite(car: bool, degrees: float, rng: np.random.Generator) -> Image.Image:
    """A car from above, or a container of the same size and paint, which has ribs and no glass."""
    length = rng.uniform(24, 48) * _FINER
    width, middle = length * rng.uniform(0.36, 0.46), _SPRITE_PX * _FINER / 2
    paint = (rng.uniform(25, 240) + rng.normal(0, rng.choice([4, 55]), 3)).clip(0, 255).astype(int)
    image = Image.new("RGBA", (_SPRITE_PX * _FINER,) * 2)
    draw = ImageDraw.Draw(image)

    def part(front: float, back: float, across: float, colour: np.ndarray, alpha: int) -> None:
        corners = middle + np.array(
            [-across * width, front * length, across * width, back * length]
        )
        draw.rounded_rectangle(corners.tolist(), 10 * car, (*colour.astype(int).tolist(), alpha))

    part(-0.52, 0.55, 0.58, np.zeros(3), 110)
    part(-0.5, 0.5, 0.5, paint, 255)
    if car:
        part(-0.24, 0.38, 0.43, rng.uniform(15, 70) * np.array([0.9, 1, 1.2]), 255)
        part(-0.08, rng.uniform(0.2, 0.3), 0.37, paint, 255)
    else:
        for rib in np.linspace(-0.4, 0.4, rng.integers(0, 6)):
            part(rib - 0.02, rib + 0.02, 0.5, paint * 0.7, 255)
    return image.rotate(degrees, Image.Resampling.BILINEAR).reduce(_FINER)
