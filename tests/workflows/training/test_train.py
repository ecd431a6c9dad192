import json
import time
from copy import deepcopy

import geopandas as gpd
import numpy as np
import pytest
import shapely
import torch
from click.testing import CliRunner

import countgeo
from countgeo.cli.main import cli
from countgeo.inputs.model_store import open_model
from countgeo.training import checkpoint
from countgeo.training.learning import Learning
from countgeo.training.sampler import Sampler
from countgeo.training.trainer import Trainer
from countgeo_models.inference.predictor import Predictor
from tests.support import (
    discs,
    elsewhere,
    read_layer,
    scatter,
    write_dots,
    write_fields,
    write_raster,
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.safetensors"


def weights(path):
    return torch.cat([p.flatten() for p in open_model(path).model.network.parameters()])


def test_a_trained_model_counts_new_ground(disc_model, labelled_folder):
    accuracy = countgeo.evaluate(labelled_folder(seed=100), model=disc_model, radius="2m")
    assert accuracy.points.f > 0.95
    assert accuracy.count.percent_rmae < 5
    assert accuracy.gsp_count.percent_rmae < 8


def test_the_command_sums_up_and_calibration_removes_the_bias(labelled_folder, out):
    images, val = labelled_folder(), labelled_folder("val", images=45, side=96, seed=10)
    arguments = ["train", images, "--labels", images, "--val", val, "--val-labels", val]
    result = CliRunner().invoke(cli, [*map(str, arguments), "--steps", "25", "--out", str(out)])
    assert result.exit_code == 0
    assert "Working resolution: 0.5 m" in result.stderr
    assert all(word in result.stdout for word in ("%RMAE", "gsp_count", "precision"))

    accuracy = countgeo.evaluate(val, model=out)
    assert abs(accuracy.gsp_count.percent_bias) < 5
    assert abs(accuracy.point_count.percent_bias) < 2
    card = open_model(out).model.card
    assert card.validation["count"]["mae"] == pytest.approx(accuracy.count.mae, abs=0.4)


def test_a_seed_repeats_a_run_exactly(labelled_folder, tmp_path):
    images = labelled_folder()
    first, again, other = (
        weights(countgeo.train(images, out=tmp_path / name, steps=4, seed=seed, device="cpu").out)
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_cowc_folder_trains_as_it_is_however_sparse(tmp_path, out):
    (city := tmp_path / "cowc" / "City").mkdir(parents=True)
    dots = scatter(160, 160, spacing=20, share=0.9)
    mask = np.zeros((4, 800, 800), dtype=np.uint8)
    mask[::3, *dots.astype(int).T[::-1]] = 255
    write_raster(city / "a.png", discs(800, 800, dots), None, None, "PNG")
    write_raster(city / "a_Annotated_Cars.png", mask, None, None, "PNG")
    assert countgeo.train(city.parent, out=out, steps=1).working_resolution == "0.15 m"


def test_the_schedule_follows_the_clock(labelled_folder, out, monkeypatch):
    now, descend = [0.0], Trainer._descend

    def ten_seconds_a_step(trainer):
        now[0] += 10
        descend(trainer)

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(Trainer, "_descend", ten_seconds_a_step)
    result = countgeo.train(labelled_folder(), out=out, max_time="2m")
    assert 100 <= result.seconds <= 120


def test_a_stopped_run_resumes(labelled_folder, out, monkeypatch):
    images, steps, states, descend = labelled_folder(), [], [], Trainer._descend

    def stop_once_at_six(trainer):
        steps.append(trainer.history.steps)  # Within its stage: 1 for each fold, and then 7.
        optimisers = [optimiser["state"] for optimiser in trainer.state()["optimisers"]]
        states.append(deepcopy([list(trainer.network.parameters()), optimisers]))
        if len(steps) == 7:
            raise KeyboardInterrupt
        descend(trainer)

    monkeypatch.setattr(checkpoint, "_SAVE_EVERY_S", 0)
    monkeypatch.setattr(Trainer, "_descend", stop_once_at_six)
    with pytest.raises(KeyboardInterrupt):
        countgeo.train(images, out=out, steps=10)
    assert not out.exists()
    countgeo.train(images, out=out, steps=10)
    assert steps == [0, 0, 0, 0, 1, 2, 3, 3, 4, 5, 6]
    torch.testing.assert_close(states[7], states[6], rtol=0, atol=0)
    assert not list(out.parent.glob(".*"))


@pytest.mark.parametrize("bands", [(0, 1, 2), (0, 1, 2, 3)], ids=["same", "one-more"])
def test_fine_tuning_starts_from_what_a_model_knows(disc_model, labelled_folder, out, bands):
    result = countgeo.train(labelled_folder(bands=bands), out=out, init=disc_model, steps=3)
    assert result.validation.points.f > 0.9
    assert open_model(out).model.card.imagery.bands == len(bands)


@pytest.mark.parametrize("heads", [["gsp"], ["pet"]], ids=str)
def test_a_model_with_one_head_works_in_every_command(labelled_folder, tmp_path, out, heads):
    images, recipe = labelled_folder(), tmp_path / "recipe.toml"
    recipe.write_text(f"heads = {json.dumps(heads)}")
    countgeo.train(images, out=out, recipe=recipe, steps=20)
    accuracy = countgeo.evaluate(images, model=out)
    counts = read_layer(
        countgeo.infer(images / "0.tif", tmp_path / "c.gpkg", model=out).out, "counts"
    )
    ran, absent = ("gsp_count", "point_count")[:: 1 if heads == ["gsp"] else -1]
    assert counts["count"][0] == counts[ran][0]
    assert counts[absent].isna().all()
    assert getattr(accuracy, absent) is None
    assert accuracy.count == getattr(accuracy, ran)
    assert not countgeo.inspect(images / "0.tif", model=out).problems


def test_counts_alone_teach_the_count_map(tmp_path, out):
    plots = [
        shapely.box(x, y, x + 72, y + 72) for x in range(0, 432, 72) for y in range(0, 288, 72)
    ]
    shares = np.random.default_rng(0).uniform(0.05, 1, len(plots))
    dots = [
        scatter(72, 72, 18, share, seed) + plot.bounds[:2]
        for seed, (share, plot) in enumerate(zip(shares, plots, strict=True))
    ]
    scene = write_raster(tmp_path / "trial.tif", discs(288, 432, np.vstack(dots)))
    fields = write_fields(tmp_path / "plots.gpkg", plots, plants=[len(d) for d in dots])
    countgeo.train(scene, out=out, fields=fields, count_column="plants", steps=60)

    accuracy = countgeo.evaluate(scene, model=out, fields=fields, count_column="plants")
    counts = np.array([len(d) for d in dots])
    assert accuracy.samples == len(plots)
    assert accuracy.points is None
    assert accuracy.count.mae < np.abs(counts - counts.mean()).mean() / 2


@pytest.mark.parametrize("second_step", [False, True])
def test_ground_outside_the_regions_is_not_learned_as_empty(tmp_path, out, second_step):
    dots, region = scatter(512, 512, share=0.7), shapely.box(130, 130, 330, 330)
    scene = write_raster(tmp_path / "a.tif", discs(512, 512, dots))
    some = write_dots(tmp_path / "some.gpkg", dots[shapely.contains_xy(region, dots)])
    regions = write_fields(tmp_path / "regions.gpkg", [region])
    countgeo.train(scene, some, out, regions=regions, steps=80, second_step=second_step)
    accuracy = countgeo.evaluate(scene, write_dots(tmp_path / "all.gpkg", dots), model=out)
    assert abs(accuracy.gsp_count.percent_bias) < 20
    assert accuracy.points.recall > 0.6


def test_the_second_step_learns_from_objects_around_the_regions(
    disc_model, tmp_path, out, monkeypatch
):
    dots, region = scatter(384, 384, share=0.7), shapely.box(120, 120, 264, 264)
    scene = write_raster(tmp_path / "a.tif", discs(384, 384, dots))
    some = write_dots(tmp_path / "some.gpkg", dots[shapely.contains_xy(region, dots)])
    regions = write_fields(tmp_path / "regions.gpkg", [region])
    labels_by_step, draw = [], Sampler.draw

    def count_labels(sampler, parts):
        labels_by_step.append(sum(len(each.chunk.dots) for each in sampler._pool.loaded))
        return draw(sampler, parts)

    monkeypatch.setattr(Sampler, "draw", count_labels)
    countgeo.train(scene, some, out, regions=regions, init=disc_model, steps=5, second_step=True)
    within_96_px = shapely.contains_xy(region.buffer(96, join_style="mitre"), dots).sum()
    inferred = labels_by_step[-1] - len(gpd.read_file(some))
    assert inferred == pytest.approx(within_96_px - len(gpd.read_file(some)), rel=0.1)


def test_labels_on_no_data_do_not_skew_the_calibration(disc_model, tmp_path, out):
    dots = scatter(512, 512)
    pixels = discs(512, 512, dots)
    whole, labels = write_raster(tmp_path / "a.tif", pixels), write_dots(tmp_path / "a.gpkg", dots)
    pixels[:, :, :250] = 0
    half = write_raster(tmp_path / "half.tif", pixels, nodata=0)
    countgeo.train(half, labels, out, init=disc_model, steps=1)
    assert abs(countgeo.evaluate(whole, labels, model=out).count.percent_bias) < 15
    scored = countgeo.evaluate(half, labels, model=out).objects
    assert (dots[:, 0] > 250).sum() <= scored <= (dots[:, 0] > 242).sum()


@pytest.mark.parametrize("name", ["accurate", "gsp-paper", "pet-paper"])
def test_each_recipe_trains_and_passes_its_settings_on(labelled_folder, tmp_path, out, name):
    recipe, images = tmp_path / "recipe.toml", labelled_folder(images=2, side=72)
    small = 'pretrained = ""\nbatch = 1\npatch_px = 64\n[pet]\nreach_px = 16'
    recipe.write_text(f'base = "{name}"\n[training]\n{small}')
    first = countgeo.train(images, out=tmp_path / "first", recipe=recipe, steps=1).out
    countgeo.train(images, out=out, init=first, steps=1)
    settings = open_model(out).model.card.training["settings"]
    assert settings["trunk_rate"] < 1
    assert settings["batch"] == 1


def test_a_slow_first_call_of_the_network_takes_only_its_own_time(
    labelled_folder, out, monkeypatch
):
    """A GPU's first call loads kernels. The clock is moved on, and nothing really waits."""
    predict, clock, lost, rates = Predictor.__call__, time.monotonic, [], []

    def cold_at_first(*arguments):
        lost[:] = [1000]
        return predict(*arguments)

    def record(self, seconds_per_px, passes):
        rates.append(seconds_per_px)
        raise KeyboardInterrupt

    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(lost))
    monkeypatch.setattr(Predictor, "__call__", cold_at_first)
    monkeypatch.setattr(Learning, "_reserved_s", record)
    with pytest.raises(KeyboardInterrupt):
        countgeo.train(labelled_folder(), out=out, max_time="1h")
    assert lost
    assert 0 < rates[0] * 1024**2 < 1000


def test_weights_that_stop_being_numbers_give_a_message(labelled_folder, out, monkeypatch):
    def diverge(trainer):
        for weight in trainer.network.parameters():
            weight.data.fill_(torch.nan)

    monkeypatch.setattr(Trainer, "_descend", diverge)
    with pytest.raises(FloatingPointError, match="Lower the recipe's learning_rate"):
        countgeo.train(labelled_folder(), out=out, steps=200)


def test_a_gpu_that_runs_out_of_memory_gives_a_message(labelled_folder, out, monkeypatch):
    def allocate(trainer):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "_descend", allocate)
    result = CliRunner().invoke(cli, ["train", str(labelled_folder()), "--out", str(out)])
    assert result.exit_code == 1
    assert "Error: The GPU ran out of memory" in result.output


@pytest.mark.gpu
def test_a_model_trained_on_a_gpu_counts_on_the_cpu(labelled_folder, out):
    images = labelled_folder()
    countgeo.train(images, out=out, steps=300, device="cuda")
    assert countgeo.evaluate(images, model=out, device="cpu").points.f > 0.9


class TestRefusals:
    """Each comes before training, with exit status 2, and writes nothing."""

    @pytest.fixture
    def refusal(self, out):
        def run(*arguments):
            before = out.read_bytes() if out.exists() else None
            result = CliRunner().invoke(
                cli, ["train", *map(str, arguments), "--out", str(out), "--steps=1"]
            )
            assert result.exit_code == 2
            assert (out.read_bytes() if out.exists() else None) == before
            return result.stderr

        return run

    def test_an_existing_model(self, refusal, labelled_folder, out):
        out.write_text("precious")
        assert "--overwrite" in refusal(labelled_folder())

    def test_a_missing_image(self, refusal, tmp_path):
        assert "gone.tif does not exist" in refusal(tmp_path / "gone.tif")

    def test_labels_that_miss_every_image(self, refusal, labelled_folder, tmp_path):
        far = write_dots(tmp_path / "far.gpkg", [(90_000, 70_000)])
        assert "far.gpkg lies on any scene" in refusal(labelled_folder(), "--labels", far)

    def test_images_with_different_bands(self, refusal, labelled_folder):
        four = labelled_folder("four", seed=10, bands=(0, 1, 2, 3))
        assert "has 4 bands" in refusal(labelled_folder(), four)

    def test_labels_with_no_objects(self, refusal, labelled_folder):
        images = labelled_folder(images=1)
        gpd.GeoDataFrame(geometry=[], crs=32631).to_file(images / "0.geojson")
        assert "no objects" in refusal(images)

    def test_a_few_dotted_plots_with_no_word_on_the_rest(self, refusal, tmp_path):
        dots = scatter(900, 900, share=0.8)
        scene = write_raster(tmp_path / "a.tif", discs(900, 900, dots))
        labels = write_dots(tmp_path / "a.gpkg", dots[(dots < 300).all(axis=1)])
        plots = [shapely.box(x, 0, x + 300, 300) for x in (0, 300, 600)]
        every_plot = write_fields(tmp_path / "plots.gpkg", plots)
        assert "--regions" in refusal(scene, "--labels", labels)
        assert "2 of the 3 regions" in refusal(scene, "--labels", labels, "--regions", every_plot)

    def test_validation_images_on_another_scale(self, refusal, labelled_folder):
        val = labelled_folder("val", images=1, seed=10)
        write_raster(val / "10.tif", discs(192, 192, []).astype("uint16") * 16, elsewhere(10))
        assert "--value-range" in refusal(labelled_folder(), "--val", val)

    def test_validating_on_the_training_images(self, refusal, labelled_folder):
        images = labelled_folder()
        assert "both trained and validated on" in refusal(images, "--val", images)

    @pytest.mark.parametrize(
        ("option", "value", "cause"),
        [
            ("--max-time", "soon", "not a duration"),
            ("--recipe", "best", "no recipe best"),
            ("--patch-size", "0", "patch_px"),
            ("--radius", "6", "not a length"),
            ("--init", "gone.safetensors", "no model at gone"),
        ],
    )
    def test_a_bad_option(self, refusal, labelled_folder, option, value, cause):
        assert cause in refusal(labelled_folder(), option, value)
