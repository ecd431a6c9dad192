"""Choosing a device and a precision for the machine that this runs on."""

import torch

from countgeo_models.errors import ModelError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    gpus = torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if gpus and torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index or "0").isdigit()):
        raise ModelError(f"There is no device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= gpus:
        raise ModelError(
            f"--device {name} was asked for, and torch sees {gpus} GPUs. Pass --device cpu."
        )
    return torch.device(name)


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve `auto` to half precision where the hardware supports it, and else to fp32."""
    if name in DTYPES:
        return name
    if name != "auto":
        raise ModelError(f"There is no precision {name!r}. Choose auto, {', '.join(DTYPES)}.")
    if device.type == "cuda":
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    return "bf16" if computes_bf16(device) else "fp32"


def computes_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16 instructions. Elsewhere torch emulates them, slowly."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16") or has.get("amx_bf16"))
