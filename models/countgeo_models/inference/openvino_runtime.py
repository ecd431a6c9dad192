"""Running a model file's graphs on a CPU, with OpenVINO."""

import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from countgeo_models.inference.runtime import Array

# OpenVINO's model converter sends telemetry as soon as it is imported. OpenVINO does without the
# converter where importing it fails, as it does while this entry is None.
_CONVERTER = "openvino.tools.ovc"
sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
import openvino  # noqa: E402

if sys.modules[_CONVERTER] is None:
    del sys.modules[_CONVERTER]


@cache
def _core() -> Any:
    return openvino.Core()


@cache
def cpu_capabilities() -> list[str]:
    return list(_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"))


class OpenVinoRuntime:
    """Each thread compiles the stages that it uses, so that none waits for another."""

    def __init__(
        self,
        graphs: dict[str, bytes],
        precision: str,
        points: bool,
        threads: int | None,
        usual_side_px: int,
    ) -> None:
        """The trunk is compiled once more for squares of the usual side, which saves copying."""
        self._graphs, self._points, self._usual_side_px = graphs, points, usual_side_px
        self._settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": threads or 0,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        self._local = threading.local()

    def trunk(
        self, pixels: Sequence[Array], valid: Sequence[Array]
    ) -> tuple[Array, Sequence[Array]]:
        is_alone = len(pixels) == 1
        tiles = [
            self._run("trunk", [values[None], mask[None].view(np.uint8)], copy=not is_alone)
            for values, mask in zip(pixels, valid, strict=True)
        ]
        cells, *features = tiles[0] if is_alone else map(np.concatenate, zip(*tiles, strict=True))
        return cells.copy(), features

    def batch_size(self, stage: str, blocks: int) -> int:
        return int(self._request(stage).get_input_tensor(0).shape[0])

    def pet(self, stage: str, features: Sequence[Array]) -> list[Array]:
        return self._run(stage, features, copy=True)

    def close(self) -> None:
        self._local = threading.local()

    def _run(self, stage: str, inputs: Sequence[Array], copy: bool) -> list[Array]:
        request = self._request(stage, inputs if stage == "trunk" else ())
        for index, values in enumerate(inputs):
            shared = np.require(values, requirements=["C", "W"])
            request.set_input_tensor(index, openvino.Tensor(shared, shared_memory=True))
        return list(request.infer(share_outputs=not copy).values())

    def _request(self, stage: str, inputs: Sequence[Array] = ()) -> Any:
        """`inputs` are given where their types and shapes can vary."""
        requests, types = vars(self._local), [values.dtype for values in inputs]
        is_usual = bool(inputs) and set(inputs[0].shape[2:]) == {self._usual_side_px}
        if (key := repr((stage, types, is_usual))) not in requests:
            graph = _core().read_model(self._graphs[stage])
            if is_usual:
                graph.reshape({index: values.shape for index, values in enumerate(inputs)})
            if not self._points:
                graph = openvino.Model(graph.get_results()[:1], graph.get_parameters())
            converting = openvino.preprocess.PrePostProcessor(graph)
            for index, dtype in enumerate(types):
                converting.input(index).tensor().set_element_type(openvino.Type(dtype))
            compiled = _core().compile_model(converting.build(), "CPU", self._settings)
            requests[key] = compiled.create_infer_request()
        return requests[key]
