"""The `train` function."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

import countgeo
from countgeo.counting.allocator import keep_freed_memory
from countgeo.counting.counter import Counter
from countgeo.counting.scoring import Accuracy, check_radius, only_covered, predict_samples
from countgeo.errors import InputError
from countgeo.inputs.destinations import check_replaceable
from countgeo.inputs.model_store import DEFAULT_MODEL, keep_unless_model, open_model
from countgeo.inputs.options import Inputs, Labels, PathLike, as_paths
from countgeo.inputs.units import Length, parse_seconds
from countgeo.reporting.page import check_report
from countgeo.training.adapt import duplicate_rule
from countgeo.training.dataset import Dataset, open_labelled_sets
from countgeo.training.learning import Learning
from countgeo.training.recipe import load_recipe
from countgeo.training.start import starting_point
from countgeo.training.teacher import Teaching
from countgeo.training.trainer import Checkpoint
from countgeo.training.unlabelled import open_unlabelled
from countgeo.training.validation import Validator
from countgeo_models.card import Calibration, Card
from countgeo_models.inference.devices import choose_device
from countgeo_models.model_file import Model
from countgeo_models.training.augment import Turns
from countgeo_pipeline.imagery.handles import closing_rasters
from countgeo_pipeline.imagery.sources import Sources, as_list
from countgeo_pipeline.output.files import replacing

_SPARE_S = 10
"""Kept out of --max-time for starting Python and saving, up to a twentieth of that time."""


@dataclass(frozen=True)
class TrainResult:
    out: Path
    validation: Accuracy
    """Measured on the samples that also set the calibration, so it is slightly optimistic."""
    threshold: float
    working_resolution: str
    steps: int
    seconds: float


@closing_rasters()
def train(
    images: Sources,
    labels: Labels = None,
    out: PathLike = DEFAULT_MODEL,
    *,
    val: Sources | None = None,
    val_labels: PathLike | None = None,
    adapt_to: Sources = (),
    recipe: PathLike | None = None,
    init: PathLike | None = None,
    max_time: str | float = "10m",
    steps: int | None = None,
    seed: int = 0,
    working_resolution: str | None = None,
    patch_size: int | None = None,
    turns: Turns | None = None,
    second_step: bool = False,
    threshold: float | None = None,
    radius: str | None = None,
    device: str = "auto",
    report: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> TrainResult:
    """Learn to count from labelled images, and write a model file.

    The arguments are the options of `countgeo train`.
    """
    keep_freed_memory()
    images, adapt_to = as_list(images), as_list(adapt_to)
    started, out, inputs = time.monotonic(), Path(out), Inputs(**options)
    budget_s, hardware = parse_seconds(max_time, "--max-time"), choose_device(device)
    if (steps is not None and steps < 1) or not 0 <= seed < 2**32:
        raise InputError("--steps must be 1 or more, and --seed from 0 to 4294967295.")
    if threshold is not None and not 0 < threshold < 1:
        raise InputError("--threshold is a score between 0 and 1.")
    check_replaceable(out, overwrite, as_paths(labels))
    if report:
        check_report(Path(report), overwrite, [*as_paths(labels), out])
    earlier = open_model(init) if init else None
    # A pretrained trunk needs the gentler rates that it was first trained at.
    inherited = earlier.model.card.training if earlier and not recipe else {}
    changes = inherited.get("settings", {}) | {"turns": turns}  # The new labels decide the turns.
    if patch_size is not None:
        changes["patch_px"] = patch_size
    variants = load_recipe(recipe or "fast", **changes)
    data = Dataset.assemble(
        *open_labelled_sets(inputs, images, labels, val, val_labels),
        variants.usual,
        working_resolution,
        earlier.model.card.imagery if earlier else None,
        inputs.resolution,
        seed,
    )
    chosen, start = starting_point(
        variants, data, earlier.model if earlier else None, is_default=not recipe
    )
    duplicates = duplicate_rule(data.training, chosen.training, data.scale)
    usual = Length(Calibration().radius_px * data.scale.size, data.scale.in_metres)
    within = Length.parse(radius, "--radius") if radius else usual
    check_radius(within, data.validation)
    prior = earlier.model.card.calibration if earlier else Calibration()
    validator = Validator(
        data.validation, data.scale, within, hardware, duplicates, prior, threshold
    )
    settings = data.scale, chosen, earlier and earlier.sha256, seed, steps, budget_s, second_step
    targets = open_unlabelled(data, inputs, adapt_to)
    checkpoint = Checkpoint(out, repr((countgeo.__version__, data.digest, settings, targets)))
    deadline = started + budget_s - min(_SPARE_S, budget_s / 20)
    learning = Learning(
        data, chosen, start, validator, checkpoint, deadline, steps, seed, second_step
    )
    had_no_download = not (recipe or earlier or chosen.training.teacher)
    if adapt_to and chosen.training.teacher and not (earlier or second_step or data.counts_only):
        given = inputs.open_scenes(images)[0]
        learning = replace(learning, data=Teaching(learning, given, targets).dataset())
    elif adapt_to and not had_no_download:
        raise InputError(
            "--adapt-to needs a teacher, which learns from dots, with a recipe such as fast. It "
            "cannot go with --init or --second-step."
        )
    model, trainer = learning.run()
    calibration, accuracy = learning.calibrate(model)

    history = trainer.history
    how = {
        "countgeo_version": countgeo.__version__,
        "recipe": "compact"
        if had_no_download
        else Path(recipe or inherited.get("recipe", "fast")).stem,
        "settings": msgspec.to_builtins(trainer.training),
        "init_sha256": earlier and earlier.sha256,
        "seed": seed,
        "device": hardware.type,
        "images": len({item.scene.name for item in data.training}),
        "objects": sum(item.count for item in data.training),
        "inferred_objects": sum(area.count for area in learning.data.inferred),
        **{name: value for name, value in vars(history).items() if name != "done"},
    }
    card = Card(model.card.architecture, model.card.imagery, calibration, asdict(accuracy), how)
    finished = Model(card, model.network)
    with replacing(out) as draft:
        draft.write_bytes(finished.to_bytes())
        check_replaceable(out, overwrite)  # Another run may have finished meanwhile.
        keep_unless_model(out)
    checkpoint.remove()
    if report:
        from countgeo.reporting.accuracy import write_accuracy_report  # It is slow to import.

        counter = Counter(finished, data.scale, device)
        predictions = only_covered(list(predict_samples(counter, data.validation)))
        write_accuracy_report(
            Path(report), overwrite, out, card, counter, predictions, within, options=None
        )
    seconds = round(time.monotonic() - started, 1)
    return TrainResult(
        out, accuracy, calibration.threshold, str(data.scale), history.steps, seconds
    )
