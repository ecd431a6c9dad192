"""Running a network's stages with torch, on a GPU or a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from countgeo_models.inference.runtime import Array, Blocks
from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.network import Network
from countgeo_models.network.stages import stages_of

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_QUERIES = 2**12
_GPU_QUERIES = (2**13, 2**15, 2**17)
"""The sizes of a pass of PET. Attention kernels take at most 65,535 windows."""


@contextmanager
def reporting_gpu_memory() -> Iterator[None]:
    """Raise Python's own error in place of torch's, so that callers need not know of torch."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError(
            "The GPU ran out of memory. Stop other work on it, or pass --device cpu."
        ) from None


class TorchRuntime:
    """Threads may share it."""

    @reporting_gpu_memory()
    def __init__(self, network: Network, device: str, precision: str, threads: int | None) -> None:
        self._device, self._stages = torch.device(device), stages_of(network)
        self._threads, self._threads_before = threads, torch.get_num_threads()
        self._block_px = network.pet.size.block_px if network.pet else 0
        folded = self._stages["trunk"].get_submodule("network")
        folded.to(self._device).to(memory_format=torch.channels_last)
        for name, part in folded.named_children():  # The scaling of pixel values stays in fp32.
            # On a CPU, PET's attention and norms are slower in half precision.
            if not (name == "pet" and device == "cpu"):
                part.to(_DTYPES[precision])
        if device != "cpu" and precision == "fp32":
            # TF32 keeps ten bits, so little that results would depend on the tile size.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False

    @reporting_gpu_memory()
    @torch.inference_mode()
    def trunk(
        self, pixels: Sequence[Array], valid: Sequence[Array]
    ) -> tuple[Array, Sequence[Tensor]]:
        if self._threads:
            torch.set_num_threads(self._threads)
        mask = None if all(each.all() for each in valid) else self._send(valid)
        cells, *features = self._stages["trunk"](self._send(pixels), mask)
        return cells.cpu().numpy(), features

    def batch_size(self, stage: str, blocks: int) -> int:
        """A GPU gets one of a few sizes, so that it seldom has to choose kernels or allocate."""
        per_block = (self._block_px // CELL_PX) ** 2 * (4 if stage == "dense" else 1)
        if self._device.type == "cpu":
            return min(max(_CPU_QUERIES // per_block, 1), blocks)
        sizes = [max(queries // per_block, 1) for queries in _GPU_QUERIES]
        return next((size for size in sizes if size >= blocks), sizes[-1])

    @reporting_gpu_memory()
    @torch.inference_mode()
    def pet(self, stage: str, features: Sequence[Tensor], blocks: Blocks) -> list[Array]:
        outputs = self._stages[stage](*(level[blocks] for level in features))
        return [values.cpu().numpy() for values in outputs]

    def close(self) -> None:
        torch.set_num_threads(self._threads_before)

    def _send(self, arrays: Sequence[Array]) -> Tensor:
        """Copy to the device in the stored type: bytes move four times as fast as floats."""
        if self._device.type == "cpu":
            return torch.from_numpy(arrays[0][None] if len(arrays) == 1 else np.stack(arrays))
        dtype = torch.from_numpy(np.empty(0, np.result_type(*arrays))).dtype
        pinned = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=True)
        np.stack(arrays, out=pinned.numpy())
        return pinned.to(self._device, non_blocking=True)
