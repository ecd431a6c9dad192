import errno

import pytest

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.journal import Journal, open_journal

KEYS = [bytes([n]) * 16 for n in range(5)]


def fill(folder, keys):
    journal = Journal(folder)
    for key in keys:
        journal.add(key, key * 2)
    journal.close()
    return (folder / "tiles").read_bytes()


def held(folder):
    journal = Journal(folder)
    journal.close()
    return [key for key in KEYS if key in journal]


def test_a_journal_cut_anywhere_keeps_its_whole_records_and_goes_on(tmp_path):
    whole = fill(tmp_path, KEYS[:2])
    for length in range(0, len(whole), 7):
        (tmp_path / "tiles").write_bytes(whole[:length])
        fill(tmp_path, KEYS[2:3])
        assert held(tmp_path) == [*KEYS[: length // (len(whole) // 2)], KEYS[2]]


@pytest.mark.parametrize("tail", [bytes(99), b"\xff" * 99], ids=["zeros", "ones"])
def test_what_a_power_cut_leaves_is_dropped(tmp_path, tail):
    whole = fill(tmp_path, KEYS[1:4])
    (tmp_path / "tiles").write_bytes(whole[:-10] + tail)
    assert held(tmp_path) == KEYS[1:3]


def test_stale_tiles_are_dropped_once_they_are_the_most(tmp_path):
    fill(tmp_path, KEYS)
    for needed, kept in ((KEYS[:3], KEYS), (KEYS[3:], KEYS[3:])):
        journal = Journal(tmp_path)
        journal.mark_published(needed)
        journal.close()
        assert held(tmp_path) == kept


def test_overwriting_resumes_only_an_unfinished_overwrite(tmp_path):
    with open_journal(tmp_path / "a.gpkg") as journal:
        journal.add(KEYS[0], b"")
        journal.mark_published(KEYS[:1])
        journal.add(KEYS[1], b"")  # As a run does that tries a damaged scene again.
        journal.start_overwriting()
        assert len(journal) == 0
        journal.add(KEYS[2], b"")
    with open_journal(tmp_path / "a.gpkg") as journal:
        journal.start_overwriting()
        assert len(journal) == 1
        journal.mark_published(KEYS[2:3])
        journal.start_overwriting()
        assert len(journal) == 0
    assert not list(tmp_path.iterdir())


def test_a_disk_without_locks_is_named(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(OSError, match=r"a\.gpkg\.work/lock \(No locks available.*another disk"):
        open_journal(tmp_path / "a.gpkg").__enter__()


def test_one_run_at_a_time_by_any_name(tmp_path):
    (tmp_path / "link.gpkg").symlink_to("a.gpkg")
    with (
        open_journal(tmp_path / "a.gpkg"),
        open_journal(tmp_path / "b.gpkg"),
        pytest.raises(InputError, match="Another run"),
    ):
        open_journal(tmp_path / "link.gpkg").__enter__()
