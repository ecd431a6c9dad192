"""Write an untrained YOLO11n as an ONNX graph: `export_yolo.py GRAPH`."""

import sys

import torch
from ultralytics import YOLO

if __name__ == "__main__":
    network = YOLO("yolo11n.yaml").model.eval().fuse()
    head = network.model[-1]
    head.export, head.format = True, "onnx"
    torch.onnx.export(network, (torch.zeros(1, 3, 640, 640),), sys.argv[1], dynamo=False)
