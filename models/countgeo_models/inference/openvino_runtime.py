"""Running a model file's graphs on a CPU, with OpenVINO."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from countgeo_models.inference.runtime import Array, Blocks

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


@dataclass
class OpenVinoRuntime:
    """It compiles each stage on first use. Only one thread at a time may use it."""

    graphs: dict[str, bytes]
    precision: str
    """That of the trunk. PET would gain little by half precision."""
    points: bool
    threads: int | None
    usual_side_px: int
    """The trunk is compiled once more for squares of this side, which saves copying."""
    _requests: dict[object, Any] = field(default_factory=dict)

    def trunk(
        self, pixels: Sequence[Array], valid: Sequence[Array]
    ) -> tuple[Array, Sequence[Array]]:
        is_alone, tiles = len(pixels) == 1, []
        for values, mask in zip(pixels, valid, strict=True):
            inputs = [values[None], mask[None].view(np.uint8)]
            tiles.append(_infer(self._request("trunk", inputs), inputs, copy=not is_alone))
        cells, *features = tiles[0] if is_alone else map(np.concatenate, zip(*tiles, strict=True))
        return cells.copy(), features

    def batch_size(self, stage: str, blocks: int) -> int:
        return int(self._request(stage).get_input_tensor(0).shape[0])

    def pet(self, stage: str, features: Sequence[Array], blocks: Blocks) -> list[Array]:
        return _infer(self._request(stage), [level[blocks] for level in features], copy=True)

    def close(self) -> None:
        self._requests.clear()

    def _request(self, stage: str, inputs: Sequence[Array] = ()) -> Any:
        """`inputs` are given where their types and shapes can vary."""
        types = tuple(values.dtype for values in inputs)
        is_usual = bool(inputs) and set(inputs[0].shape[2:]) == {self.usual_side_px}
        if (key := (stage, types, is_usual)) not in self._requests:
            graph = _core().read_model(self.graphs[stage])
            if is_usual:
                graph.reshape({index: values.shape for index, values in enumerate(inputs)})
            if not self.points:
                graph = openvino.Model(graph.get_results()[:1], graph.get_parameters())
            converting = openvino.preprocess.PrePostProcessor(graph)
            for index, dtype in enumerate(types):
                converting.input(index).tensor().set_element_type(openvino.Type(dtype))
            compiled = _core().compile_model(converting.build(), "CPU", self._settings(stage))
            self._requests[key] = compiled.create_infer_request()
        return self._requests[key]

    def _settings(self, stage: str) -> dict[str, object]:
        is_half = stage == "trunk" and self.precision == "bf16"
        return {
            "INFERENCE_PRECISION_HINT": "bf16" if is_half else "f32",
            "INFERENCE_NUM_THREADS": self.threads or 0,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }


def _infer(request: Any, inputs: Sequence[Array], copy: bool) -> list[Array]:
    """Without `copy`, the outputs are overwritten by the request's next run."""
    shared = [np.require(values, requirements=["C", "W"]) for values in inputs]
    for index, values in enumerate(shared):  # OpenVINO does not keep these alive.
        request.set_input_tensor(index, openvino.Tensor(values, shared_memory=True))
    return list(request.infer(share_outputs=not copy).values())
