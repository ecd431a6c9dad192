import logging
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import shapely
import torch
from torchvision.models import resnet18

import countgeo
from countgeo.errors import InputError, ModelError
from countgeo.inputs.model_store import open_model
from countgeo.training import finishing
from countgeo.training.adapt import resolve_auto
from countgeo.training.recipe import Training, load_recipe
from countgeo_models.network.architecture import Architecture, PetSize, TrunkSize
from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.labels.area import LabelledArea
from tests.support import RESOLUTION_M, noise, write_fields, write_raster


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "recipe.toml").write_text(text)
        return tmp_path / "recipe.toml"

    return write


def test_the_number_of_cores_does_not_change_the_model(labelled_folder, tmp_path):
    images, weights = labelled_folder(), []
    for cores in (2, 1):
        torch.set_num_threads(cores)
        out = countgeo.train(images, out=tmp_path / str(cores), steps=3, device="cpu").out
        assert torch.get_num_threads() == cores
        weights.append(open_model(out).model.network.state_dict())
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_norms_keep_their_means_in_the_frozen_part(labelled_folder, recipe, tmp_path):
    frozen = recipe("training.frozen_share = 0.25")
    images, val = labelled_folder(), labelled_folder("val", images=1, seed=9)
    out = countgeo.train(images, out=tmp_path / "model", val=val, steps=8, recipe=frozen).out
    weights = open_model(out).model.network.state_dict()
    assert weights["trunk.fine.0.norm.num_batches_tracked"] == 6


class TestMuchReducedImages:
    @pytest.fixture
    def trained(self, labelled_folder, tmp_path):
        images, out = labelled_folder(side=384), tmp_path / "model"

        def network(reduction, **options):
            countgeo.train(images, out=out, steps=1, working_resolution=reduction, **options)
            return open_model(out).model.network

        return network

    def test_less_reduced_ones_keep_the_compact_trunk(self, trained):
        assert trained("2px").architecture == Architecture()

    def test_they_start_from_pretrained_weights(self, trained, recipe, tmp_path):
        saved = resnet18().state_dict()
        torch.save(saved, tmp_path / "imagenet.pth")
        local = recipe(f"training.pretrained = '{tmp_path / 'imagenet.pth'}'")
        first = trained("3px", recipe=local).trunk.stages[0][0]
        assert torch.allclose(first.weight, saved["conv1.weight"], atol=1e-3)

    def test_with_no_connection_a_recipe_that_was_asked_for_is_refused(self, trained):
        with pytest.raises(ModelError, match=r"(?s)Cannot download.*--recipe compact"):
            trained("3px", recipe="fast")

    def test_with_no_connection_the_default_is_compact(self, trained, caplog, monkeypatch):
        monkeypatch.setattr(logging.getLogger("countgeo"), "propagate", True)
        assert trained("3px").architecture == load_recipe("compact").reduced.architecture
        assert "less accurate" in caplog.text

    def test_fine_tuning_downloads_nothing_and_is_gentle_under_any_recipe(
        self, trained, recipe, tmp_path, monkeypatch
    ):
        before = trained("3px", recipe=recipe("training.pretrained = ''")).trunk.stages
        first = (tmp_path / "model").rename(tmp_path / "first")
        monkeypatch.setattr(finishing, "_is_comparable", lambda *_: False)  # Keep the whole step.
        after = trained("3px", init=first, recipe="compact").trunk.stages
        # AdamW's first step moves each weight by its rate, which starts at 1% of the stage's peak.
        # The last stage of fine-tuning peaks at a tenth of the recipe's rate.
        moved = (after[0][0].weight - before[0][0].weight).abs().max().item()
        assert moved == pytest.approx(0.01 * 0.1 * 0.003 * 0.15, rel=0.1)

    def test_counts_alone_keep_the_compact_trunk(self, trained, tmp_path):
        counts = tmp_path / "counts.csv"
        counts.write_text("image,count\n0.tif,40\n1.tif,75\n2.tif,110\n")
        trunk = trained("3px", labels=counts).architecture.trunk
        assert trunk == load_recipe("compact").reduced.trunk
        assert (
            load_recipe("accurate").reduced_for_counts == load_recipe("accurate", teacher="").usual
        )

    def test_the_built_in_recipes_share_what_the_docs_say(self):
        assert load_recipe("compact").usual == load_recipe("fast", teacher="").usual
        larger = load_recipe("fast").reduced.architecture
        assert larger == load_recipe("accurate").usual.architecture

    def test_a_fault_that_shows_only_there_says_so(self, recipe):
        with pytest.raises(InputError, match=r"multiple of 4 x its heads.*reduced\.pet"):
            load_recipe(recipe("pet.width = 36"))

    @pytest.mark.parametrize("table", ["trunk", "reduced.trunk"])
    def test_a_recipes_own_trunk_is_kept(self, recipe, table):
        own = load_recipe(recipe(f"{table}.depth = 5")).reduced
        assert own.trunk == TrunkSize(depth=5)
        assert (own.pet, own.training) == (PetSize(), Training(teacher="teacher"))

    def test_a_recipes_other_settings_join_those_of_its_base(self, recipe):
        changed = load_recipe(recipe("training.trunk_rate = 0.5")).reduced.training
        assert changed.trunk_rate == 0.5
        assert changed.pretrained == load_recipe("fast").reduced.training.pretrained != ""


def test_a_base_may_have_a_base_and_lies_beside_its_recipe(tmp_path):
    (tmp_path / "lab.toml").write_text('base = "accurate"\ntraining.batch = 3')
    (tmp_path / "mine.toml").write_text('base = "lab.toml"\ntraining.patch_px = 64')
    mine = load_recipe(tmp_path / "mine.toml").usual
    assert (mine.trunk.name, mine.training.batch, mine.training.patch_px) == ("resnet18", 3, 64)


def test_a_circle_of_bases_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text('base = "b.toml"')
    (tmp_path / "b.toml").write_text('base = "a.toml"')
    with pytest.raises(InputError, match="its own base"):
        load_recipe(tmp_path / "a.toml")


@pytest.mark.parametrize("text", ["reduced.trunk.widht = 5", "reduced = 5"])
def test_a_fault_under_reduced_is_found_at_once(recipe, text):
    with pytest.raises(InputError, match="not valid"):
        load_recipe(recipe(text))


def test_points_are_doubles_only_when_closer_than_the_labels_are(disc_model):
    assert 6 < open_model(disc_model).model.card.calibration.apart_px <= 10


def test_a_model_can_learn_to_do_without_its_fourth_band(labelled_folder, recipe, tmp_path):
    four, out = labelled_folder(bands=(0, 1, 2, 1)), tmp_path / "model"
    for path in four.glob("*.tif"):
        with rasterio.open(path, "r+") as image:  # Far darker than green, which stands in for it.
            image.write(image.read(4) // 4, 4)
    settings = "heads = ['gsp']\ntraining = {rgb_share = 0.5, batch = 8, patch_px = 64}"
    options = {"val": four / "1.tif", "recipe": recipe(settings), "device": "cpu"}
    countgeo.train(four, out=out, steps=100, **options)
    for images in (four, labelled_folder("rgb")):
        assert countgeo.evaluate(images, model=out).count.percent_rmae < 12


@pytest.mark.parametrize(
    ("images", "objects", "asked", "turns"),
    [
        (50, 200, "auto", "upright"),
        (49, 400, "auto", "any"),
        (50, 199, "auto", "any"),
        (50, 200, "any", "any"),
        (1, 1, "upright", "upright"),
    ],
)
def test_patches_stay_upright_with_many_objects_in_many_images(
    tmp_path, images, objects, asked, turns
):
    scene = open_scene(str(write_raster(tmp_path / "a.tif", noise(8, 8))))
    labelled = [
        LabelledArea(replace(scene, name=f"{index}.tif"), scene.frame, np.ones((objects, 2)))
        for index in range(images)
    ]
    assert resolve_auto(Training(turns=asked), labelled, 64).turns == turns


def test_fine_tuning_keeps_the_patch_size_and_takes_a_threshold(labelled_folder, tmp_path):
    images = labelled_folder()
    first = countgeo.train(images, out=tmp_path / "first", steps=1, patch_size=64).out
    second = countgeo.train(images, out=tmp_path / "second", steps=1, init=first, threshold=0.42)
    card = open_model(second.out).model.card
    assert (card.training["settings"]["patch_px"], card.calibration.threshold) == (64, 0.42)


def test_a_model_that_takes_rgb_keeps_that_when_tuned_on_it(labelled_folder, tmp_path):
    out = countgeo.train(labelled_folder(), out=tmp_path / "model", steps=1, init="trees").out
    tuned, earlier = (open_model(name).model.network for name in (out, "trees"))
    near_infrared = earlier.trunk.fine[0].conv.weight[:, 3] * earlier.spread[1] / earlier.spread[3]
    added = tuned.trunk.fine[0].conv.weight[:, 1] - earlier.trunk.fine[0].conv.weight[:, 1]
    torch.testing.assert_close(added, near_infrared, atol=1e-3, rtol=0)


def test_long_crowded_plots_are_reduced_until_they_fit(tmp_path):
    scene = write_raster(tmp_path / "a.tif", noise(128, 1536))
    plots = [shapely.box(0, top, 1500, top + 24) for top in range(0, 128, 32)]
    fields = write_fields(tmp_path / "plots.gpkg", plots, heads=[2000] * 4)
    out = countgeo.train(
        scene, out=tmp_path / "m", fields=fields, count_column="heads", steps=1
    ).out
    assert open_model(out).model.card.imagery.pixel_size == 2 * RESOLUTION_M
