from dataclasses import replace

import numpy as np
import pytest
from affine import Affine

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.tiling.mosaics import Grouping
from tests.support import TRANSFORM, noise, write_raster


@pytest.fixture
def scene(tmp_path):
    """Makes a scene of 100 px, so many pixels to the east."""
    template = open_scene(str(write_raster(tmp_path / "a.tif", noise(100, 100))))
    return lambda name, col=0, **changes: replace(
        template, name=name, transform=TRANSFORM @ Affine.translation(col, 0), **changes
    )


def groups(scenes, overlap=None, group_by=None):
    mosaics = Grouping.choose(scenes, overlap, group_by).mosaics(scenes)
    return {mosaic.name: [scene.name for scene in mosaic.scenes] for mosaic in mosaics}


@pytest.mark.parametrize("col", [50, 100, 5000])
def test_neighbours_form_one_mosaic(scene, col):
    assert groups([scene("a"), scene("b", col)]) == {"": ["a", "b"]}


def test_mostly_the_same_ground_may_be_two_flights(scene):
    scenes = [scene("a"), scene("b", 40)]
    with pytest.raises(InputError, match=r"a and b share 60%.*--overlap once.*--group-by"):
        groups(scenes)
    assert groups(scenes, "once") == {"": ["a", "b"]}
    assert groups(scenes, "separate") == {"a": ["a"], "b": ["b"]}


@pytest.fixture
def flight(scene):
    """Makes square tiles, from an origin in pixels."""

    def tiles(prefix, origin=(0, 0), side=100, step=100, shape=(3, 3)):
        template = scene(prefix, width=side, height=side)
        return [
            replace(
                template,
                name=f"{prefix}{row}-{col}",
                transform=TRANSFORM @ Affine.translation(*np.multiply((col, row), step) + origin),
            )
            for row, col in np.ndindex(shape)
        ]

    return tiles


@pytest.mark.parametrize("folder", ["", "july/"])
@pytest.mark.parametrize("step", [100, 85])
@pytest.mark.parametrize(
    "second",
    [
        {"origin": (32, 32), "shape": (2, 2)},
        {"origin": (50, 50)},
        {"origin": (50, 0)},
        {"origin": (40, 45), "side": 110},
        {"origin": (205, 45)},
        {"origin": (50, -35), "shape": (1, 3)},
    ],
    ids=str,
)
def test_two_flights_that_are_tiled_differently(flight, folder, step, second):
    scenes = flight("a", step=step) + flight(f"{folder}b", step=second.get("side", step), **second)
    with pytest.raises(InputError, match=r"may be repeat flights.*--group-by"):
        groups(scenes)
    assert len(groups(scenes, "once")) == 1
    assert len(groups(scenes, group_by="[ab]")) == 2


@pytest.mark.parametrize("step", [100, 95, 90, 75, 60])
def test_tiles_with_overlapping_borders_are_one_flight(flight, step):
    assert len(groups(flight("a", step=step, shape=(5, 5)))) == 1


def test_a_last_column_that_is_moved_back_to_fit_is_the_same_flight(flight):
    last = flight("b", origin=(200, 0), step=75, shape=(3, 1))
    assert len(groups(flight("a", step=75) + last)) == 1


def test_dates_matter_only_where_scenes_overlap(scene):
    may = scene("a", date="2024-05-01")
    assert len(groups([may, scene("b", 100, date="2024-06-01")])) == 1
    with pytest.raises(InputError, match="dated 2024-05-01 and 2024-06-01"):
        groups([may, scene("b", 90, date="2024-06-01")])


@pytest.mark.parametrize(
    ("group_by", "names"),
    [("folder", ["s3://x/d1", "s3://x/d2"]), (r"d\d", ["d1", "d2"]), (r"d(\d)", ["1", "2"])],
)
def test_one_mosaic_for_each_flight(scene, group_by, names):
    scenes = [scene(f"s3://x/{day}/{col}.tif", col) for day in ("d1", "d2") for col in (0, 100)]
    found = groups(scenes, group_by=group_by)
    assert {name: len(members) for name, members in found.items()} == dict.fromkeys(names, 2)


@pytest.mark.parametrize(
    ("group_by", "cause"),
    [
        ("(", "not a regular expression"),
        ("a", "matches nothing in b"),
        ("folder", "repeat flights"),
    ],
)
def test_a_grouping_that_settles_nothing(scene, group_by, cause):
    with pytest.raises(InputError, match=cause):
        groups([scene("a"), scene("b")], group_by=group_by)


def test_plain_images_are_always_separate(scene):
    assert len(groups([scene("a", crs=None), scene("b", crs=None)], "once")) == 2
    with pytest.raises(InputError, match="a is georeferenced and b is not"):
        groups([scene("a"), scene("b", crs=None)])
