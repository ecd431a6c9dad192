"""The `train` function."""

import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Unpack

import msgspec
import torch

import countgeo
from countgeo.errors import InputError
from countgeo.inputs import Inputs, LabelKeywords, PathLike
from countgeo.model_store import DEFAULT_MODEL, open_model
from countgeo.progress import progress
from countgeo.scoring import Accuracy, check_radius
from countgeo.training.adapt import settle
from countgeo.training.checkpoint import Checkpoint
from countgeo.training.dataset import Dataset, open_ground
from countgeo.training.fit import Trainer
from countgeo.training.pool import Pool
from countgeo.training.recipe import Recipe, Turns, load_recipe
from countgeo.training.sampler import Sampler
from countgeo.training.start import continued_model, describe_imagery, new_model
from countgeo.training.validation import Validator
from countgeo.units import Length, parse_seconds
from countgeo_models.architecture import Architecture, GspSize
from countgeo_models.card import Calibration, Card
from countgeo_models.hardware import choose_device
from countgeo_models.model_file import Model
from countgeo_pipeline import datasets
from countgeo_pipeline.labels.chunks import chunk_places
from countgeo_pipeline.output.files import check_destination, replacing
from countgeo_pipeline.sources import Sources

_CLOSING_S = 1.0
"""Left over for saving the model and for the process to end."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class TrainResult:
    out: Path
    validation: Accuracy
    """On the ground that also set the threshold and the bias, so a little hopeful."""
    threshold: float
    working_resolution: str
    steps: int
    seconds: float


def train(
    images: Sources,
    labels: PathLike | None = None,
    out: PathLike = DEFAULT_MODEL,
    *,
    val: Sources | None = None,
    val_labels: PathLike | None = None,
    recipe: PathLike = "fast",
    init: PathLike | None = None,
    max_time: str | float = "10m",
    steps: int | None = None,
    seed: int = 0,
    working_resolution: str | None = None,
    patch_size: int | None = None,
    turns: Turns | None = None,
    radius: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    **reading: Unpack[LabelKeywords],
) -> TrainResult:
    """Learn to count from labelled images, and write a model file.

    The arguments are the options of `countgeo train`.
    """
    started, out, inputs = time.monotonic(), Path(out), Inputs(**reading)
    budget_s, hardware = parse_seconds(max_time, "--max-time"), choose_device(device)
    if (steps is not None and steps < 1) or not 0 <= seed < 2**32:
        raise InputError("--steps must be 1 or more, and --seed from 0 to 4294967295.")
    _check_out(out, overwrite, labels)
    chosen = load_recipe(recipe, patch_px=patch_size, turns=turns)
    earlier = open_model(init) if init else None
    try:
        data = Dataset.assemble(
            *open_ground(inputs, images, labels, val, val_labels),
            chosen.training,
            working_resolution,
            earlier.model.card.imagery if earlier else None,
            inputs.resolution,
            seed,
        )
        usual = Length(Calibration().radius_px * data.scale.size, data.scale.in_metres)
        within = Length.parse(radius, "--radius") if radius else usual
        check_radius(within, data.validation)
        validator = Validator(data.validation, data.scale, within, hardware)
        identity = repr(
            (
                countgeo.__version__,
                data.digest,
                data.scale,
                chosen,
                earlier and earlier.sha256,
                seed,
                steps,
                budget_s,
            )
        )
        checkpoint = Checkpoint(out, identity)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            deadline = started + budget_s - _CLOSING_S
            model, trainer = _learn(
                data,
                chosen,
                earlier.model if earlier else None,
                validator,
                checkpoint,
                deadline,
                steps,
                seed,
            )
        calibration, accuracy = validator.calibrate(model)
    finally:
        datasets.close_all()

    history = trainer.history
    how = {
        "countgeo_version": countgeo.__version__,
        "recipe": Path(recipe).stem,
        "settings": msgspec.to_builtins(trainer.training),
        "init_sha256": earlier and earlier.sha256,
        "seed": seed,
        "device": hardware.type,
        "images": len({item.scene.name for item in data.training}),
        "objects": sum(item.count for item in data.training),
        **{name: value for name, value in vars(history).items() if name != "done"},
    }
    card = Card(model.card.architecture, model.card.imagery, calibration, asdict(accuracy), how)
    with replacing(out) as draft:
        draft.write_bytes(Model(card, model.network).to_bytes())
        _check_out(out, overwrite, labels)  # Another run may have finished meanwhile.
    checkpoint.remove()
    seconds = round(time.monotonic() - started, 1)
    return TrainResult(
        out, accuracy, calibration.threshold, str(data.scale), history.steps, seconds
    )


def _check_out(out: Path, overwrite: bool, labels: PathLike | None) -> None:
    check_destination(out, [labels])
    if out.exists() and not overwrite:
        raise InputError(
            f"{out} exists, and would be lost. Pass --overwrite, or choose another --out."
        )


def _learn(
    data: Dataset,
    recipe: Recipe,
    earlier: Model | None,
    validator: Validator,
    checkpoint: Checkpoint,
    deadline: float,
    steps: int | None,
    seed: int,
) -> tuple[Model, Trainer]:
    places = [place for item in data.training for place in chunk_places(item, data.scale)]
    fill_s = None if steps else (deadline - time.monotonic()) / 10
    with Pool(places, seed, fill_s) as pool:
        scaled = data.training[0].scene.bands.value_range is not None
        imagery = describe_imagery(pool, data.scale, scaled, data.takes_grey)
        architecture = _architecture(
            earlier.card.architecture if earlier else recipe.architecture, recipe, data
        )
        if earlier:
            model = continued_model(earlier, architecture, imagery)
        else:
            model = new_model(architecture, imagery, recipe.training.pretrained)
        network = model.network.to(validator.device).to(memory_format=torch.channels_last)
        trainer = Trainer(network, settle(recipe.training, data.training, network.block_px))
        checkpoint.resume(trainer)
        history = trainer.history
        sampler = Sampler(pool, trainer.training, network, seed + history.steps)
        _announce(data, trainer, sampler)

        closing_s = 0 if steps else 1.2 * validator.estimate_seconds(model)
        seconds = deadline - closing_s - time.monotonic() - history.seconds
        with progress("Training") as report:

            def after_step() -> None:
                loss = f", loss {history.losses[-1]:.3f}" if history.losses else ""
                report(history.done, f"step {history.steps:,}{loss}")
                checkpoint.save_if_due(trainer)

            trainer.run(sampler, seconds, steps, after_step)
    return model, trainer


def _architecture(base: Architecture, recipe: Recipe, data: Dataset) -> Architecture:
    if not data.counts_only:  # A model from counts alone gains the head that it lacked.
        return msgspec.structs.replace(
            base, pet=base.pet or (recipe.architecture.pet if base.trunk.pyramid else None)
        )
    # Counts say nothing of positions, and the trunk would drift from under an untrained PET head.
    return Architecture(base.trunk, base.gsp or GspSize(), None)


def _announce(data: Dataset, trainer: Trainer, sampler: Sampler) -> None:
    training = trainer.training
    log.info(
        "Training on %.0f objects, and validating on %.0f.",
        *(sum(item.count for item in side) for side in (data.training, data.validation)),
    )
    turned = "turned to any angle" if training.turns == "any" else "kept upright"
    patches = f"Patches of {training.patch_px} px, {sampler.object_share:.0%} placed on objects"
    log.info(
        "Working resolution: %s. %s, %s.",
        data.scale,
        "Whole regions" if data.counts_only else patches,
        turned,
    )
