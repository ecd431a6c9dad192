"""YOLO11n in OpenVINO, in a plain loop over SAHI's windows: `looped_yolo.py IMAGE CORES GRAPH`.

Each core runs a window of its own while the next row of windows is read. The boxes are not even
looked at, which favours the peer.
"""

import sys

sys.modules["openvino.tools.ovc"] = None  # The converter sends telemetry when it is imported.

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import rasterio  # noqa: E402

WINDOW_PX, STEP_PX = 640, 512


def starts(length_px: int) -> list[int]:
    return [*range(0, length_px - WINDOW_PX, STEP_PX), length_px - WINDOW_PX]


def main(image: str, cores: str, graph: str) -> None:
    core = openvino.Core()
    scaling = openvino.preprocess.PrePostProcessor(core.read_model(graph))
    scaling.input().tensor().set_element_type(openvino.Type.u8)
    scaling.input().preprocess().convert_element_type(openvino.Type.f32).scale(255)
    settings = {"NUM_STREAMS": cores, "INFERENCE_NUM_THREADS": cores}
    queue = openvino.AsyncInferQueue(core.compile_model(scaling.build(), "CPU", settings))
    with rasterio.open(image) as scene:
        for top in starts(scene.height):
            row = scene.read([1, 2, 3], window=((top, top + WINDOW_PX), (0, scene.width)))
            for left in starts(scene.width):
                queue.start_async(np.ascontiguousarray(row[None, :, :, left : left + WINDOW_PX]))
    queue.wait_all()


if __name__ == "__main__":
    main(*sys.argv[1:])
