"""How far other devices and precisions are from fp32 on the CPU."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import geopandas as gpd

import countgeo
from benchmarks.accuracy import WORK
from benchmarks.data_sets import RADII, splits_of
from benchmarks.speed_inputs import FIELDS, FULL_SIDE_PX, Files
from benchmarks.table import Row

_SAMPLE_PX = 2048


def agreement(files: Files, model: Path | str, others: list[tuple[str, str]]) -> Iterator[Row]:
    """Each of `others` is a device and a precision."""
    sample = replace(files, side_px=_SAMPLE_PX)
    scene, fields = sample.scene(), sample.fields(round(FIELDS * (_SAMPLE_PX / FULL_SIDE_PX) ** 2))
    test = splits_of(files.data, "trees")["test"]

    def run(device: str, precision: str) -> tuple[str, gpd.GeoSeries, float]:
        options = {"model": model, "device": device, "precision": precision}
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            result = countgeo.infer(scene, f"{folder}/a.gpkg", fields=fields, **options)
            counts = gpd.read_file(result.out, layer="counts")["count"]
        f = countgeo.evaluate(*test, radius=RADII["trees"], **options).points.f
        return result.precision, counts, f

    _, exact_counts, exact_f = run("cpu", "fp32")
    for device, precision in others:
        used, counts, f = run(device, precision)
        apart = (counts - exact_counts).abs().sum() / exact_counts.sum()
        yield Row(
            f"`--device {device} --precision {precision}` against fp32 on the CPU",
            f"In {used}: field counts differ by {apart:.2%}, and F by {abs(f - exact_f):.4f}",
            "1%, and 0.005",
            bool(apart <= 0.01 and abs(f - exact_f) <= 0.005),
        )
