import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, save

from countgeo_models.errors import ModelError
from countgeo_models.model_file import SavedModel
from countgeo_models.network.architecture import Architecture, TrunkSize
from tests.support import noise, random_model, save_model


@pytest.mark.parametrize(
    "architecture",
    [Architecture(), Architecture(pet=None), Architecture(TrunkSize("resnet18"), gsp=None)],
)
def test_a_model_comes_back_whole(architecture):
    model = random_model(architecture, bands=4)
    loaded = SavedModel.from_bytes(model.to_bytes())
    pixels = torch.from_numpy(noise(64, 64, 4))[None]
    assert loaded.card == model.card
    assert torch.equal(loaded.network(pixels, None).coarse, model.network(pixels, None).coarse)


@pytest.fixture
def parts(tmp_path):
    """A good file's weights and metadata."""
    path = save_model(tmp_path / "m.safetensors", random_model())
    with safe_open(path, "pt") as file:
        return load(path.read_bytes()), file.metadata()


def test_the_metadata_is_plain_json(parts):
    assert parts[1]["countgeo_format"] == "2"
    assert json.loads(parts[1]["card"])["imagery"]["pixel_size"] == 0.5


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda weights, meta: b"", "not a model file"),
        (lambda weights, meta: save(weights, meta)[:-100], "cut short"),
        (lambda weights, meta: save(weights), "not a countgeo model"),
        (lambda weights, meta: save(weights, meta | {"countgeo_format": "3"}), "Upgrade"),
        (lambda weights, meta: save(weights, meta | {"card": "{}"}), "damaged"),
        (
            lambda weights, meta: save({k: v for k, v in weights.items() if "gsp" not in k}, meta),
            "damaged",
        ),
        (
            lambda weights, meta: save({k: v * torch.nan for k, v in weights.items()}, meta),
            "not numbers",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(parts, spoil, cause):
    with pytest.raises(ModelError, match=f"m.safetensors.*{cause}"):
        SavedModel.from_bytes(spoil(*parts), "m.safetensors")


def test_graphs_are_not_used_once_the_weights_have_been_edited(parts):
    weights, metadata = parts
    assert set(SavedModel.from_bytes(save(weights, metadata)).graphs) == {
        "trunk",
        "sparse",
        "dense",
    }
    weights["gsp.linear.bias"] += 1
    assert not SavedModel.from_bytes(save(weights, metadata)).graphs


def test_a_card_that_claims_a_huge_network_is_refused_before_it_is_built(parts):
    weights, metadata = parts
    card = json.loads(metadata["card"])
    card["architecture"]["trunk"] |= {"width": 4096, "depth": 64}
    with pytest.raises(ModelError, match="damaged"):
        SavedModel.from_bytes(save(weights, metadata | {"card": json.dumps(card)}))
