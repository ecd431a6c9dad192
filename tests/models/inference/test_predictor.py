import numpy as np
import pytest
import torch

from countgeo_models.errors import ModelError
from countgeo_models.inference.devices import choose_device, choose_precision
from countgeo_models.inference.predictor import Predictor
from tests.support import noise, random_model

CPU = torch.device("cpu")
TILES = [noise(192, 192, seed=seed) for seed in range(4)], [np.ones((192, 192), bool)] * 4
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def totals(device, precision):
    predictions = Predictor(random_model(), device, precision)(*TILES)
    assert {p.cells.dtype for p in predictions} == {np.dtype("float32")}
    return [p.cells.sum() for p in predictions], sum(len(p.points) for p in predictions)


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "bf16", 0.03),
        pytest.param("cuda", "fp32", 1e-4, marks=needs_cuda),
        pytest.param("cuda", "fp16", 0.01, marks=needs_cuda),
    ],
)
def test_other_precisions_and_devices_agree_with_the_cpu(device, precision, tolerance):
    counts, points = totals(CPU, "fp32")
    other_counts, other_points = totals(torch.device(device), precision)
    assert other_counts == pytest.approx(counts, rel=tolerance)
    assert other_points == pytest.approx(points, rel=0.05)


def test_the_model_itself_is_left_as_it_was():
    model = random_model()
    before = model.to_bytes()
    Predictor(model, CPU, "bf16")(*TILES)
    assert sorted(model.to_bytes()) == sorted(before)


def test_without_points_the_counts_are_the_same():
    both, alone = (
        Predictor(random_model(), CPU, "fp32", points)(*TILES)[0] for points in (True, False)
    )
    assert np.array_equal(both.cells, alone.cells)
    assert len(both.points) > len(alone.points) == 0


def test_a_batch_is_halved_when_memory_runs_out():
    predictor = Predictor(random_model(), CPU, "fp32")
    expected = [p.cells.sum() for p in predictor(*TILES)]

    def room_for_one(module, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError

    predictor._network.register_forward_pre_hook(room_for_one)
    assert [p.cells.sum() for p in predictor(*TILES)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("capabilities", "precision"),
    [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16"), ({"amx_bf16": True}, "bf16")],
)
def test_half_precision_is_chosen_only_where_the_cpu_has_it(monkeypatch, capabilities, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert choose_precision("auto", CPU) == precision


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(ModelError, match=name):
        choose_device(name)


def test_pet_looks_only_at_blocks_where_the_count_map_shows_something():
    predictor = Predictor(random_model(), CPU, "fp32")
    everywhere = predictor(*TILES)
    shown = torch.tensor([[0.0, 1], [1, 0]]).repeat_interleave(8, 0).repeat_interleave(8, 1)
    predictor._network.gsp.register_forward_hook(
        lambda head, features, cells: shown.expand_as(cells)
    )
    for whole, gated in zip(everywhere, predictor(*TILES), strict=True):
        across, down = (whole.anchors // 64).T
        assert 0 < len(gated.points) < len(whole.points)
        assert gated.points == pytest.approx(whole.points[across != down], abs=1e-3)


def test_ground_with_nothing_on_it_has_no_points():
    predictor = Predictor(random_model(), CPU, "fp32")
    predictor._network.gsp.register_forward_hook(lambda head, features, cells: cells * 0)
    assert [len(p.points) + p.split.sum() for p in predictor(*TILES)] == [0] * 4
