"""The promises of docs/counting.md about counts, through `infer` itself."""

import numpy as np
import pytest
import shapely
import torch
from affine import Affine
from scipy.spatial import KDTree

import countgeo
from countgeo.inputs.model_store import open_model
from countgeo_pipeline.statistics.metrics import matched_distances
from tests.support import (
    TRANSFORM,
    difference,
    discs,
    noise,
    read_layer,
    scatter,
    write_fields,
    write_raster,
)

HEIGHT, WIDTH = 333, 471
FRAME = shapely.box(0, 0, WIDTH, HEIGHT)


@pytest.fixture
def count(tmp_path, lively_model):
    """Run `infer` in fp32, and return its counts and points."""

    def run(scenes, model=lively_model, **options):
        out = tmp_path / "counts.gpkg"
        countgeo.infer(scenes, out, model=model, precision="fp32", overwrite=True, **options)
        return read_layer(out, "counts"), read_layer(out, "points")

    return run


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", noise(HEIGHT, WIDTH))


@pytest.fixture
def partition(tmp_path):
    """Fields with slanting edges that cover the scene exactly."""
    seeds = shapely.multipoints(np.random.default_rng(0).random((40, 2)) * (WIDTH, HEIGHT))
    cells = shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=FRAME))
    return write_fields(tmp_path / "fields.gpkg", shapely.intersection(cells, FRAME))


def assert_same_points(first, second, tolerance=1e-3):
    first, second = (points.get_coordinates().to_numpy() for points in (first, second))
    assert len(first) > 100
    # A score within rounding of the threshold may fall on either side.
    assert len(matched_distances(first, second, tolerance)) >= max(len(first), len(second)) - 2


class TestTilingIsInvisible:
    @pytest.mark.parametrize(
        "options",
        [{"tile_size": 64}, {"tile_size": 200, "batch_size": 3}, {"tile_size": 128, "workers": 2}],
        ids=str,
    )
    def test_options_change_nothing(self, count, scene, partition, options):
        counts, points = count(scene, fields=partition)
        tiled_counts, tiled_points = count(scene, fields=partition, **options)
        assert difference(counts.gsp_count, tiled_counts.gsp_count) < 1e-5
        assert_same_points(points, tiled_points)

    def test_tiles_give_one_pass_over_the_whole_image(self, count, tmp_path, lively_model):
        pixels = noise(320, 448)
        on_grid = Affine(0.5, 0, 500_000, 0, -0.5, 5_400_000)
        counts, points = count(write_raster(tmp_path / "a.tif", pixels, on_grid), tile_size=64)

        network, pad = open_model(lively_model).model.network, (64,) * 4
        padded = torch.nn.functional.pad(torch.from_numpy(pixels)[None], pad)
        valid = torch.nn.functional.pad(torch.ones(1, 320, 448, dtype=torch.bool), pad)
        with torch.no_grad():
            features = network(padded, valid, halo_px=64)
            encoding = network.pet.encode(features)
            queries = network.pet.decode(encoding, encoding.split_logits > 0)
            total = network.gsp(features.coarse).sum().item()
        whole = queries.point[queries.logit > 0].numpy()
        inside = whole[((whole > 0) & (whole < (448, 320))).all(axis=1)]

        assert counts.gsp_count[0] == pytest.approx(total, rel=1e-5)
        assert abs(len(points) - len(whole)) <= 2
        assert (
            len(matched_distances(points[["col", "row"]].to_numpy(), inside, 2e-3))
            >= len(inside) - 2
        )

    def test_a_resampled_scene_too(self, count, tmp_path, partition):
        finer = TRANSFORM @ Affine.scale(0.73)
        scene = write_raster(tmp_path / "a.tif", noise(457, 646), finer)
        counts, points = count(scene, fields=partition)
        tiled_counts, tiled_points = count(scene, fields=partition, tile_size=64)
        assert difference(counts.gsp_count, tiled_counts.gsp_count) < 1e-4
        assert_same_points(points, tiled_points)

    def test_the_margin_around_fields_is_fixed(self, count, scene, tmp_path):
        fields = write_fields(tmp_path / "f.gpkg", [shapely.Point(250, 170).buffer(40)])
        _, points = count(scene, fields=fields)
        _, tiled_points = count(scene, fields=fields, tile_size=64)
        assert_same_points(points, tiled_points)
        assert points.field_id.isna().any()
        assert len(points) < len(count(scene)[1]) / 2

    def test_objects_on_seams_and_outer_edges_count_once(self, count, tmp_path, disc_model):
        on_grid = Affine(0.5, 0, 500_000, 0, -0.5, 5_400_000)
        lines = np.array([2, 32, 64, 96, 128, 160, 192, 224, 254])  # Tiles meet at 64, 128 and 192.
        dots = np.stack(np.meshgrid(lines, lines), axis=-1).reshape(-1, 2)
        scene = write_raster(tmp_path / "a.tif", discs(256, 256, dots), on_grid)
        counts, points = count(scene, disc_model, tile_size=64)
        whole_counts, whole_points = count(scene, disc_model)

        found = points[["col", "row"]].to_numpy()
        assert len(points) == len(whole_points) == pytest.approx(len(dots), rel=0.1)
        assert len(matched_distances(found, dots, 4)) >= 0.9 * len(dots)
        assert counts.gsp_count[0] == pytest.approx(whole_counts.gsp_count[0], rel=1e-5)
        assert counts.gsp_count[0] == pytest.approx(len(dots), rel=0.08)

    def test_a_scene_smaller_than_a_tile(self, count, tmp_path, disc_model):
        dots = [(9, 10), (28, 11)]
        counts, points = count(write_raster(tmp_path / "a.tif", discs(21, 37, dots)), disc_model)
        assert counts.gsp_count[0] == pytest.approx(2, abs=0.4)
        assert np.sort(points.col.to_numpy()) == pytest.approx([9, 28], abs=2)

    def test_thousands_of_objects_in_one_tile(self, count, tmp_path, disc_model):
        dots = scatter(1024, 1024, spacing=16, share=0.9)
        counts, points = count(
            write_raster(tmp_path / "a.tif", discs(1024, 1024, dots)), disc_model, tile_size=4096
        )
        assert len(dots) > 3000
        assert counts["count"][0] == pytest.approx(len(dots), rel=0.04)
        assert len(matched_distances(points[["col", "row"]].to_numpy(), dots, 4)) > 0.94 * len(dots)


class TestCountsAddUp:
    @pytest.mark.parametrize("pixel", [1, 0.73, 1.6])
    def test_a_partition_sums_to_its_scene(self, count, tmp_path, pixel):
        transform = TRANSFORM @ Affine.scale(pixel)
        scene = write_raster(tmp_path / "a.tif", noise(HEIGHT, WIDTH), transform)
        wedges = [[(0, 0), (WIDTH, 0), (200, 150)], [(0, 0), (200, 150), (0, HEIGHT)]]
        shapes = [*map(shapely.Polygon, wedges)]
        shapes.append(FRAME - shapely.union_all(shapes))
        whole, _ = count(scene)
        parts, _ = count(scene, fields=write_fields(tmp_path / "f.gpkg", shapes, transform))
        assert parts.gsp_count.sum() == pytest.approx(whole.gsp_count[0], rel=1e-6)
        assert parts.point_count.sum() == whole.point_count[0]
        assert [*parts.coverage, *whole.coverage] == [1] * 4

    def test_a_point_on_a_shared_edge_goes_to_one_field(self, count, scene, tmp_path):
        whole, points = count(scene)
        col, row = points[["col", "row"]].to_numpy()[len(points) // 2]
        quarters = [shapely.box(col, row, x, y) for x in (0, WIDTH) for y in (0, HEIGHT)]
        parts, points = count(scene, fields=write_fields(tmp_path / "f.gpkg", quarters))
        assert parts.point_count.sum() == whole.point_count[0]
        assert points.field_id.value_counts().sort_index().tolist() == parts.point_count.tolist()

    def test_overlapping_fields_each_get_their_full_count(self, count, scene, tmp_path):
        small = shapely.box(100, 100, 250, 250)
        counts, points = count(
            scene, fields=write_fields(tmp_path / "f.gpkg", [small, FRAME, small])
        )
        assert counts["count"][0] == counts["count"][2] > 0
        assert counts["count"][1] == pytest.approx(count(scene)[0]["count"][0])
        assert points.field_id.value_counts().to_dict() == {
            1: counts.point_count[0],
            2: counts.point_count[1] - counts.point_count[0],
        }


class TestNoDataCountsNothing:
    def test_what_lies_under_no_data_does_not_matter(self, count, tmp_path):
        rows, cols = np.indices((HEIGHT, WIDTH))
        valid = rows + cols < 500
        results = []
        for seed in (1, 2):
            pixels = np.where(valid, noise(HEIGHT, WIDTH), noise(HEIGHT, WIDTH, seed=seed))
            with_alpha = np.concatenate([pixels, valid[None] * np.uint8(255)])
            results.append(count(write_raster(tmp_path / f"{seed}.tif", with_alpha)))
        (counts, points), (other_counts, other_points) = results
        assert counts.gsp_count[0] == other_counts.gsp_count[0]
        assert_same_points(points, other_points)
        assert counts.coverage[0] == pytest.approx(valid.mean())
        assert valid[points.row.astype(int), points.col.astype(int)].all()

    @pytest.mark.parametrize("nodata", [0, None], ids=["marked", "unmarked"])
    def test_its_edge_makes_no_objects(self, count, tmp_path, disc_model, nodata):
        rows, cols = np.indices((400, 400))
        island = np.hypot(rows - 200, cols - 200) < 170
        scene = write_raster(tmp_path / "a.tif", discs(400, 400, []) * island, nodata=nodata)
        counts, points = count(scene, disc_model)
        assert points.empty
        assert counts.gsp_count[0] < 1

    def test_unseen_ground_is_null_and_empty_ground_is_zero(self, count, tmp_path, disc_model):
        pixels = discs(200, 400, [])
        pixels[:, :, 200:] = 0
        shapes = [shapely.box(left, 20, left + 100, 120) for left in (20, 150, 200, 900)]
        scene = write_raster(tmp_path / "a.tif", pixels, nodata=0)
        counts, _ = count(scene, disc_model, fields=write_fields(tmp_path / "f.gpkg", shapes))
        assert counts.coverage.tolist() == pytest.approx([1, 0.5, 0, 0])
        assert counts["count"][:2].tolist() == pytest.approx([0, 0], abs=0.2)
        assert (
            counts[["count", "gsp_count", "point_count", "count_per_m2"]][2:].isna().all(axis=None)
        )

    def test_a_scene_with_no_valid_pixel(self, count, tmp_path):
        counts, points = count(write_raster(tmp_path / "a.tif", noise(90, 90) * 0, nodata=0))
        assert counts["count"].isna().all()
        assert counts.coverage.tolist() == [0]
        assert points.empty


def test_points_lie_inside_their_scene_and_on_the_map(count, scene):
    _, points = count(scene)
    pixels = points[["col", "row"]].to_numpy()
    assert ((pixels > 0) & (pixels < (WIDTH, HEIGHT))).all()
    on_map = np.column_stack(TRANSFORM @ pixels.T)
    assert KDTree(on_map).query(points.get_coordinates())[0].max() < 1e-6
