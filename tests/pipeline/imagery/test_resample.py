import numpy as np
import pytest
import rasterio
from affine import Affine

from countgeo_pipeline.geometry.crs import reproject
from countgeo_pipeline.imagery import resample
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.imagery.window import NO_SCENE, read_mosaic
from tests.support import CRS, TRANSFORM, noise, write_raster

SCALE = Scale(0.5, in_metres=True)


def opened(path, pixels, transform=TRANSFORM, **profile):
    return open_scene(str(write_raster(path, pixels, transform, **profile)))


def whole(scene):
    grid = Grid.of(scene, SCALE)
    return read_mosaic([scene], grid, grid.extent(scene))


def assert_same_in_tiles(scenes, grid, box):
    canvas = read_mosaic(scenes, grid, box)
    for tile in box.split(37):
        part, (rows, cols) = read_mosaic(scenes, grid, tile), tile.within(box)
        assert np.array_equal(part.owner, canvas.owner[rows, cols])
        assert np.array_equal(part.pixels, canvas.pixels[:, rows, cols])


def test_a_working_pixel_is_the_mean_of_the_ground_under_it(tmp_path, monkeypatch):
    monkeypatch.setattr(resample, "_MAX_READ_PX", 1000)
    pixels = noise(120, 160)
    canvas = whole(opened(tmp_path / "a.tif", pixels, TRANSFORM @ Affine.scale(0.25)))
    assert np.abs(canvas.pixels - pixels.reshape(3, 30, 4, 40, 4).mean(axis=(2, 4))).max() <= 0.5


@pytest.mark.parametrize("pixel", [0.21, 0.25, 0.73, 1.6, 2.9])
@pytest.mark.parametrize("angle", [0, 30])
def test_any_tile_gives_the_same_pixels(tmp_path, pixel, angle):
    transform = TRANSFORM @ Affine.rotation(angle) @ Affine.scale(pixel)
    scene = opened(tmp_path / "a.tif", noise(int(90 / pixel), int(110 / pixel)), transform)
    assert_same_in_tiles([scene], Grid.of(scene, SCALE), whole(scene).box.grown(5))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("steps", [(2, 2), (3, 3), (20, 20), (2, -4), (-3, 1)])
def test_whole_blocks_get_the_means_that_weights_would_give(tmp_path, monkeypatch, dtype, steps):
    """The scene starts and ends within a block, and has a hole."""
    monkeypatch.setattr(resample, "_MAX_READ_PX", 5000)
    pixels = noise(101, 123).astype(dtype) * (1 if dtype == "uint8" else 257)
    pixels[:, 30:77, 41:90] = 0
    transform = TRANSFORM @ Affine.scale(*1 / np.array(steps)) @ Affine.translation(1, 1)
    scene = opened(tmp_path / "a.tif", pixels, transform, nodata=0)
    with monkeypatch.context() as without_weights:
        without_weights.delattr(resample, "Weights")
        blocks = whole(scene)
    monkeypatch.setattr(resample, "_whole_step", lambda *_: 0)
    weighed = whole(scene)
    assert np.array_equal(blocks.valid, weighed.valid)
    apart = np.abs(blocks.pixels.astype(float) - weighed.pixels)
    assert apart.max() <= (1 if dtype == "uint8" else 1e-3)  # A half may round either way.
    assert apart.mean() < 0.05


def test_pixels_out_of_step_with_the_grid_keep_their_contrast(tmp_path):
    wave = np.broadcast_to(np.sin(np.arange(400) * 2 * np.pi / 6), (1, 20, 400))
    canvas = whole(opened(tmp_path / "a.tif", wave, TRANSFORM @ Affine.scale(1.1)))
    assert canvas.pixels[0, 10].std() == pytest.approx(wave.std(), rel=0.025)


def test_overviews_change_nothing(tmp_path):
    before = whole(opened(tmp_path / "a.tif", noise(200, 200), TRANSFORM @ Affine.scale(0.25)))
    with rasterio.open(tmp_path / "a.tif", "r+") as file:
        file.build_overviews([2, 4])
    assert np.array_equal(whole(open_scene(str(tmp_path / "a.tif"))).pixels, before.pixels)


def test_no_data_does_not_darken_its_neighbours(tmp_path):
    pixels = np.tril(np.full((3, 100, 100), 200, dtype=np.uint8))
    canvas = whole(opened(tmp_path / "a.tif", pixels, TRANSFORM @ Affine.scale(0.3), nodata=0))
    assert set(canvas.pixels[:, canvas.valid].ravel()) == {200}
    assert canvas.valid.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("pixel", [1, 0.5])
def test_south_up_is_read_north_up(tmp_path, pixel):
    pixels, transform = noise(40, 60), TRANSFORM @ Affine.scale(pixel)
    flipped = transform @ Affine.translation(0, 40) @ Affine.scale(1, -1)
    north_up = whole(opened(tmp_path / "a.tif", pixels, transform))
    south_up = whole(opened(tmp_path / "b.tif", pixels[:, ::-1], flipped))
    assert south_up.box == north_up.box
    assert np.array_equal(south_up.pixels, north_up.pixels)


@pytest.mark.parametrize("pixel_m", [0.5, 0.125])
def test_a_neighbour_in_another_crs_lands_in_its_place(tmp_path, pixel_m):
    scene, side = opened(tmp_path / "a.tif", noise(100, 100)), int(40 / pixel_m)
    x, y = reproject(np.array([TRANSFORM @ (60, 10)]), CRS, "EPSG:32632")[0]
    ramps = (np.indices((side, side))[[1, 0, 0]] + 0.5) * pixel_m
    transform = Affine(pixel_m, 0, x, 0, -pixel_m, y)
    neighbour = opened(tmp_path / "b.tif", ramps, transform, crs="EPSG:32632")
    grid = Grid.of(scene, SCALE)
    canvas = read_mosaic([neighbour], grid, grid.extent(neighbour))

    centres = np.argwhere(canvas.valid)[:, ::-1] + canvas.box.corner + 0.5
    expected_m = grid.to_scene(centres, neighbour) * pixel_m
    assert np.abs(canvas.pixels[:2, canvas.valid].T - expected_m).max() <= 0.251
    assert canvas.valid.sum() == pytest.approx(80 * 80, rel=0.01)
    assert_same_in_tiles([scene, neighbour], grid, canvas.box | whole(scene).box)


def test_the_last_scene_with_data_wins(tmp_path):
    upper = np.full((3, 10, 30), 9, dtype=np.uint8)
    upper[:, :, 10:20], upper[:, :, 20:] = 255, 0  # No-data, and a collar that is not marked.
    scenes = [
        opened(tmp_path / "a.tif", noise(10, 30)),
        opened(tmp_path / "b.tif", upper, nodata=255),
    ]
    grid = Grid.of(scenes[0], SCALE)
    box = grid.extent(scenes[0])
    assert read_mosaic(scenes, grid, box).owner[0].tolist() == [1] * 10 + [0] * 20


@pytest.mark.parametrize(("dtype", "gain"), [("uint8", 1), ("uint16", 257)])
@pytest.mark.parametrize("fineness", [1, 3])
def test_a_white_collar_hides_nothing(tmp_path, dtype, gain, fineness):
    upper = np.full((3, 10 * fineness, 30 * fineness), 255 * gain, dtype)
    upper[0, :, : 10 * fineness] = 9
    scenes = [
        opened(tmp_path / "a.tif", noise(10, 20)),
        opened(tmp_path / "b.tif", upper, TRANSFORM @ Affine.scale(1 / fineness)),
    ]
    grid = Grid.of(scenes[0], SCALE)
    owner = read_mosaic(scenes, grid, grid.extent(scenes[1])).owner
    assert owner[0].tolist() == [1] * 10 + [0] * 10 + [NO_SCENE] * 10
