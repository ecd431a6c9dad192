"""ImageNet weights for the torchvision trunks."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from countgeo_models.errors import ModelError


def load_pretrained(source: str) -> dict[str, Tensor]:
    """Read weights from a local file, or from the Hugging Face Hub repository of that name."""
    from huggingface_hub import hf_hub_download

    try:
        if not Path(source).is_file():
            source = hf_hub_download(source, "model.safetensors")
        if source.endswith(".safetensors"):
            return load_file(source)
        return dict(torch.load(source, map_location="cpu", weights_only=True))
    except Exception as error:  # The Hub client and the two loaders share no base class.
        raise ModelError(
            f"Cannot load the pretrained weights {source!r}: {error}\n"
            "They need a connection to the Hugging Face Hub, once. Without one, pass --recipe "
            "compact, or set a recipe's `pretrained` to a .safetensors or .pth file."
        ) from error
