"""Ground counts once, however it is divided among files."""

from itertools import pairwise

import numpy as np
import pytest
import rasterio.warp
import shapely
from affine import Affine

import countgeo
from countgeo.errors import InputError
from countgeo_pipeline.geometry.crs import reproject
from countgeo_pipeline.geometry.shapes import transform_xy
from countgeo_pipeline.statistics.metrics import matched_distances
from tests.support import (
    CRS,
    TRANSFORM,
    difference,
    discs,
    noise,
    read_layer,
    write_fields,
    write_raster,
)

HEIGHT, WIDTH = 200, 260
PIXELS = noise(HEIGHT, WIDTH)
PLOTS = [
    shapely.box(10, 10, 90, 190),
    shapely.Point(140, 100).buffer(45),
    shapely.box(200, 5, 250, 60),
]


@pytest.fixture
def count(tmp_path, lively_model):
    def run(scenes, shapes=PLOTS, model=lively_model, transform=TRANSFORM, **options):
        out = tmp_path / "counts.gpkg"
        fields = shapes and write_fields(tmp_path / "plots.gpkg", shapes, transform)
        countgeo.infer(
            scenes, out, model=model, fields=fields, precision="fp32", overwrite=True, **options
        )
        return read_layer(out, "counts"), read_layer(out, "points").get_coordinates().to_numpy()

    return run


def cut(path, pixels, left, top, right, bottom, transform=TRANSFORM):
    path.parent.mkdir(exist_ok=True)
    return write_raster(
        path, pixels[:, top:bottom, left:right], transform @ Affine.translation(left, top)
    )


def quarters(folder, pixels=PIXELS, overlap=0, transform=TRANSFORM):
    for top, bottom in ((0, 97 + overlap), (97, None)):
        for left, right in ((0, 131 + overlap), (131, None)):
            cut(folder / f"{top}-{left}.tif", pixels, left, top, right, bottom, transform)
    return folder


@pytest.mark.parametrize("overlap", [0, 30])
def test_a_scene_cut_into_four(count, tmp_path, overlap):
    whole, whole_points = count(write_raster(tmp_path / "whole.tif", PIXELS))
    parts, points = count(quarters(tmp_path / "parts", overlap=overlap))
    assert len(parts) == len(PLOTS)
    assert difference(whole["count"], parts["count"]) < 1e-5
    assert parts.coverage.tolist() == [1, 1, 1]
    assert len(matched_distances(points, whole_points, 1e-3)) == len(points) == len(whole_points)


@pytest.mark.parametrize("pixel", [0.37, 1.7])
def test_a_resampled_scene_cut_into_four(count, tmp_path, pixel):
    transform, shapes = TRANSFORM @ Affine.scale(pixel), [shapely.box(20, 20, 240, 180)]
    whole, _ = count(
        write_raster(tmp_path / "whole.tif", PIXELS, transform), shapes, transform=transform
    )
    parts, _ = count(quarters(tmp_path / "parts", transform=transform), shapes, transform=transform)
    assert difference(whole.gsp_count, parts.gsp_count) < 0.005
    assert parts.coverage.tolist() == [1]


def test_with_no_fields_shared_ground_goes_to_the_last_scene(count, tmp_path):
    whole, _ = count(write_raster(tmp_path / "whole.tif", PIXELS), None)
    halves = [
        cut(tmp_path / "b.tif", PIXELS, 100, 0, None, None),
        cut(tmp_path / "a.tif", PIXELS, 0, 0, 160, None),
    ]
    parts, _ = count(halves, None)
    assert parts["count"].sum() == pytest.approx(whole["count"][0], rel=1e-5)
    assert parts.coverage.tolist() == pytest.approx([100 / 160, 1])


def test_neighbours_whose_pixels_are_out_of_step(count, tmp_path):
    west = cut(tmp_path / "a.tif", PIXELS, 0, 0, 130, None, TRANSFORM @ Affine.translation(0, 0.4))
    east = cut(
        tmp_path / "b.tif", PIXELS, 130, 0, None, None, TRANSFORM @ Affine.translation(-0.1, 0)
    )
    counts, _ = count([west, east], [shapely.box(125, 20, 135, 180)])
    assert counts.coverage[0] == pytest.approx(1, abs=0.011)


class TestObjectsOnTheLine:
    DOTS = np.array([(col, row) for col in (35, 83, 131, 179, 227) for row in range(25, 190, 24)])
    SHAPES = (shapely.box(12, 12, 248, 188),)

    def test_between_two_files(self, count, tmp_path, disc_model):
        parts = quarters(tmp_path / "parts", discs(HEIGHT, WIDTH, self.DOTS))
        counts, points = count(parts, self.SHAPES, disc_model)
        assert len(points) == len(matched_distances(points, transform_xy(TRANSFORM, self.DOTS), 2))
        assert counts.point_count[0] == pytest.approx(len(self.DOTS), abs=1)
        assert counts.gsp_count[0] == pytest.approx(len(self.DOTS), rel=0.08)

    def test_between_two_crss(self, count, tmp_path, disc_model):
        pixels, crs = discs(HEIGHT, WIDTH, self.DOTS), "EPSG:32632"
        strips = [shapely.box(a, 12, b, 188) for a, b in pairwise([12, 107, 131, 155, 248])]
        x, y = reproject(np.array([TRANSFORM @ (100, -20)]), CRS, crs)[0]
        transform = Affine(0.5, 0, x, 0, -0.5, y)

        def warped(name, left):
            east = np.zeros((3, 260, 200), dtype=np.uint8)
            rasterio.warp.reproject(
                pixels[:, :, left:],
                east,
                src_transform=TRANSFORM @ Affine.translation(left, 0),
                src_crs=CRS,
                dst_transform=transform,
                dst_crs=crs,
            )
            return write_raster(tmp_path / name, east, transform, crs, nodata=0)

        whole, _ = count(write_raster(tmp_path / "whole.tif", pixels), strips, disc_model)
        whole_warped, _ = count(warped("warped.tif", 0), strips, disc_model)
        scenes = [cut(tmp_path / "a.tif", pixels, 0, 0, 150, None), warped("b.tif", 131)]
        counts, points = count(scenes, strips, disc_model)
        assert counts.coverage.mean() == pytest.approx(1, abs=0.002)
        assert counts.gsp_count[0] == pytest.approx(whole.gsp_count[0], rel=1e-3)
        assert counts.gsp_count[3] == pytest.approx(whole_warped.gsp_count[3], rel=1e-3)
        assert counts.gsp_count[3] == pytest.approx(whole.gsp_count[3], rel=0.05)  # Resampled.
        # Each grid counts its side of the seam as if there were no seam. A cell's count is split
        # by area, so the two grids' shares of a disc on the seam add up to 1 only on average.
        on_seam = counts.gsp_count[1:3].sum()
        assert on_seam == pytest.approx(whole.gsp_count[1] + whole_warped.gsp_count[2], rel=0.02)
        assert on_seam == pytest.approx(whole.gsp_count[1:3].sum(), abs=0.7)
        on_line = transform_xy(TRANSFORM, self.DOTS[self.DOTS[:, 0] == 131])
        near = np.linalg.norm(points[:, None] - on_line, axis=2) < 2
        assert near.sum(axis=0).tolist() == [1] * len(on_line)
        assert counts.point_count[0] == pytest.approx(whole.point_count[0], abs=1)

    @pytest.mark.parametrize("step", [0.3, -0.3])
    def test_between_files_whose_pixels_are_out_of_step(self, count, tmp_path, disc_model, step):
        dots = np.array([(131 + row % 7 / 7 - 0.5, row) for row in range(20, 1000, 23)])
        west = cut(tmp_path / "a.tif", discs(1020, WIDTH, dots), 0, 0, 131, None)
        shifted = TRANSFORM @ Affine.translation(0, 3 + step)
        east = cut(
            tmp_path / "b.tif",
            discs(1020, WIDTH, dots - (0, 3 + step)),
            131,
            0,
            None,
            None,
            shifted,
        )
        _, points = count([west, east], None, disc_model, tile_size=256)
        near = np.linalg.norm(points[:, None] - transform_xy(TRANSFORM, dots), axis=2) < 2
        assert (near.sum(axis=0) != 1).sum() <= 1


def test_repeat_flights(count, tmp_path):
    june = noise(HEIGHT, WIDTH, seed=1)
    flights = [quarters(tmp_path / "1-may"), quarters(tmp_path / "2-june", june)]
    with pytest.raises(InputError, match="may be repeat flights"):
        count(flights)
    assert not (tmp_path / "counts.gpkg").exists()

    grouped, _ = count(flights, group_by=r"\d-([a-z]+)/\d")
    assert list(zip(grouped.field_id, grouped.group, strict=True)) == [
        (plot, month) for plot in (1, 2, 3) for month in ("june", "may")
    ]
    wholes = [write_raster(tmp_path / "june.tif", june), write_raster(tmp_path / "may.tif", PIXELS)]
    separate, _ = count(wholes, overlap="separate")
    assert separate.scene.tolist() == list(map(str, wholes)) * 3
    assert difference(separate["count"], grouped["count"]) < 1e-5
    once, _ = count(flights, overlap="once")
    assert difference(once["count"], grouped["count"][grouped.group == "june"]) < 1e-5
