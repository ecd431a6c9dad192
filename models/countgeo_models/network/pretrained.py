"""ImageNet weights for the torchvision trunks."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from countgeo_models.errors import ModelError

Weights = dict[str, Tensor]


def load_pretrained(source: str) -> Weights:
    """Read weights from a file, or from a Hugging Face Hub repository: NAME or NAME@REVISION."""
    path = source if Path(source).suffix in (".safetensors", ".pth", ".pt") else _fetched(source)
    try:
        if path.endswith(".safetensors"):
            return load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # The two loaders' errors share no base class.
        raise ModelError(f"Cannot read the pretrained weights in {path}: {error}") from error


def _fetched(source: str) -> str:
    from huggingface_hub import hf_hub_download

    name, _, revision = source.partition("@")
    try:
        return hf_hub_download(name, "model.safetensors", revision=revision or None)
    except Exception as error:  # The Hub's client and its HTTP library raise unrelated types.
        raise ModelError(
            f"Cannot download the pretrained weights {name}: {error}\n"
            f"With no connection, copy https://huggingface.co/{name}/resolve/"
            f"{revision or 'main'}/model.safetensors here, and name that file as `pretrained` in a "
            "recipe. Or pass --recipe compact, a smaller network that needs no weights."
        ) from error
