import numpy as np
import pytest

from tests.support import discs, elsewhere, scatter, write_dots, write_raster


@pytest.fixture
def labelled_folder(tmp_path):
    """Make a folder of disc images, each with its labels beside it. Band 3 is infrared."""

    def make(name="images", images=3, side=192, seed=0, bands=(0, 1, 2)):
        folder = tmp_path / name
        folder.mkdir()
        for index in range(seed, seed + images):
            dots = scatter(side, side, share=0.2 + 0.15 * (index % 5), seed=index)
            rgb = discs(side, side, dots, seed=index)
            green = discs(side, side, dots, seed=1000 + index)[1]  # With its own noise.
            pixels = np.concatenate([rgb, [green + np.uint8(40)]])
            write_raster(folder / f"{index}.tif", pixels[list(bands)], elsewhere(index))
            write_dots(folder / f"{index}.geojson", dots, elsewhere(index))
        return folder

    return make
