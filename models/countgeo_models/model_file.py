"""The model file: one .safetensors, read without pickle and without a network."""

import json
import struct
from dataclasses import dataclass

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from countgeo_models.card import Card
from countgeo_models.errors import ModelError
from countgeo_models.network.network import Network

FORMAT_VERSION = 2
_READABLE_VERSIONS = ("1", "2")
"""A card of format 1 lacks some settings, and their defaults count as that format did."""
MAX_BYTES = 2**31


@dataclass(frozen=True)
class Model:
    card: Card
    network: Network

    def to_bytes(self) -> bytes:
        weights = {name: t.cpu().contiguous() for name, t in self.network.state_dict().items()}
        card = msgspec.json.encode(self.card).decode()
        return save(weights, {"countgeo_format": str(FORMAT_VERSION), "card": card})

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The model") -> "Model":
        try:
            weights = load(data)
        except SafetensorError as error:
            raise ModelError(
                f"{name} is not a model file, or is cut short ({error}). Copy it again, or make "
                "one with countgeo train."
            ) from None
        # safetensors gives metadata only for a path. Its header is a length and then JSON.
        metadata = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]]).get("__metadata__")
        version = (metadata or {}).get("countgeo_format")
        if version is None:
            raise ModelError(f"{name} is not a countgeo model. Make one with countgeo train.")
        if version not in _READABLE_VERSIONS:
            raise ModelError(
                f"{name} has format {version}, and this countgeo reads up to {FORMAT_VERSION}. "
                "Upgrade countgeo."
            )
        try:
            card = msgspec.json.decode(metadata["card"], type=Card)
            if card.architecture.min_weight_count > len(data):  # Building it could exhaust memory.
                raise ValueError("it has far fewer weights than its card describes")
            network = Network(card.architecture, card.imagery.mean, card.imagery.spread)
            network.load_state_dict(weights)
        except (KeyError, ValueError, msgspec.DecodeError, RuntimeError) as error:
            raise ModelError(f"{name} is damaged ({str(error)[:200]}). Copy it again.") from None
        if not all(torch.isfinite(tensor).all() for tensor in weights.values()):
            raise ModelError(f"{name} has weights that are not numbers. Train it again.")
        return cls(card, network.eval())
