from collections import Counter
from itertools import product

import numpy as np
import pytest
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st

from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.scene import open_scene
from tests.support import TRANSFORM, noise, write_raster

boxes = st.builds(
    lambda left, top, width, height: Box(left, top, left + width, top + height),
    *[st.integers(-30, 30)] * 2,
    *[st.integers(1, 30)] * 2,
)


def pixels_of(*boxes):
    return Counter(p for b in boxes for p in product(range(*b[::2]), range(*b[1::2])))


@given(boxes, st.integers(1, 20))
def test_tiles_own_each_pixel_once(box, side):
    tiles = box.tiles(side)
    assert pixels_of(*(tile & box for tile in tiles)) == pixels_of(box)
    assert all(edge % side == 0 for tile in tiles for edge in tile)
    assert all((tile & box).area for tile in tiles)


@given(boxes, st.floats(1, 40))
def test_parts_own_each_pixel_once(box, side):
    assert pixels_of(*box.split(side)) == pixels_of(box)


@given(boxes, boxes)
def test_boxes_combine_as_their_pixels_do(first, second):
    assert pixels_of(first & second) == pixels_of(first) & pixels_of(second)
    assert (first & second).area == len(pixels_of(first & second))
    assert pixels_of(first | second) >= pixels_of(first) | pixels_of(second)


@pytest.mark.parametrize("size", [0.5, 0.51, 0.8])
@pytest.mark.parametrize(
    "change", [Affine.translation(1234, -77), Affine.scale(1, -1), Affine.scale(-1, 1)], ids=str
)
def test_the_grid_does_not_depend_on_a_files_corner(tmp_path, change, size):
    first = open_scene(str(write_raster(tmp_path / "a.tif", noise(8, 8))))
    second = open_scene(str(write_raster(tmp_path / "b.tif", noise(9, 5), TRANSFORM @ change)))
    assert Grid.of(first, Scale(size, True)) == Grid.of(second, Scale(size, True))


def test_positions_survive_the_round_trip(tmp_path):
    rotated = TRANSFORM @ Affine.rotation(25)
    scene = open_scene(str(write_raster(tmp_path / "a.tif", noise(8, 8), rotated)))
    grid, pixels = Grid.of(scene, Scale(0.8, True)), np.array([[0, 0], [7.5, 2.25]])
    assert grid.to_scene(grid.from_scene(pixels, scene), scene) == pytest.approx(pixels, abs=1e-6)
