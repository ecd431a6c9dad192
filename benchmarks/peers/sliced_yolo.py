"""SAHI with YOLO11n on one image. It runs in the peers' environment: `sliced_yolo.py IMAGE CORES`.

The network is untrained, so it finds nothing and SAHI has nothing to merge. That favours the peer.
"""

import sys

import numpy as np
import rasterio
import torch
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction
from ultralytics import YOLO

SLICE_PX = 640


def main(image: str, cores: str) -> None:
    classes = {str(index): str(index) for index in range(80)}
    model = AutoDetectionModel.from_pretrained(
        "ultralytics", model=YOLO("yolo11n.yaml"), device="cpu", category_mapping=classes
    )
    # Ultralytics leaves a core free when it sets up for its first prediction.
    model.perform_inference(np.zeros((SLICE_PX, SLICE_PX, 3), np.uint8))
    torch.set_num_threads(int(cores))
    with rasterio.open(image) as scene:  # SAHI is slower when it is given the file.
        rgb = np.ascontiguousarray(np.moveaxis(scene.read([1, 2, 3]), 0, 2))
    get_sliced_prediction(rgb, model, SLICE_PX, SLICE_PX, perform_standard_pred=False, verbose=0)
    assert torch.get_num_threads() == int(cores)


if __name__ == "__main__":
    main(*sys.argv[1:])
