import re

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from countgeo.training.recipe import BUILT_IN, load_recipe
from countgeo_models.errors import ModelError
from countgeo_models.network.architecture import Architecture, PetSize, TrunkSize
from countgeo_models.network.network import Network
from countgeo_models.network.pretrained import load_pretrained
from countgeo_models.network.stages import folded
from countgeo_models.network.trunks import build_trunk
from tests.support import noise, random_model

TRUNKS = [
    TrunkSize(),
    TrunkSize(depth=5, fine_depth=2),
    TrunkSize(stem_width=8, context_depth=2, depth=2),
    TrunkSize(context_depth=1, depth=1),
    TrunkSize("resnet18"),
    TrunkSize("vgg16_bn"),
    TrunkSize("vgg16", pyramid=False),
]


@pytest.mark.parametrize("trunk", TRUNKS, ids=lambda t: f"{t.name}-{t.depth}")
def test_the_halo_holds_all_that_the_trunk_sees(trunk):
    network = Network(Architecture(trunk, pet=None), [128] * 3, [64] * 3).eval()
    halo = network.halo_px
    wide = torch.from_numpy(noise(2 * halo + 64, 2 * halo + 64)).float()[None].requires_grad_()
    features = network(wide, None, halo + 16)
    (features.coarse.square().sum() + features.fine.square().sum()).backward()
    seen = wide.grad[0].abs().sum(0) > 0
    assert seen[16:-16, 16:-16].sum() == seen.sum() > 32**2


@pytest.mark.parametrize("trunk", [TrunkSize(), TrunkSize("resnet18")], ids=lambda t: t.name)
def test_folding_changes_nothing_and_leaves_no_batch_norm(trunk):
    network = random_model(Architecture(trunk)).network
    pixels, fast = torch.from_numpy(noise(64, 64))[None], folded(network)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in fast.modules())
    torch.testing.assert_close(fast(pixels, None), network(pixels, None), atol=1e-3, rtol=1e-3)


@settings(max_examples=8)
@given(bands=st.integers(1, 12))
def test_any_number_of_bands_gives_a_non_negative_count_map(bands):
    network = Network(Architecture(), [128] * bands, [64] * bands)
    cells = network.gsp(network(torch.from_numpy(noise(64, 128, bands))[None], None).coarse)
    assert cells.shape == (1, 8, 16)
    assert (cells >= 0).all()


def test_each_band_is_scaled_by_its_own_mean_and_spread():
    plain, shifted = (random_model().network for _ in range(2))
    gain, offset = torch.tensor([[1.0, 2, 4], [10, -20, 30]])[:, :, None, None]
    shifted.mean, shifted.spread = plain.mean * gain + offset, plain.spread * gain
    pixels = torch.from_numpy(noise(64, 64))[None]
    torch.testing.assert_close(shifted(pixels * gain + offset, None), plain(pixels, None))


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [({"width": 30}, "multiple"), ({"region": (3, 4)}, "even"), ({"region": (62, 64)}, "divide")],
)
def test_impossible_sizes_are_refused(sizes, cause):
    with pytest.raises(ModelError, match=cause):
        PetSize(**sizes)


class TestPretrainedWeights:
    @pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
    def test_a_local_file_gives_torchvisions_features(self, tmp_path, suffix):
        resnet, path = torchvision.models.resnet18().eval(), tmp_path / f"weights{suffix}"
        (torch.save if suffix == ".pth" else save_file)(resnet.state_dict(), path)
        trunk = build_trunk(TrunkSize("resnet18"), 3, load_pretrained(str(path))).eval()
        x = torch.randn(1, 3, 64, 64)
        expected = resnet.layer1(resnet.maxpool(resnet.relu(resnet.bn1(resnet.conv1(x)))))
        torch.testing.assert_close(trunk(x).fine, expected)

    def test_a_missing_file_is_not_taken_for_a_name_on_the_hub(self, tmp_path):
        with pytest.raises(ModelError, match=r"Cannot read .*absent\.pth"):
            load_pretrained(str(tmp_path / "absent.pth"))

    def test_other_band_counts_keep_the_response_to_grey(self):
        weights, grey = torchvision.models.resnet18().state_dict(), torch.randn(1, 1, 32, 32)
        one, three, five = (
            build_trunk(TrunkSize("resnet18"), n, weights).eval()(grey.repeat(1, n, 1, 1)).fine
            for n in (1, 3, 5)
        )
        torch.testing.assert_close(one, three, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(five, three, atol=1e-4, rtol=1e-4)

    def test_another_architectures_are_refused(self):
        with pytest.raises(ModelError, match="not those of a resnet34"):
            build_trunk(TrunkSize("resnet34"), 3, torchvision.models.resnet18().state_dict())


@pytest.mark.parametrize(("recipe", "millions"), [("gsp-paper", 14.7), ("pet-paper", 20.3)])
def test_the_papers_recipes_have_their_size(recipe, millions):
    network = Network(load_recipe(recipe).usual.architecture, [0] * 3, [1] * 3)
    weights = sum(np.prod(p.shape) for p in network.parameters())
    assert weights / 1e6 == pytest.approx(millions, rel=0.05)


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILT_IN.glob("*.toml")))
def test_built_in_recipes_download_a_fixed_revision(name, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, revision: asked.append(revision) or ""
    )
    variants = load_recipe(name)
    sources = {recipe.training.pretrained for recipe in (variants.usual, variants.reduced)} - {""}
    for source in sources:
        with pytest.raises(ModelError, match="Cannot read"):
            load_pretrained(source)
    assert len(asked) == len(sources) == (name != "compact")
    assert all(re.fullmatch("[0-9a-f]{40}", revision) for revision in asked)
