"""Several threads can read one scene at once, and no local block is decoded twice."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio

from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery import handles
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.imagery.sharing import MAX_HANDLES, parts_by_handle
from tests.support import noise, write_raster

PIXELS = noise(1200, 2200)
ACROSS_SQUARES = Box(900, 950, 2100, 1100)


@pytest.fixture(autouse=True)
def no_open_rasters():
    with handles.closing_rasters():
        yield


@pytest.fixture
def tiled(tmp_path):
    return write_raster(tmp_path / "a.tif", PIXELS, tiled=True)


@pytest.mark.parametrize("decoders", [1, 4])
def test_a_window_from_several_handles_has_the_same_pixels_and_mask(tiled, decoders):
    has_data = PIXELS[0] > 40
    with rasterio.open(tiled, "r+") as file:
        file.write_mask(has_data)
    scene, within = open_scene(str(tiled)), ACROSS_SQUARES.within(Box(0, 0, 2200, 1200))
    assert len({number for _, number in parts_by_handle(scene, ACROSS_SQUARES)}) == 6
    with handles.decoding_on(decoders):
        pixels, valid = read_window(scene, ACROSS_SQUARES)
    assert np.array_equal(pixels, PIXELS[:, *within])
    assert np.array_equal(valid, has_data[within])


@pytest.mark.filterwarnings("error")
def test_a_busy_handle_does_not_hold_up_another_part_of_the_scene(tiled):
    scene, near, far = open_scene(str(tiled)), Box(0, 0, 64, 64), Box(1500, 0, 1564, 64)
    ((_, number),) = parts_by_handle(scene, near)
    busy = handles.open_raster(scene.source, "", scene.version, number=number, is_lone_tiff=True)
    with ThreadPoolExecutor(1) as pool, busy:
        pixels, _ = pool.submit(read_window, scene, far).result(timeout=60)
    assert np.array_equal(pixels, PIXELS[:, :64, 1500:1564])


def test_each_block_belongs_to_one_of_a_few_handles(tiled):
    scene, owners = open_scene(str(tiled)), {}
    for tile in Box(0, 0, 30_000, 3000).tiles(700):
        for part, number in parts_by_handle(scene, tile.grown(48)):
            assert all(owners.setdefault(block, number) == number for block in part.tiles(256))
    assert set(owners.values()) == set(range(MAX_HANDLES))


@pytest.mark.parametrize(
    "layout",
    [{}, {"driver": "PNG"}, {"tiled": True, "blockxsize": 384, "blockysize": 384}],
    ids=["striped", "png", "blocks across squares"],
)
def test_a_scene_that_would_be_decoded_again_has_one_handle(tmp_path, layout):
    scene = open_scene(str(write_raster(tmp_path / "a", PIXELS, **layout)))
    assert parts_by_handle(scene, ACROSS_SQUARES) == [(ACROSS_SQUARES, 0)]
