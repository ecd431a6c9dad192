"""Where a file holds several images or layers, the option that the refusal names picks one."""

from pathlib import Path

import geopandas as gpd
import pytest
import shapely

import countgeo
from countgeo.inputs.model_store import keep_unless_model
from tests.support import noise, write_dots, write_fields, write_raster
from tests.workflows.rig import run_cli


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster("a.tif", noise(64, 64))


@pytest.mark.parametrize("name", ["pages.tif", "tables.gpkg"])
def test_a_raster_with_several_images(name, lively_model):
    for table, pixels in {"first": noise(40, 40, seed=1), "second": noise(64, 64)}.items():
        tiles = {"driver": "GPKG", "RASTER_TABLE": table, "TILE_FORMAT": "PNG"}
        write_raster(
            name, pixels, APPEND_SUBDATASET=table == "second", **tiles if "gpkg" in name else {}
        )
    with pytest.raises(countgeo.InputError, match=r"several images: 1 \(.*2 \(.*--subdataset"):
        countgeo.infer(name, model=lively_model)
    chosen = countgeo.infer(name, model=lively_model, subdataset=2)
    assert chosen.count == pytest.approx(
        countgeo.infer("a.tif", "a.gpkg", model=lively_model).count
    )
    assert not countgeo.report().scenes_not_shown
    assert countgeo.infer(name, model=lively_model, subdataset=2).tiles_counted == 0
    with pytest.raises(countgeo.InputError, match="subdataset 2, and this run has 1"):
        countgeo.infer(name, model=lively_model, subdataset=1)


@pytest.mark.parametrize(
    ("option", "usual", "command"),
    [
        ("--labels", "points", "inspect a.tif"),
        ("--regions", "regions", "inspect a.tif --labels dots.gpkg"),
        ("--corners", "corners", "plots a.tif --rows 1 --columns 1"),
    ],
)
def test_a_layer_that_only_has_the_usual_name(option, usual, command):
    dots = write_dots("dots.gpkg", [[9, 9], [55, 9], [55, 55], [9, 55]])
    right = write_fields("box.gpkg", [shapely.box(0, 0, 64, 64)]) if usual == "regions" else dots
    gpd.read_file(right).translate(1e4, 0).to_file("both.gpkg", layer=usual)
    gpd.read_file(right).to_file("both.gpkg", layer="final")
    arguments = *command.split(), option, "both.gpkg"
    assert f"{usual}, final. Choose one with {option}-layer" in run_cli(*arguments).output
    result = "1 plots" if usual == "corners" else "4 objects"
    assert result in run_cli(*arguments, f"{option}-layer", "final").stdout


def test_only_a_model_is_replaced_by_a_model_without_a_copy(lively_model):
    Path("old.safetensors").write_bytes(lively_model.read_bytes())
    keep_unless_model(Path("old.safetensors"))
    keep_unless_model(Path("a.tif"))
    [copy] = Path().glob("*.*.*")
    assert copy.read_bytes() == Path("a.tif").read_bytes()
