import numpy as np
import pytest

from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.sizing import measure_sizes
from tests.support import RESOLUTION_M, discs, write_raster

SIDE_PX, ROW_PX = 256, 72


def seedlings(path, radius, degrees, furrow):
    """Plants 24 px apart in rows, each of which lies in a furrow of darker soil."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    along, across = np.mgrid[-360:360:24, -360:360:ROW_PX].reshape(2, -1)
    dots = np.column_stack([along * cos - across * sin, along * sin + across * cos])
    dots += np.random.default_rng(0).normal(0, 1.5, dots.shape)
    dots = dots[((dots > 10) & (dots < SIDE_PX - 10)).all(axis=1)]
    row, col = np.indices((SIDE_PX, SIDE_PX))
    from_row = (row * cos - col * sin + ROW_PX / 2) % ROW_PX - ROW_PX / 2
    pixels = discs(SIDE_PX, SIDE_PX, dots, radius) * (1 - furrow * (np.abs(from_row) < 14))
    scene = open_scene(str(write_raster(path, pixels.astype(np.uint8))))
    return LabelledArea(scene, scene.frame, dots)


@pytest.mark.parametrize("radius", [4, 7])
@pytest.mark.parametrize(("furrow", "directions"), [(0, [0]), (0.4, [0]), (0.4, [20, 85])])
def test_a_row_does_not_pass_for_part_of_its_plants(tmp_path, radius, furrow, directions):
    areas = [seedlings(tmp_path / f"{angle}.tif", radius, angle, furrow) for angle in directions]
    sizes = measure_sizes(areas, Scale(RESOLUTION_M, in_metres=True))
    box_px = 2 * radius + 1  # With the disc's soft edge.
    assert sizes.object_px == pytest.approx(box_px, rel=0.3)
