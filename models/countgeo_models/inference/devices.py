"""Choosing a device and a precision for the machine that this runs on.

torch takes seconds to import, so it is asked only where there is a GPU's driver.
"""

import ctypes
import re
import sys
import warnings
from dataclasses import dataclass

from countgeo_models.errors import ModelError

PRECISIONS = ("fp32", "bf16", "fp16")
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@dataclass(frozen=True)
class Device:
    name: str
    """As torch names it: `cpu`, `cuda` or `cuda:N`."""
    description: str
    """What it is and, for `auto`, why it was chosen."""

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"


def gpu_count(name: str) -> int:
    """How many GPUs `auto`, `cpu`, `cuda` or `cuda:N` can choose from. None of them is opened."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", name):
        raise ModelError(f"There is no device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if name == "cpu" or (name == "auto" and not _has_driver()):
        return 0
    import torch

    count = torch.cuda.device_count()
    if name != "auto" and int(name.partition(":")[2] or 0) >= count:
        raise ModelError(
            f"--device {name} was asked for, and torch sees {count} GPUs. Pass --device cpu."
        )
    return count


def choose_device(name: str) -> Device:
    """Try the GPU that `name` means. If it does not work, `auto` takes the CPU."""
    if not gpu_count(name):
        reason = "torch sees no GPU" if _has_driver() else "there is no NVIDIA driver"
        return Device("cpu", "the CPU" if name == "cpu" else f"the CPU, since {reason}")
    gpu = "cuda" if name == "auto" else name
    try:
        return Device(gpu, _open_gpu(gpu))
    except Exception as error:  # The errors of CUDA's start-up share no other base class.
        cause = str(error).partition("\n")[0].rstrip(". ")
        if name == "auto":
            return Device("cpu", f"the CPU, since the GPU does not work ({cause})")
        raise ModelError(f"--device {name} does not work ({cause}). Pass --device cpu.") from None


def choose_precision(name: str, device: Device, has_graphs: bool = False) -> str:
    """`name` where the device has instructions for it, and else fp32, which is then faster.

    A CPU runs a model that `has_graphs` in bf16 only on request, as its accuracy is unmeasured.
    """
    if name not in ("auto", *PRECISIONS):
        raise ModelError(f"There is no precision {name!r}. Choose auto, {', '.join(PRECISIONS)}.")
    if device.is_gpu:
        import torch

        major = torch.cuda.get_device_capability(device.name)[0]
        halves = ["fp16"] * (major >= 7) + ["bf16"] * (major >= 8)
    else:
        halves = ["bf16"] * (_cpu_has_bf16() and not (has_graphs and name == "auto"))
    return next((half for half in halves if name in ("auto", half)), "fp32")


def computes_bf16(device: object) -> bool:
    """Whether a torch device has bf16 instructions."""
    return choose_precision("bf16", Device(str(device), "")) == "bf16"


def _has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def _open_gpu(name: str) -> str:
    """Run a kernel, as a build of torch can see a GPU that it cannot use. Returns its model."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # The error says the same.
        torch.ones(1, device=name).add(1).item()
    # cuDNN builds an attention plan for each new batch size, and PET's changes all the time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return str(torch.cuda.get_device_name(name))


def _cpu_has_bf16() -> bool:
    from countgeo_models.inference.openvino_runtime import cpu_capabilities

    # WINOGRAD comes with AVX-512. Some CPUs without that report BF16, and can only convert it.
    return {"BF16", "WINOGRAD"} <= set(cpu_capabilities())
