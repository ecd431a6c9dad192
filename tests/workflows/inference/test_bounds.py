"""Work is bounded by the fields, and memory by the tile."""

import tracemalloc

import shapely

import countgeo
from countgeo.cluster import dispatch, embedded
from countgeo.counting.counter import Counter
from tests.support import noise, read_layer, write_fields, write_raster


def test_only_tiles_with_a_field_and_valid_pixels_reach_the_network(job, monkeypatch):
    pixels = noise(1024, 1024)
    pixels[:, :, 512:] = 0
    write_raster("scenes/a.tif", pixels, nodata=0)
    write_fields("fields.gpkg", [shapely.box(100, 100, 110, 110), shapely.box(800, 0, 900, 900)])
    count, computed = Counter.count, []

    def counting(self, tiles):
        tallies = count(self, tiles)
        computed.extend(filter(None, tallies))
        return tallies

    monkeypatch.setattr(Counter, "count", counting)
    result = countgeo.infer("scenes", fields="fields.gpkg", tile_size=128)
    assert 1 <= len(computed) <= 4 < result.tiles_counted < 64 / 2
    assert read_layer(result.out, "counts").coverage.tolist() == [1, 0]


def test_memory_does_not_grow_with_the_scene_or_its_points(job, monkeypatch):
    monkeypatch.setattr(embedded, "CPU_COUNT", 1)
    monkeypatch.setattr(embedded, "SPARE_THREADS", 0)  # Two threads would peak together by chance.
    monkeypatch.setattr(dispatch, "CPU_TASK_PX", 256**2)  # Full tasks, on scenes this small too.

    def peak_bytes(side):
        scene = write_raster(f"{side}.tif", noise(side, side), tiled=True)
        tracemalloc.start()
        try:
            points = countgeo.infer(scene, f"{side}.gpkg", tile_size=256).points
            return tracemalloc.get_traced_memory()[1], points
        finally:
            tracemalloc.stop()

    peak_bytes(64)  # Whatever is imported or cached on first use.
    (small, few), (large, many) = peak_bytes(768), peak_bytes(2560)
    assert many > 10 * few
    # Holding the scene would take 3 bytes for each pixel, and the points 40 each.
    assert large - small < min(3 * 2560**2, 40 * many)
