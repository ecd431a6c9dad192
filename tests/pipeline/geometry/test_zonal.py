import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.shapes import repaired
from countgeo_pipeline.geometry.zonal import Outlines

BOX = Box(-8, 4, 16, 20)
PLANE = np.random.default_rng(0).random((4, 6))
CELLS = shapely.box(*np.array(BOX.tiles(4)).T)

# Whole numbers put edges and corners exactly on the lines between cells.
coordinates = st.integers(-14, 26) | st.integers(-1400, 2600).map(lambda n: n / 100)
polygons = st.lists(st.tuples(coordinates, coordinates), min_size=3, max_size=8).map(
    lambda corners: repaired(np.array([shapely.Polygon(corners)]))[0]
)


def zonal_sums(planes, box, shapes):
    return Outlines.of(shapes).sums(planes, box)


@given(st.lists(polygons, min_size=1, max_size=4))
def test_a_cell_counts_by_the_part_covered(shapes):
    expected = [shapely.area(shapely.intersection(s, CELLS)) @ PLANE.ravel() / 16 for s in shapes]
    assert zonal_sums([PLANE], BOX, np.array(shapes))[0] == pytest.approx(expected, abs=1e-9)


@given(polygons)
def test_a_shape_and_the_rest_add_up_to_the_whole(shape):
    halves = np.array([shape, BOX.grown(20).outline - shape])
    assert zonal_sums([PLANE], BOX, halves).sum() == pytest.approx(PLANE.sum())


def test_holes_are_left_out_whichever_way_rings_run():
    ring = BOX.outline - shapely.box(-4, 8, 0, 12)
    shapes = np.array([ring, shapely.reverse(ring), shapely.reverse(BOX.outline)])
    expected = [PLANE.sum() - PLANE[1, 1]] * 2 + [PLANE.sum()]
    assert zonal_sums([PLANE], BOX, shapes)[0] == pytest.approx(expected)


def test_lines_points_and_empty_shapes_sum_to_nothing():
    line, square = shapely.LineString([(0, 5), (9, 9)]), shapely.box(-8, 4, -4, 8)
    shapes = [shapely.Polygon(), line, shapely.GeometryCollection([line, square])]
    assert zonal_sums([PLANE], BOX, np.array(shapes))[0] == pytest.approx([0, 0, PLANE[0, 0]])


def test_plots_narrower_than_a_cell_are_unbiased():
    lefts = np.linspace(-7, 12, 50)
    plots = shapely.box(lefts, 5, lefts + 1.5, 17)
    assert zonal_sums([np.full((4, 6), 16.0)], BOX, plots)[0] == pytest.approx([18] * 50)
