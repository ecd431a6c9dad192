import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from countgeo_models.network.architecture import Architecture
from countgeo_models.network.gsp import dots_per_cell, window_loss
from countgeo_models.network.network import Network
from countgeo_models.training.augment import Augmentation, Augmenter, Batch
from countgeo_models.training.degrade import Degrader
from countgeo_models.training.muon import Muon
from countgeo_models.training.objective import batch_loss, build_optimisers

COLOURS = torch.full((3, 1, 1), 100.0), torch.full((3, 1, 1), 50.0)
CLEAN = {"clip_share": 0, "haze_share": 0, "jpeg_share": 0}
DOTS = st.lists(st.tuples(st.floats(0, 63.9), st.floats(0, 31.9)), max_size=20)


@pytest.fixture(scope="module")
def network():
    return Network(Architecture(), [100] * 3, [50] * 3)


@given(DOTS)
def test_every_dot_weighs_one_wherever_it_lies(dots):
    dots, known = torch.tensor(dots).view(-1, 2), torch.zeros(1, 4, 8)
    known[0, *(dots // 8).long().flip(1).T] = 0.5  # All but the dots' own cells are no-data.
    for weights in (torch.ones_like(known), known):
        cells = dots_per_cell([dots], weights)
        assert cells.sum().item() == pytest.approx(len(dots), abs=1e-4)
        assert not cells[weights == 0].any()


def test_the_count_loss_is_least_at_the_mean_of_sparse_objects():
    dots = torch.zeros(10, 8, 8)
    dots[0] = 0.5  # Nine patches in ten are empty, so the median is zero.
    levels = [0.001, 0.025, 0.05, 0.1]
    losses = [window_loss(torch.full_like(dots, level), dots, [16, 64], False) for level in levels]
    assert levels[torch.stack(losses).argmin()] == 0.05


@pytest.mark.parametrize(("size", "known"), [(1, 1.0), (3, 1.0), (2, 0.0)])
def test_empty_or_unknown_patches_and_a_batch_of_one_give_finite_gradients(network, size, known):
    valid = torch.full((size, 64, 64), bool(known))
    dots = [torch.empty(0, 2)] * size
    batch = Batch(
        torch.rand(size, 3, 64, 64) * 255, valid, torch.full((size, 8, 8), known), dots, None
    )
    network.zero_grad()
    batch_loss(network, batch, [16, 64]).backward()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)


def test_a_trunk_in_bf16_gives_nearly_the_same_loss(network):
    valid, known = torch.ones(2, 64, 64, dtype=torch.bool), torch.ones(2, 8, 8)
    pixels = torch.rand(2, 3, 64, 64, generator=torch.manual_seed(0)) * 255
    dots = [torch.tensor([[20.0, 30.0]])] * 2
    full, half = (
        batch_loss(network, Batch(pixels, valid, known, dots, None), [16], b) for b in (False, True)
    )
    assert half.dtype == torch.float32
    assert 0 < abs(half / full - 1) < 0.02


def test_unknown_ground_teaches_the_count_map_nothing():
    network = Network(Architecture(pet=None), [100] * 3, [50] * 3).eval()
    known = torch.ones(1, 8, 32)
    known[:, :, 8:] = 0
    pixels = (torch.rand(1, 3, 64, 256) * 255).requires_grad_()
    batch = Batch(pixels, torch.ones(1, 64, 256, dtype=torch.bool), known, [torch.ones(1, 2)], None)
    batch_loss(network, batch, [16]).backward()
    assert pixels.grad[..., :64].any()
    assert not pixels.grad[..., 64 + network.halo_px :].any()


@settings(max_examples=20)
@given(seed=st.integers(0, 1000), turns=st.sampled_from(["any", "upright"]))
def test_dots_stay_on_their_objects_through_augmentation(seed, turns):
    augment = Augmenter(
        torch.manual_seed(seed),
        *COLOURS,
        Augmentation(turns, 0.3, colour_jitter=0, blank_share=0.3, **CLEAN | {"clip_share": 0.3}),
    )
    side, dot = augment.crop_px(64), torch.tensor([[13.0, -6.0]])
    crops = torch.zeros(4, 5, side, side)
    crops[:, 3:] = 1
    col, row = (dot[0] + side // 2).int()
    crops[:, :3, row - 3 : row + 3, col - 3 : col + 3] = 77
    batch = augment(crops, [dot] * 4, None, 64)
    for pixels, valid, dots in zip(batch.pixels, batch.valid, batch.dots, strict=True):
        shown = ((pixels[0] - 77).abs() < 1e-2) & valid
        assert all(shown[row, col] for col, row in dots.long())
        assert len(dots) or shown.sum() < 30


def test_upright_patches_are_only_mirrored_and_tilted():
    augment = Augmenter(torch.manual_seed(0), *COLOURS, Augmentation("upright", 0, 0, 0, **CLEAN))
    batch = augment(torch.ones(64, 5, 92, 92), [torch.tensor([[3.0, -20]])] * 64, None, 64)
    assert {(35, 12), (29, 12)} < {tuple(dots[0].tolist()) for dots in batch.dots}
    assert torch.cat(batch.dots)[:, 1].max() < 17


@pytest.mark.parametrize("bands", [1, 3, 4])
@pytest.mark.parametrize("unit", [1 / 255, 1, 256])
def test_jpeg_and_haze_suit_any_range_of_values(bands, unit):
    clear = unit * (100 + 50 * torch.randn(bands, 64, 64, generator=torch.manual_seed(0)))
    colours = (torch.full((bands, 1, 1), value * unit) for value in (100.0, 50.0))
    degrader, jpeg, hazy = Degrader(torch.manual_seed(0), *colours), clear.clone(), clear.clone()
    degrader.compress(jpeg)
    degrader.haze(hazy)
    assert abs(jpeg.mean() / clear.mean() - 1) < 0.01
    assert 0.01 < (jpeg - clear)[:3].std() / clear.std() < 1
    assert torch.equal(jpeg[3:], clear[3:])
    assert hazy.mean() > clear.mean()
    assert hazy.std() < clear.std()


def test_a_shadow_darkens_a_part_of_a_patch_and_moves_no_dot():
    augment = Augmenter(
        torch.manual_seed(0), *COLOURS, Augmentation("upright", 0, 0, 0, shade_share=1, **CLEAN)
    )
    batch = augment(torch.full((16, 5, 92, 92), 100.0), [torch.zeros(1, 2)] * 16, None, 64)
    assert 20 < batch.pixels.min() < 50
    assert 0.2 < (batch.pixels < 95).float().mean() < 0.8
    assert torch.cat(batch.dots).tolist() == [[32, 32]] * 16


def test_every_weight_has_one_optimiser(network):
    optimisers = build_optimisers(network, True, 1e-3, 1, 0)
    held = [id(p) for o in optimisers for group in o.param_groups for p in group["params"]]
    assert sorted(held) == sorted(map(id, network.parameters()))


def test_muon_steps_alike_along_strong_and_weak_directions():
    weight = torch.zeros(16, 16, requires_grad=True)
    weight.grad = torch.diag(torch.logspace(-1, 0, 16))
    Muon([weight], lr=1, weight_decay=0).step()
    steps = -weight.detach().diag()
    assert 0 < steps.max() < 2 * steps.min()
