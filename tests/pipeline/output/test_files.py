import pyarrow as pa
import pytest

from countgeo_pipeline.output.files import remove_drafts, replacing
from countgeo_pipeline.output.geopackage import Layer, query, write_layer


def test_replacing_keeps_the_mode_and_a_link(tmp_path):
    real, link = tmp_path / "real.txt", tmp_path / "link.txt"
    real.touch(0o640)
    link.symlink_to(real)
    with replacing(link) as draft:
        draft.write_text("new")
    assert link.is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o640)


def test_only_a_files_own_drafts_are_removed(tmp_path):
    others = {".a1.0123abcd.part.gpkg", ".a[1].b.0123abcd.part.gpkg", "a[1].gpkg"}
    for name in (".a[1].0123abcd.part.gpkg", *others):
        (tmp_path / name).touch()
    remove_drafts(tmp_path / "a[1].gpkg")
    assert {path.name for path in tmp_path.iterdir()} == others


def test_a_stop_while_a_layer_streams_passes_through_gdal(tmp_path):
    def batches():
        yield pa.table({"n": [1]})
        raise SystemExit(143)

    with pytest.raises(SystemExit, match="143"):
        write_layer(tmp_path / "a.gpkg", Layer("numbers", batches()))


def test_any_name_can_be_written_and_read(tmp_path):
    path = tmp_path / "50% é?#.gpkg"
    assert write_layer(path, Layer('my "n"', [pa.table({"n": [1, 2]})])) == 2
    assert query(path, 'SELECT n FROM "my ""n"""') == [(1,), (2,)]
