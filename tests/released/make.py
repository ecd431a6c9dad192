"""Write the files in `0.1.0/`, which today's code must keep reading.

Run it at commit 64e033a, from the root of a checkout of that commit:

    PYTHONPATH=.:models:pipeline:workflows python /path/to/make.py /srv/trial

It works in the folder that you name, which must not exist. Choose a neutral one, because the
GeoPackage records its scenes' absolute paths. Do not write the files again with later code.
"""

import gzip
import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import geopandas as gpd
import msgspec
import pyogrio
import shapely
from countgeo_models.architecture import Architecture, TrunkSize

import countgeo
from countgeo.training.recipe import load_recipe
from countgeo_models.card import Card, Imagery
from countgeo_models.network import Network
from tests.support import (
    CRS,
    TRANSFORM,
    discs,
    elsewhere,
    read_layer,
    scatter,
    write_dots,
    write_fields,
    write_raster,
)

RELEASE = Path(__file__).resolve().with_name("0.1.0")
SMALL_RECIPE = """
trunk = {width = 16, fine_width = 8, depth = 2}
pet = {width = 16, feed_forward = 16}
training = {batch = 4}
"""


def train_model():
    with TemporaryDirectory() as name:
        folder = Path(name)
        for seed in range(12):
            dots = scatter(256, 256, seed=seed)
            write_raster(folder / f"{seed}.tif", discs(256, 256, dots, seed=seed), elsewhere(seed))
            write_dots(folder / f"{seed}.geojson", dots, elsewhere(seed))
        (folder / "small.toml").write_text(SMALL_RECIPE)
        countgeo.train(folder, recipe=folder / "small.toml", steps=400, device="cpu")


def count_plots():
    """Plots A and B are on the scene. C lies east of it, where a later scene can extend the run."""
    write_raster("west.tif", discs(144, 216, scatter(144, 216, share=0.8)), compress="deflate")
    plots = [shapely.box(left, 0, left + 96, 144) for left in (0, 120, 384)]
    write_fields("plots.geojson", plots, plot=["A", "B", "C"], variety=["Élan", "007", None])
    countgeo.infer(
        "west.tif", fields="plots.geojson", id_column="plot", tile_size=128, precision="fp32"
    )


def edit_output():
    """As a user would in QGIS: delete a point of plot A, add two to B, and add a layer."""
    points = read_layer("counts.gpkg", "points")
    with closing(sqlite3.connect("counts.gpkg")) as database, database:
        first_of_a = int(points.index[points.field_id == "A"][0]) + 1
        database.execute("DELETE FROM points WHERE fid = ?", [first_of_a])
    added = shapely.points([TRANSFORM @ (144, 48), TRANSFORM @ (168, 96)])
    pyogrio.write_dataframe(
        gpd.GeoDataFrame(geometry=added, crs=CRS), "counts.gpkg", layer="points", append=True
    )
    notes = gpd.GeoDataFrame({"note": ["gate"]}, geometry=[shapely.Point(3, 48.75)], crs=4326)
    notes.to_file("counts.gpkg", layer="notes")


def record_weights():
    """The card of every trunk and built-in recipe, with each weight's name and shape."""
    architectures = {}
    for name in ("compact", "resnet18", "resnet34", "resnet50", "vgg16", "vgg16_bn"):
        architectures[f"trunk {name}"] = Architecture(TrunkSize(name))
        if name != "compact":
            plain = TrunkSize(name, pyramid=False)
            architectures[f"trunk {name}, no pyramid"] = Architecture(plain, pet=None)
    for name in ("fast", "compact", "accurate", "gsp-paper", "pet-paper"):
        for reduced in (False, True):
            architecture = load_recipe(name, reduced).architecture
            if architecture not in architectures.values():
                architectures[f"recipe {name}{', reduced' * reduced}"] = architecture

    imagery, records = Imagery((128.0,) * 3, (64.0,) * 3, 250, True, False, 0.5, True), {}
    for name, architecture in architectures.items():
        weights = Network(architecture, imagery.mean, imagery.spread).state_dict()
        records[name] = {
            "card": msgspec.json.encode(Card(architecture, imagery)).decode(),
            "shapes": {key: list(tensor.shape) for key, tensor in weights.items()},
        }
    Path("weights.json.gz").write_bytes(gzip.compress(json.dumps(records).encode(), mtime=0))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    train_model()
    count_plots()
    edit_output()
    record_weights()
    shutil.copy(Path(countgeo.__file__).with_name("bundled") / "trees.safetensors", ".")
    shutil.copytree(".", RELEASE)
