"""The model file: one .safetensors, read without pickle and without a connection.

It holds a card, the weights, and the network's ONNX graphs. With those a CPU counts without
torch, which takes seconds to import, so this module imports it only where it must.
"""

import hashlib
import json
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize
from safetensors.numpy import load, save

from countgeo_models.card import Card
from countgeo_models.errors import ModelError

if TYPE_CHECKING:
    from countgeo_models.network.network import Network

FORMAT_VERSION = 2
_READABLE_VERSIONS = ("1", "2")
"""Format 1 has no graphs. Its card lacks some settings, whose defaults count as it did."""
MAX_BYTES = 2**31
_GRAPH = "onnx."
"""The start of the name of each tensor that holds a graph's bytes."""

Tensors = dict[str, NDArray[Any]]


class Margins(NamedTuple):
    """What a tile needs to give the result of one whole pass. `Network` describes each."""

    block_px: int
    halo_px: int
    reach_px: int

    @classmethod
    def of(cls, network: "Network") -> "Margins":
        return cls(network.block_px, network.halo_px, network.reach_px)


@dataclass(frozen=True)
class Model:
    """A model in memory."""

    card: Card
    network: "Network"

    @property
    def margins(self) -> Margins:
        return Margins.of(self.network)

    def to_bytes(self) -> bytes:
        from countgeo_models.network.export import export

        state, graphs = self.network.state_dict(), export(self.network)
        tensors = {name: weight.cpu().contiguous().numpy() for name, weight in state.items()}
        tensors |= {_GRAPH + name: np.frombuffer(graph, np.uint8) for name, graph in graphs.items()}
        metadata = {
            "countgeo_format": str(FORMAT_VERSION),
            "card": msgspec.json.encode(self.card).decode(),
            "margins": json.dumps(self.margins),
        }
        return save(tensors, metadata | {"sha256": _digest(self.card, tensors, metadata)})


@dataclass(frozen=True)
class SavedModel:
    """A model as read from a file."""

    card: Card
    margins: Margins
    graphs: dict[str, bytes] = field(repr=False)
    """By stage. Empty if the file has none, or if its network has been edited since export."""
    weights: Tensors = field(repr=False)

    @cached_property
    def network(self) -> "Network":
        return _network(self.card, self.weights)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The model") -> "SavedModel":
        metadata = _metadata(data, name)
        try:
            card, tensors = msgspec.json.decode(metadata["card"], type=Card), load(data)
            weights = {key: values for key, values in tensors.items() if _GRAPH not in key}
            if card.architecture.min_weight_count > len(data):  # Building it could exhaust memory.
                raise ValueError("it has far fewer weights than its card describes")
            if metadata.get("sha256") == _digest(card, tensors, metadata):
                margins = msgspec.json.decode(metadata["margins"], type=Margins)
                exported = tensors.keys() - weights.keys()
                graphs = {key.removeprefix(_GRAPH): tensors[key].tobytes() for key in exported}
            else:
                margins, graphs = Margins.of(_network(card, weights)), {}
        except (KeyError, ValueError, TypeError, msgspec.DecodeError, RuntimeError) as error:
            raise ModelError(f"{name} is damaged ({str(error)[:200]}). Copy it again.") from None
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise ModelError(f"{name} has weights that are not numbers. Train it again.")
        return cls(card, margins, graphs, weights)


AnyModel = Model | SavedModel


def _metadata(data: bytes, name: str) -> dict[str, str]:
    try:
        deserialize(data)
    except SafetensorError as error:
        raise ModelError(
            f"{name} is not a model file, or is cut short ({error}). Copy it again, or make "
            "one with countgeo train."
        ) from None
    # safetensors gives metadata only for a path. Its header is a length and then JSON.
    header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
    metadata: dict[str, str] = header.get("__metadata__") or {}
    version = metadata.get("countgeo_format")
    if version is None:
        raise ModelError(f"{name} is not a countgeo model. Make one with countgeo train.")
    if version not in _READABLE_VERSIONS:
        raise ModelError(
            f"{name} has format {version}, and this countgeo reads up to {FORMAT_VERSION}. "
            "Upgrade countgeo."
        )
    return metadata


def _digest(card: Card, tensors: Tensors, metadata: dict[str, str]) -> str:
    """A hash of the graphs and the margins, and of all that they were made from."""
    stored = json.loads(metadata["card"])["architecture"]
    described = [stored, card.imagery.mean, card.imagery.spread, metadata.get("margins")]
    digest = hashlib.sha256(json.dumps(described).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].tobytes())
    return digest.hexdigest()


def _network(card: Card, weights: Tensors) -> "Network":
    import torch

    from countgeo_models.network.network import Network

    network = Network(card.architecture, card.imagery.mean, card.imagery.spread)
    network.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return network.eval()
