"""The rate of the network on a device, and of `infer` from many files to a GeoPackage.

The part `network` imports only torch and `countgeo_models`, so it runs where GDAL is not installed.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from countgeo_models.card import Card
from countgeo_models.inference.devices import choose_device, choose_precision
from countgeo_models.inference.predictor import Predictor
from countgeo_models.model_file import Model
from countgeo_models.network.network import Network

_THREADS = 2
"""As in a worker: while one waits for its results, the other sends a batch."""


def network(card: Card, options: argparse.Namespace) -> None:
    """From bytes in the host's memory to results there, not counting the halos' pixels.

    The tiles are noise. A trained model would skip it as empty, so the weights are random too.
    """
    torch.manual_seed(0)
    imagery, rng = card.imagery, np.random.default_rng(0)
    model = Model(card, Network(card.architecture, imagery.mean, imagery.spread).eval())
    device = choose_device(options.device)
    precision = choose_precision(options.precision, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    side = options.tile_size + 2 * model.network.halo_px
    pixels = list(
        rng.integers(256, size=(options.batch_size, imagery.bands, side, side), dtype="u1")
    )
    valid = [np.ones((side, side), dtype=bool)] * len(pixels)
    for points, work in ((True, "counts and points"), (False, "counts alone")):
        predictor = Predictor(model, device, precision, points)
        with ThreadPoolExecutor(_THREADS) as pool:
            for batches in (2 * _THREADS, options.batches):  # The first round warms up.
                started = time.perf_counter()
                tiles = sum(map(len, pool.map(predictor, [pixels] * batches, [valid] * batches)))
        rate = tiles * options.tile_size**2 / (time.perf_counter() - started) / 1e6
        print(f"{name}, {precision}, {work}: {rate:,.1f} Mpx/s. The target on an H100 is 1,000")


def files(options: argparse.Namespace) -> None:
    """The whole process, on dense scenes that each have a row for every field."""
    from benchmarks.accuracy import WORK
    from benchmarks.measure import COUNTGEO, measure
    from benchmarks.speed_inputs import Files

    inputs = Files(options.data, options.side)
    scene, fields = inputs.scene(), inputs.fields()
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        for index in range(options.scenes):
            (folder / f"{index}.tif").hardlink_to(scene)
        command = [*COUNTGEO, "infer", folder, "--fields", fields, "--overlap", "separate"]
        command += ["--device", options.device, "--precision", options.precision]
        command += ["--model", options.model, "--out", folder / "counts.gpkg", "--json"]
        result = measure(command)
    rate = options.scenes * options.side**2 / result.seconds / 1e6
    print(
        f"{options.scenes} scenes and {json.loads(result.stdout)['points']:,} points in {result}: "
        f"{rate:,.1f} Mpx/s. The target on one H100 is 300"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A model of the tree data.")
    parser.add_argument("--data", type=Path, help="The data sets' folder. Adds the part `files`.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tile-size", type=int, default=1024, help="For the part `network`.")
    parser.add_argument("--batch-size", type=int, default=8, help="For the part `network`.")
    parser.add_argument("--batches", type=int, default=200, help="For the part `network`.")
    parser.add_argument("--scenes", type=int, default=32, help="For the part `files`.")
    parser.add_argument("--side", type=int, default=18_000, help="For the part `files`.")
    options = parser.parse_args()
    network(Model.from_bytes(options.model.read_bytes()).card, options)
    if options.data:
        files(options)


if __name__ == "__main__":
    main()
