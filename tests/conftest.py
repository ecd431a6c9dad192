import os

import pytest
import torch
from hypothesis import settings

import countgeo
from tests.support import (
    discs,
    elsewhere,
    random_model,
    save_model,
    scatter,
    write_dots,
    write_raster,
)

# Nothing in the tests may look for a cloud's metadata service, or use weights from the Hub.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    CPL_AWS_AUTODETECT_EC2="NO",
    CPL_MACHINE_IS_GCE="NO",
    HF_HUB_CACHE=os.devnull,
    HF_HUB_OFFLINE="1",
)
os.environ.pop("COUNTGEO_MODEL", None)
torch.set_num_threads(1)  # The networks here are too small to gain from more.

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def lively_model(tmp_path_factory):
    """The file of an untrained three-band model that finds points everywhere."""
    return save_model(tmp_path_factory.mktemp("lively") / "model.safetensors", random_model())


@pytest.fixture(scope="session")
def disc_model(tmp_path_factory):
    """The file of a model that has really learned to count `support.discs`."""
    folder = tmp_path_factory.mktemp("discs")
    for seed, (spacing, share) in enumerate([(24, 0.5), (24, 0.1), (16, 0.9), (20, 0.6)] * 3):
        dots = scatter(280, 280, spacing, share, seed) - 12
        dots = dots[((dots > 0) & (dots < 256)).all(axis=1)]
        write_raster(folder / f"{seed}.tif", discs(256, 256, dots, seed=seed), elsewhere(seed))
        write_dots(folder / f"{seed}.geojson", dots, elsewhere(seed))
    # Four queries are equally near a disc on the corner of a cell. Many small steps teach better
    # than a few large ones that only one of them should report it.
    (recipe := folder / "recipe.toml").write_text("training.batch = 4")
    out = folder / "model.safetensors"
    return countgeo.train(folder, folder, out, recipe=recipe, steps=1200, device="cpu").out
