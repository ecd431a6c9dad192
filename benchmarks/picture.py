"""Draw a model's points over test images of the tree data, beside the labels."""

import tempfile
from pathlib import Path

import click
import geopandas as gpd
import matplotlib.pyplot as plt
import rasterio
from rasterio.plot import show

import countgeo
from benchmarks.accuracy import WORK


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default=WORK / "trees.safetensors", help="A model of the tree data.")
@click.option("--out", default="docs/images/trees.jpg", show_default=True)
def main(data: Path, model: Path, out: str) -> None:
    """The images are evenly spaced through the split, and not chosen for their result."""
    images = sorted((data / "trees/test/images").glob("*.tif"))[8::16]
    figure, panels = plt.subplots(
        1, len(images), figsize=(4 * len(images), 4), layout="constrained"
    )
    for image, panel in zip(images, panels, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            result = countgeo.infer(image, Path(folder, "counts.gpkg"), model=model)
            points = gpd.read_file(result.out, layer="points")
        labels = gpd.read_file(image.parents[1] / "labels" / f"{image.stem}.geojson")
        with rasterio.open(image) as scene:
            show(scene.read([1, 2, 3]), transform=scene.transform, ax=panel)
        labels.plot(ax=panel, markersize=90, facecolor="none", edgecolor="white", linewidth=0.8)
        points.plot(ax=panel, markersize=10, color="magenta")
        panel.set_title(f"counted {result.count:.0f}, labelled {len(labels)}")
        panel.set_axis_off()
    figure.savefig(out, dpi=110, pil_kwargs={"quality": 85})


if __name__ == "__main__":
    main()
