"""Choosing an image in a file that holds several, such as a TIFF's pages or a GeoPackage's."""

from collections.abc import Iterator
from contextlib import contextmanager

from rasterio import DatasetReader

from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.imagery.handles import open_raster
from countgeo_pipeline.imagery.remote import is_remote


@contextmanager
def open_image(source: str, name: str, number: int | None) -> Iterator[tuple[DatasetReader, str]]:
    """Open a file's only image, or its subdataset of this number. Yields it with its own source."""
    with open_raster(source, name, None) as dataset:
        tags = dataset.tags(ns="SUBDATASETS")
        numbers = range(1, sum(key.endswith("_NAME") for key in tags) + 1)
        if len(numbers) < 2:
            yield dataset, source
            return
    if number not in numbers:
        # A description may quote the whole URL.
        choices = (
            str(n) if is_remote(source) else f"{n} ({tags.get(f'SUBDATASET_{n}_DESC')})"
            for n in numbers
        )
        raise SceneError(
            name, f"holds several images: {', '.join(choices)}. Choose one with --subdataset N."
        )
    chosen = tags[f"SUBDATASET_{number}_NAME"]
    with open_raster(chosen, name, None) as dataset:
        yield dataset, chosen
