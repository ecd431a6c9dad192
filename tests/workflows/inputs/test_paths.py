"""Every local path means that file, though GDAL, pyogrio, pyarrow and SQLite all parse paths."""

import shutil
import tempfile
import zipfile
from pathlib import Path, PureWindowsPath

import geopandas as gpd
import pytest
import shapely

import countgeo
from countgeo_pipeline.fields.fields import read_fields
from countgeo_pipeline.imagery.paths import sqlite_uri
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.imagery.sources import find_images
from countgeo_pipeline.output.geopackage import query
from countgeo_pipeline.output.reader import Output
from tests.support import noise, write_fields, write_raster

PREFIXES = ["!", "a%20", "a?", "a#", "a;", "'\" ", "[a]", "{a}", "-", "GPKG:", "file:", "zip:", "~"]
PREFIXES += ["é木", "x.zip/", "vsizip/", "file:/", "ab://", "year=1/", "a!b.zip!/", "{/"]
BOXES = [shapely.box(x, 0, x + 32, 64) for x in (0, 32)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_as(prefix, pattern):
    for file in Path("made").glob(pattern):
        Path(prefix + file.name).parent.mkdir(exist_ok=True)
        shutil.copy(file, Path(prefix + file.name))


@pytest.mark.parametrize("prefix", PREFIXES)
def test_the_named_file_is_read_and_not_its_namesake(prefix):
    Path("made").mkdir()
    for suffix in ("gpkg", "shp", "geojson"):
        write_fields(f"a.{suffix}", BOXES[:1], plot=[9])
        write_fields(f"made/a.{suffix}", BOXES, plot=[1, 2])
    gpd.read_file("made/a.gpkg").to_parquet("made/a.parquet")
    with zipfile.ZipFile("made/a.zip", "w") as archive:
        for suffix in ("shp", "shx", "dbf", "prj"):
            archive.write(f"made/a.{suffix}", f"in!side/a.{suffix}")
    write_raster("a.tif", noise(9, 9))
    write_raster("made/a.tif", noise(64, 64))
    copy_as(prefix, "*")

    for suffix in ("gpkg", "shp", "geojson", "parquet", "zip"):
        attributes = read_fields(Path(f"{prefix}a.{suffix}")).stored.attributes
        assert attributes.to_pydict() == {"plot": [1, 2]}
    [image] = find_images(f"{prefix}a.tif")
    assert (open_scene(image).name, open_scene(image).width) == (f"{prefix}a.tif", 64)


def test_a_glob_starts_in_the_folder_that_it_names():
    for folder in ("a[1]", "a1"):
        Path(folder).mkdir()
        Path(folder, "b.tif").touch()
    assert find_images("a[1]/*.tif") == ["a[1]/b.tif"]


@pytest.mark.parametrize("odd", ["file:a%20b!c?d#e;f 'g\" [h] é.zip", "GPKG:a!b?c#d"])
def test_outputs_and_temporary_files_in_odd_places(odd, lively_model, tmp_path, monkeypatch):
    Path(odd).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / odd))
    scene, model = f"{odd}/{odd}.tif", shutil.copy(lively_model, f"{odd}/{odd}.safetensors")
    shutil.move(write_raster("a.tif", noise(64, 64)), scene)
    plots = countgeo.plots(scene, f"{odd}/{odd}.plots.gpkg", grid="20m")
    exports = {"csv": f"{odd}.csv", "parquet": f"{odd}.parquet", "density": f"{odd}.tif"}
    first = countgeo.infer(scene, f"{odd}.gpkg", model=model, fields=plots.out, **exports)
    again = countgeo.recount(first.out, plots.out)
    report = countgeo.report(again.out)

    assert first.rows == again.rows == report.rows == plots.plots
    assert again.count == pytest.approx(first.count, rel=1e-3)
    assert report.chips
    assert not report.scenes_not_shown
    assert len(Path(exports["csv"]).read_text().splitlines()) == first.rows + 1
    assert all(Path(name).stat().st_size for name in exports.values())


def test_windows_paths_give_uris_with_no_host():
    share, drive = PureWindowsPath(r"\\server\share\a b.gpkg"), PureWindowsPath(r"C:\a%.gpkg")
    assert sqlite_uri(share, mode="ro") == "file:////server/share/a%20b.gpkg?mode=ro"
    assert sqlite_uri(drive, mode="ro") == "file:///C%3A/a%25.gpkg?mode=ro"


def test_a_failure_to_read_does_not_pass_for_no_rows():
    with pytest.raises(OSError, match=r"gone\.gpkg cannot be read"):
        query(Path("gone.gpkg"), "SELECT 1")
    cut = write_fields(Path("cut.gpkg"), BOXES)
    cut.write_bytes(cut.read_bytes()[:5000])
    with pytest.raises(countgeo.InputError, match=r"cut\.gpkg cannot be read.*malformed"):
        Output.find(cut)
