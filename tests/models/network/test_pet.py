import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from countgeo_models.card import Calibration
from countgeo_models.inference.duplicates import without_duplicates
from countgeo_models.network.architecture import Architecture, PetSize
from countgeo_models.network.pet.loss import point_query_errors, split_loss
from countgeo_models.network.pet.matcher import match
from countgeo_models.network.pet.quadtree import Queries
from countgeo_models.network.pet.windows import as_map, as_sequences, as_windows
from tests.support import noise, random_model

RECTANGULAR = PetSize(heads=2, encoder_windows=((4, 8), (2, 4)), region=(2, 4), decoder_layers=2)


def encode(network, *images):
    return network.pet.encode(network(torch.stack([*map(torch.from_numpy, images)]), None))


def queries_at(points, logits, images=None):
    points = torch.tensor(points, dtype=torch.float32)
    image = torch.tensor(images or [0] * len(points))
    return Queries(image, points, points, torch.tensor(logits, dtype=torch.float32))


@given(*[st.integers(1, 4)] * 5)
def test_windows_go_back_together(batch, down, across, rows, cols):
    tokens = torch.randn(batch, down * rows, across * cols, 3)
    sequences = as_sequences(as_windows(tokens, (rows, cols)))
    assert torch.equal(sequences[0], tokens[0, :rows, :cols].flatten(0, 1))
    assert torch.equal(as_map(sequences, (rows, cols), tokens.shape), tokens)


@pytest.mark.parametrize("size", [PetSize(), RECTANGULAR], ids=["square", "rectangular"])
class TestQuadtree:
    def test_a_split_region_has_dense_queries_and_no_sparse_ones(self, size):
        network = random_model(Architecture(pet=size)).network
        encoding = encode(network, noise(64, 128))
        split = torch.zeros_like(encoding.split_logits, dtype=torch.bool)
        split[0, 1, 2] = True
        queries = network.pet.decode(encoding, split)

        height, width = (8 * side for side in size.region)
        expected = set()
        for row in range(64):
            for col in range(128):
                stride = 4 if (row // height, col // width) == (1, 2) else 8
                if row % stride == col % stride == stride // 2:
                    expected.add((col, row))
        assert sorted(map(tuple, queries.anchor.tolist())) == sorted(expected)
        assert (queries.point - queries.anchor).abs().max() <= size.reach_px

    def test_a_batch_gives_what_its_images_give_alone(self, size):
        network = random_model(Architecture(pet=size)).network
        images = [noise(64, 128, seed=seed) for seed in range(3)]
        encoding = encode(network, *images)
        together = network.pet.decode(encoding, encoding.split_logits > 0)
        for index, image in enumerate(images):
            single = encode(network, image)
            alone = network.pet.decode(single, single.split_logits > 0)
            share = together[together.image == index]
            torch.testing.assert_close(share.point, alone.point, atol=1e-3, rtol=0)
            torch.testing.assert_close(share.logit, alone.logit, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("queries", "count"), [("sparse", 64), ("dense", 256)])
def test_one_level_can_be_used_alone(queries, count):
    network = random_model(Architecture(pet=PetSize(queries=queries))).network
    encoding = encode(network, noise(64, 64))
    assert len(network.pet.decode(encoding, encoding.split_logits > 0).logit) == count


@pytest.mark.parametrize(
    ("anchor", "point", "kept"),
    [
        ((52, 4), 59, [0.9]),
        ((52, 4), 53, [0.6, 0.9]),
        ((68, 4), 63, [0.6, 0.9]),
        ((58, 2), 59, [0.6, 0.9]),
    ],
    ids=["double", "apart", "next-block", "dense"],
)
def test_the_weaker_of_two_close_sparse_points_in_a_block_is_dropped(anchor, point, kept):
    found = np.array([anchor, (60, 4)]), np.array([(point, 4), (61, 4)]), np.array([0.6, 0.9])
    rule = Calibration(apart_px=5)
    assert [score for score in without_duplicates(*found, rule, 64)[1] if score] == kept
    assert not len(without_duplicates(*(column[:0] for column in found), rule, 64)[1])


class TestMatching:
    def test_each_dot_gets_its_own_query_in_its_own_image(self):
        queries = queries_at([(0, 0), (10, 0), (50, 0), (1, 0)], [0] * 4, images=[0, 0, 0, 1])
        dots = [torch.tensor([[1.0, 0], [2, 0]]), torch.tensor([[50.0, 0]])]
        matched, targets = match(queries, dots)
        assert matched.tolist() == [0, 1, 3]
        assert targets[:, 0].tolist() == [1, 2, 50]

    def test_a_sure_query_beats_a_slightly_nearer_one(self):
        matched, _ = match(queries_at([(0, 0), (6, 0)], [-3, 3]), [torch.tensor([[2.0, 0]])])
        assert matched.tolist() == [1]

    def test_more_dots_than_queries(self):
        matched, targets = match(queries_at([(0, 0)], [0]), [torch.tensor([[9.0, 0], [1, 0]])])
        assert (matched.tolist(), targets.tolist()) == ([0], [[1, 0]])


def test_the_error_is_least_for_one_sure_query_on_each_dot():
    dots = [torch.tensor([[4.0, 4]])]
    right, doubled, missed, displaced = (
        point_query_errors(queries_at([(x, 4), (12, 4)], logits), dots).item()
        for x, logits in [(4, [9, -9]), (4, [9, 9]), (4, [-9, -9]), (7, [9, -9])]
    )
    assert right == pytest.approx(0, abs=1e-3)
    assert min(doubled, missed) > 4
    assert displaced > 0.1


@pytest.mark.parametrize("dense", [[True, False], [False, False], [True, True]], ids=str)
def test_the_split_loss_pushes_each_region_towards_what_it_is(dense):
    logits = torch.tensor([[[0.1, -0.1]]], requires_grad=True)
    split_loss(logits, torch.tensor([[dense]])).backward()
    assert (logits.grad[0, 0] < 0).tolist() == dense
