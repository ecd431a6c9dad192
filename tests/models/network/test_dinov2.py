import numpy as np
import pytest
import timm
import torch

from countgeo_models.card import Calibration, Card
from countgeo_models.errors import ModelError
from countgeo_models.inference.predictor import Predictor
from countgeo_models.model_file import Model, SavedModel
from countgeo_models.network.architecture import Architecture, PetSize, TrunkSize
from countgeo_models.network.network import Network
from tests.support import noise, random_model

SHALLOW = Architecture(
    TrunkSize("dinov2", depth=1), pet=PetSize(encoder_windows=(), queries="sparse")
)


def predict(model, pixels):
    [prediction] = Predictor(model, "cpu", "fp32")([pixels], [np.ones(pixels.shape[1:], bool)])
    return prediction


def test_tiles_give_the_result_of_one_pass_and_so_does_the_saved_model():
    model = random_model(SHALLOW)
    calibration = Calibration(threshold=0.5, apart_px=10, merge_duplicates=True)
    model = Model(Card(SHALLOW, model.card.imagery, calibration), model.network)
    block, halo = model.network.block_px, model.network.halo_px
    pixels = noise(2 * block + 2 * halo, 2 * block + 2 * halo)
    whole = predict(model, pixels)
    part = predict(SavedModel.from_bytes(model.to_bytes()), pixels[:, : block + 2 * halo, block:])

    assert part.cells == pytest.approx(whole.cells[: block // 8, block // 8 :], abs=1e-4)
    in_part = (whole.anchors[:, 0] >= block) & (whole.anchors[:, 1] < block)
    assert in_part.sum() > 10
    expected = np.sort(whole.points[in_part] - (block, 0), axis=0)
    assert np.sort(part.points, axis=0) == pytest.approx(expected, abs=1e-2)


def test_the_transformer_is_given_the_colours_of_a_photograph():
    """Each band's mean and spread differ here, and three spreads above the mean is white."""
    reference = timm.create_model("vit_small_patch14_reg4_dinov2", depth=1, dynamic_img_size=True)
    network = Network(SHALLOW, [135, 105, 90, 10], [40, 30, 20, 3], reference.state_dict())
    colour = torch.tensor([200.0, 100, 50, 7]).view(1, 4, 1, 1)
    tokens = network.trunk.tokens(network.scaled(colour.expand(1, 4, 32, 32), None))

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    photograph = ((colour[:, :3] / 255 - mean) / std).expand(1, 3, 28, 28)
    [expected] = reference.forward_intermediates(photograph, 1, norm=True, intermediates_only=True)
    torch.testing.assert_close(tokens, expected, atol=1e-3, rtol=1e-3)


def test_other_weights_are_refused():
    with pytest.raises(ModelError, match="not those of DINOv2"):
        Network(SHALLOW, [0], [1], {"conv1.weight": torch.zeros(1)})
