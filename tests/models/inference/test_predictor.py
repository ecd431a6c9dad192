from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from countgeo_models.card import Calibration
from countgeo_models.inference.openvino_runtime import OpenVinoRuntime
from countgeo_models.inference.predictor import Predictor
from countgeo_models.model_file import SavedModel
from countgeo_models.network.architecture import Architecture, GspSize, PetSize, TrunkSize
from tests.support import noise, random_model

TILES = [noise(192, 192, seed=seed) for seed in range(4)], [np.ones((192, 192), bool)] * 4

ARCHITECTURES = {
    "default": Architecture(),
    "context": Architecture(TrunkSize(stem_width=8, context_depth=1), pet=PetSize(queries="dense")),
    "resnet": Architecture(
        TrunkSize("resnet18"),
        gsp=None,
        pet=PetSize(heads=2, encoder_windows=((4, 8),), region=(2, 4), decoder_layers=2),
    ),
    "counts": Architecture(gsp=GspSize(signed=True), pet=None),
}


def saved(model):
    return SavedModel.from_bytes(model.to_bytes())


def trunk_of(predictor):
    return predictor._idle[0]._stages["trunk"]


def by_anchor(anchors, *columns):
    return np.column_stack([anchors, *columns])[np.lexsort(np.asarray(anchors).T)]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_both_runtimes_give_what_the_network_gives_in_training(name):
    model = random_model(ARCHITECTURES[name])
    network, (block, halo, _) = model.network, model.margins
    pixels = noise(block + 2 * halo, 3 * block + 2 * halo)
    valid = np.ones(pixels.shape[1:], bool)
    valid[halo : halo + 9, halo : halo + 30] = False
    with torch.no_grad():
        features = network(torch.from_numpy(pixels)[None], torch.from_numpy(valid)[None], halo)
        if pet := network.pet:
            encoding = pet.encode(features)
            queries = pet.decode(encoding, encoding.split_logits > 0)
            expected = by_anchor(queries.anchor, queries.point, queries.logit.sigmoid())
        cells = network.gsp(features.coarse)[0].numpy() if network.gsp else 0
    everything = Calibration(threshold=0)
    exported = Predictor(saved(model), "cpu", "fp32", calibration=everything)
    assert isinstance(exported._idle[0], OpenVinoRuntime)
    for predictor in (Predictor(model, "cpu", "fp32", calibration=everything), exported):
        for dtype in ("uint8", "uint16", "float32"):
            [found] = predictor([pixels.astype(dtype)], [valid])
            np.testing.assert_allclose(found.cells, cells, rtol=1e-3, atol=1e-5)
            if pet:
                answers = by_anchor(found.anchors, found.points, found.scores)
                np.testing.assert_allclose(answers, expected, atol=0.01)


def test_the_usual_size_of_tile_counts_as_any_other():
    model = saved(random_model())
    usual, other = (Predictor(model, "cpu", "fp32", tile_px=px)(*TILES) for px in (128, 1024))
    for first, second in zip(usual, other, strict=True):
        assert first.cells == pytest.approx(second.cells, rel=1e-4)
        assert first.points == pytest.approx(second.points, abs=0.01)


def test_threads_and_strided_pixels_give_the_same_counts():
    predictor, (tiles, valid) = Predictor(saved(random_model()), "cpu", "fp32", threads=1), TILES
    strided = [[np.asfortranarray(tile)] for tile in tiles] * 4
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(predictor, strided, [valid[:1]] * len(strided)))
    for [each], expected in zip(found, predictor(*TILES) * 4, strict=True):
        assert np.array_equal(each.cells, expected.cells)
        assert np.array_equal(each.points, expected.points)


def totals(model, device, precision):
    predictions = Predictor(model, device, precision)(*TILES)
    assert {p.cells.dtype for p in predictions} == {np.dtype("float32")}
    return [p.cells.sum() for p in predictions], sum(len(p.points) for p in predictions)


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "bf16", 0.03),
        pytest.param("cuda", "fp32", 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", "fp16", 0.01, marks=pytest.mark.gpu),
        pytest.param("cuda", "bf16", 0.03, marks=pytest.mark.gpu),
    ],
)
def test_other_precisions_and_devices_agree_with_the_cpu(device, precision, tolerance):
    counts, points = totals(random_model(), "cpu", "fp32")
    other_counts, other_points = totals(saved(random_model()), device, precision)
    assert other_counts == pytest.approx(counts, rel=tolerance)
    assert other_points == pytest.approx(points, rel=0.05)


def test_the_model_itself_is_left_as_it_was():
    model = random_model()
    Predictor(model, "cpu")(*TILES)
    model.to_bytes()
    torch.testing.assert_close(model.network.state_dict(), random_model().network.state_dict())


def test_without_points_the_counts_are_the_same():
    model = saved(random_model())
    both, alone = (Predictor(model, "cpu", "fp32", points)(*TILES)[0] for points in (True, False))
    assert both.cells == pytest.approx(alone.cells, rel=1e-5)
    assert len(both.points) > len(alone.points) == 0


def test_a_batch_is_halved_when_memory_runs_out_and_one_tile_too_many_is_a_memory_error():
    predictor, room = Predictor(random_model(), "cpu", "fp32"), 1
    expected = [p.cells.sum() for p in predictor(*TILES)]

    def allocate(module, inputs):
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError

    trunk_of(predictor).register_forward_pre_hook(allocate)
    assert [p.cells.sum() for p in predictor(*TILES)] == pytest.approx(expected)
    room = 0
    with pytest.raises(MemoryError, match="--device cpu"):
        predictor(*TILES)


def test_a_gpu_is_given_few_sizes_of_batch():
    runtime = Predictor(random_model(), "cpu", "fp32")._idle[0]
    runtime._device = torch.device("cuda")
    assert len({runtime.batch_size("sparse", blocks) for blocks in range(1, 5000)}) == 3


def test_pet_looks_only_at_blocks_where_the_count_map_shows_something():
    predictor = Predictor(random_model(), "cpu", "fp32")
    everywhere = predictor(*TILES)
    shown = torch.tensor([[0.0, 1], [1, 0]]).repeat_interleave(8, 0).repeat_interleave(8, 1)
    trunk_of(predictor).network.gsp.register_forward_hook(
        lambda head, features, cells: shown.expand_as(cells)
    )
    for whole, gated in zip(everywhere, predictor(*TILES), strict=True):
        across, down = (whole.anchors // 64).T
        assert 0 < len(gated.points) < len(whole.points)
        assert gated.points == pytest.approx(whole.points[across != down], abs=1e-3)


def test_ground_with_nothing_on_it_has_no_points():
    predictor = Predictor(random_model(), "cpu", "fp32")
    trunk_of(predictor).network.gsp.register_forward_hook(lambda head, features, cells: cells * 0)
    assert [len(p.points) + p.split.sum() for p in predictor(*TILES)] == [0] * 4
