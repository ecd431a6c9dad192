"""A network's stages as ONNX graphs, which a CPU can run without torch."""

import io
import warnings

import torch
from torch import Tensor, nn

from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.network import Network
from countgeo_models.network.stages import stages_of

_OPSET = 17
_QUERIES_AT_ONCE = 4096
"""So few that a pass of PET stays in the CPU's cache."""


def export(network: Network) -> dict[str, bytes]:
    """The trunk's graph takes one tile of any size, and PET's take a fixed number of blocks.

    DINOv2 gives none: its matrix products are as fast in torch.
    """
    if network.trunk.window_px:
        return {}
    stages = {name: stage.cpu() for name, stage in stages_of(network).items()}
    side = network.block_px + 2 * network.halo_px
    tile = torch.zeros(1, len(network.mean), side, side), torch.ones(1, side, side)
    sides = {"pixels": {2: "rows", 3: "cols"}, "valid": {1: "rows", 2: "cols"}}
    graphs = {"trunk": _graph(stages.pop("trunk"), tile, sides)}
    for name, stage in stages.items():
        assert network.pet
        cells = network.pet.size.block_px // CELL_PX
        shapes = [(cells, cells, network.trunk.width)]
        if name == "dense":
            shapes.append((2 * cells, 2 * cells, network.trunk.fine_width))
        blocks = max(_QUERIES_AT_ONCE // shapes[-1][0] ** 2, 1)
        graphs[name] = _graph(stage, tuple(torch.zeros(blocks, *shape) for shape in shapes), {})
    return graphs


def _graph(
    stage: nn.Module, inputs: tuple[Tensor, ...], free_axes: dict[str, dict[int, str]]
) -> bytes:
    # This is torch's older exporter, which traces. The newer one takes ten times as long.
    with io.BytesIO() as file, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            stage,
            inputs,
            file,  # type: ignore[arg-type]
            input_names=list(free_axes),
            dynamic_axes=free_axes,
            opset_version=_OPSET,
            dynamo=False,
        )
        return file.getvalue()
