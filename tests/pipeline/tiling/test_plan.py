from dataclasses import replace

import numpy as np
import pytest
import shapely
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st

from countgeo_pipeline.fields.fields import read_fields
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.tiling.mosaics import Mosaic
from countgeo_pipeline.tiling.plan import Tiling, plan_tiles, with_fields
from tests.support import TRANSFORM, noise, write_fields, write_raster

SCALE = Scale(0.5, in_metres=True)
places = st.tuples(*[st.integers(0, 200)] * 2, *[st.integers(1, 150)] * 2)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return open_scene(str(write_raster(tmp_path_factory.mktemp("plan") / "a.tif", noise(4, 4))))


def placed(template, col, row, width, height):
    transform = TRANSFORM @ Affine.translation(col, row)
    return replace(template, transform=transform, width=width, height=height)


@given(st.lists(places, min_size=1, max_size=5), st.sampled_from([16, 48, 128]))
def test_each_pixel_is_in_one_tile_that_knows_the_scenes_in_its_halo(template, places, tile_px):
    scenes = tuple(placed(template, *place) for place in places)
    tiles = list(plan_tiles(Mosaic("", scenes), Tiling(SCALE, tile_px, 16, 8, 16), None))
    for scene in scenes:
        extent = Grid.of(scene, SCALE).extent(scene)
        owners = np.zeros(extent.shape, dtype=int)
        for tile in tiles:
            if (part := tile.box & extent).area:
                owners[part.within(extent)] += 1
            assert scene in tile.scenes or not (tile.box.grown(8) & extent).area
        assert (owners == 1).all()
    assert all(edge % 16 == 0 for tile in tiles for edge in tile.box)


def test_only_tiles_near_a_field_are_planned(template, tmp_path):
    mosaic, tiling = (
        Mosaic("", (placed(template, 0, 0, 4000, 4000),)),
        Tiling(SCALE, 256, 16, 8, 16),
    )
    shapes = [shapely.box(9000, 0, 9100, 50), shapely.Point(2000, 2000).buffer(200, quad_segs=200)]
    fields = read_fields(write_fields(tmp_path / "f.gpkg", shapes))
    tiles = [tile.with_fields(fields, tiling) for tile in plan_tiles(mosaic, tiling, fields)]
    assert 4 <= len(tiles) <= 9
    assert {tuple(tile.fields.rows) for tile in tiles} == {(1,)}
    inside = sum((tile.fields.shapes[0] & tile.box.outline).area for tile in tiles)
    assert inside == pytest.approx(shapes[1].area)


def test_tiles_get_the_same_fields_together_as_alone(template, tmp_path):
    mosaic = Mosaic("", (placed(template, 0, 0, 1000, 1000),))
    tiling = Tiling(SCALE, 96, 16, 8, 16)
    shapes = [shapely.Point(500, 500).buffer(200, quad_segs=200), shapely.box(0, 0, 600, 450)]
    fields = read_fields(write_fields(tmp_path / "f.gpkg", shapes))
    tiles = list(plan_tiles(mosaic, tiling, None))
    together = [tile.fields for tile in with_fields(tiles, fields, tiling)]
    assert {tuple(near.rows) for near in together} == {(), (0,), (1,), (0, 1)}
    for tile, near in zip(tiles, together, strict=True):
        alone = tile.with_fields(fields, tiling).fields
        assert all(np.array_equal(vars(near)[name], part) for name, part in vars(alone).items())


def test_scenes_in_the_zones_either_side_of_the_antimeridian(template):
    scenes = tuple(
        replace(
            placed(template, 0, 0, 900, 300), crs=crs, transform=Affine(0.5, 0, x, 0, -0.5, 150)
        )
        for crs, x in (("EPSG:32660", 833_700), ("EPSG:32601", 165_900))
    )
    tiles = list(plan_tiles(Mosaic("", scenes), Tiling(SCALE, 64, 16, 8, 16), None))
    assert all(any(tile.counted) for tile in tiles)
    assert {len(tile.scenes) for tile in tiles} == {1, 2}
