"""A file, archive or folder that holds several layers is never read by a guess."""

import re
import shutil
from pathlib import Path

import geopandas as gpd
import pytest
import shapely

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import read_fields
from tests.support import CRS


def write(folder, layers):
    """Layer number n, from 1, gets n rows. `a.gpkg:b` is the layer b of a.gpkg."""
    for rows, name in enumerate(layers, 1):
        file, _, layer = name.partition(":")
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        frame = gpd.GeoDataFrame({"n": range(rows)}, geometry=[shapely.box(0, 0, 1, 1)] * rows)
        driver = "OpenFileGDB" if file.endswith(".gdb") else None
        frame.set_crs(CRS).to_file(folder / file, driver, layer=layer or None)
    return folder


def assert_asks(path, choices):
    listed = re.escape(", ".join(choices))
    with pytest.raises(InputError, match=f"has the layers {listed}. .*--fields-layer"):
        read_fields(path)
    assert [len(read_fields(path, choice)) for choice in choices] == [1, 2, 3][: len(choices)]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("layers", "choices"),
    [
        (["draft.shp", "final.shp"], ["draft", "final"]),
        (["draft.shp", "sub/final.shp"], ["draft", "final"]),
        (["draft/p.shp", "final/p.shp"], ["draft/p.shp", "final/p.shp"]),
        (["a.gpkg:p", "a.gpkg:q", "b.gpkg:p"], ["a.gpkg/p", "q", "b.gpkg"]),
        (["counts.shp", "d.gdb:e", "f.geojson"], ["counts", "e", "f"]),
    ],
)
def test_an_archive_or_a_folder(tmp_path, layers, choices, zipped):
    folder = write(tmp_path / "in", layers)
    assert_asks(Path(shutil.make_archive(folder, "zip", folder)) if zipped else folder, choices)


def test_one_layer_among_other_files_needs_no_choice(tmp_path):
    folder = write(tmp_path / "in", ["deep/er/a.gpkg"])
    (folder / "about.json").write_text('{"by": "us"}')
    (folder / "._a.gpkg").write_bytes(b"\0")
    assert len(read_fields(Path(shutil.make_archive(folder, "zip", folder)))) == 1


def test_a_layer_that_only_has_the_usual_name(tmp_path):
    write(tmp_path, ["a.gpkg:counts", "a.gpkg:plots"])
    assert_asks(tmp_path / "a.gpkg", ["counts", "plots"])


def test_the_folders_of_a_kml(tmp_path):
    ring = "<LinearRing><coordinates>0,0 1,0 1,1 0,0</coordinates></LinearRing>"
    field = f"<Placemark><Polygon><outerBoundaryIs>{ring}</outerBoundaryIs></Polygon></Placemark>"
    folders = f"<Folder><name>a</name>{field}</Folder><Folder><name>b</name>{field * 2}</Folder>"
    (tmp_path / "a.kml").write_text(f"<kml><Document>{folders}</Document></kml>")
    assert_asks(tmp_path / "a.kml", ["a", "b"])
