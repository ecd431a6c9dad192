"""Global sum pooling against global average pooling, on trees.

On patches of one size, a sum and an average differ by a constant that the linear layer absorbs. So
one training gives both models, and they differ in how an image is counted. GSP takes it whole. GAP
must take it a patch at a time: GAP-C is the error of the patches' total, and GAP-PS the total of
their errors.
"""

from collections.abc import Iterator

import numpy as np
import rasterio
import torch

from benchmarks.claims.trials import Trials
from countgeo.inputs.model_store import open_model
from countgeo.inputs.options import Inputs
from countgeo_models.network.network import Network
from countgeo_pipeline.labels.area import LabelledArea


def compare(trials: Trials) -> Iterator[str]:
    validation = Inputs().open_labelled(*trials.split("trees", "val"))
    for side in (64, 96, 128, 224):
        settings = {
            "heads": ["gsp"],
            "gsp.signed": True,
            "training.patch_px": side,
            "training.gsp_windows_px": [side],
            "training.batch": round(8 * (128 / side) ** 2),  # Each run sees as many pixels.
        }
        trials.train("trees", settings)
        network = open_model(trials.model).model.network
        whole = np.array([_errors(network, item, side=256) for item in validation])
        patches = np.array([_errors(network, item, side) for item in validation])
        yield (
            f"{side} px, MAE: GSP {np.abs(whole).mean():.1f}, "
            f"GAP-C {np.abs(patches.sum(axis=1)).mean():.1f}, "
            f"GAP-PS {np.abs(patches).sum(axis=1).mean():.1f}"
        )


@torch.inference_mode()
def _errors(network: Network, item: LabelledArea, side: int) -> list[float]:
    """The uncalibrated error on each patch of an image. Those at its far edges are cut short."""
    assert network.gsp
    with rasterio.open(item.scene.name) as image:
        pixels = torch.from_numpy(image.read())[None]
    errors = []
    for down, strip in enumerate(pixels.split(side, dim=2)):
        for across, patch in enumerate(strip.split(side, dim=3)):
            true = (item.dots // side == (across, down)).all(axis=1).sum()
            errors.append(network.gsp(network(patch, None).coarse).sum().item() - true)
    return errors
