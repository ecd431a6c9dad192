import errno
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery import reader, row_cache
from countgeo_pipeline.imagery.row_cache import RowCache, RowCaches
from countgeo_pipeline.imagery.scene import open_scene
from tests.support import noise, write_raster

PIXELS = noise(40, 8)
ALL = slice(0, 8)


@pytest.fixture(autouse=True)
def chunks_of_ten_rows(monkeypatch):
    monkeypatch.setattr(row_cache, "_CHUNK_PX", 80)


def decode(top, bottom):
    return PIXELS[:, top:bottom], PIXELS[0, top:bottom] > 20


@pytest.mark.parametrize(
    ("driver", "expected"), [("PNG", [0, 10, 20, 30]), ("GTiff", [20, 0, 30, 10])]
)
def test_only_an_image_that_decodes_from_its_top_is_kept_to_that_order(
    tmp_path, monkeypatch, driver, expected
):
    # It is not a map, so no margin is read to look for a collar.
    scene = open_scene(str(write_raster(tmp_path / "a", PIXELS, None, None, driver)))
    stored, tops = reader._stored, []
    monkeypatch.setattr(reader, "_stored", lambda s, box: tops.append(box.top) or stored(s, box))
    monkeypatch.setattr(reader, "CACHE_BYTES", 1)
    for top in (22, 2, 32, 12, 22):
        pixels, _ = reader.read_window(scene, Box(0, top, 8, top + 5))
        assert np.array_equal(pixels, PIXELS[:, top : top + 5])
    assert tops == expected


def test_rows_that_are_there_can_be_read_while_others_are_decoded():
    rows, reached, released = RowCache(8, from_top=True), threading.Event(), threading.Event()

    def held_up(top, bottom):
        if top == 30:
            reached.set()
            assert released.wait(60)
        return decode(top, bottom)

    with ThreadPoolExecutor() as pool:
        last = pool.submit(rows.read, slice(25, 40), ALL, held_up)
        assert reached.wait(60)
        first = rows.read(slice(5, 15), ALL, held_up)
        released.set()
    for found, expected in ((first, decode(5, 15)), (last.result(), decode(25, 40))):
        assert all(map(np.array_equal, found, expected))


def test_rows_that_failed_to_decode_are_tried_again():
    def failing(top, bottom):
        raise OSError("stale file handle")

    rows = RowCache(8, from_top=True)
    with pytest.raises(OSError, match="stale"):
        rows.read(slice(0, 15), ALL, failing)
    assert np.array_equal(rows.read(slice(0, 15), ALL, decode)[0], PIXELS[:, :15])


def test_a_thread_keeps_its_scene_while_others_read_many_more():
    spools = RowCaches()
    mine = weakref.ref(spools.of("mine", 8, True))
    with ThreadPoolExecutor(1) as pool:
        theirs = list(pool.map(lambda scene: weakref.ref(spools.of(scene, 8, True)), range(10)))
        assert [kept() is not None for kept in theirs] == [False] * 6 + [True] * 4
        assert spools.of("mine", 8, True) is mine()
        spools.clear()
        assert not any(kept() for kept in [mine, *theirs])


def test_a_full_disk_is_named_with_its_fix(monkeypatch):
    def full(mode):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(row_cache.tempfile, "TemporaryFile", full)
    with pytest.raises(OSError, match=r"No space left.*Set TMPDIR"):
        RowCache(8, from_top=True).read(slice(0, 15), ALL, decode)
