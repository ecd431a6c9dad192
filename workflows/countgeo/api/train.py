"""The `train` function."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

import countgeo
from countgeo.counting.allocator import keep_freed_memory
from countgeo.counting.scoring import Accuracy, check_radius
from countgeo.errors import InputError
from countgeo.inputs.destinations import check_replaceable
from countgeo.inputs.model_store import DEFAULT_MODEL, keep_unless_model, open_model
from countgeo.inputs.options import Inputs, Labels, PathLike, as_paths
from countgeo.inputs.units import Length, parse_seconds
from countgeo.reporting.page import check_report
from countgeo.training.adapt import duplicate_rule
from countgeo.training.checkpoint import Checkpoint
from countgeo.training.dataset import Dataset, open_labelled_sets
from countgeo.training.fine_tuning import SHARES
from countgeo.training.finishing import finish, summary_of
from countgeo.training.learning import Learning
from countgeo.training.recipe import Training, load_recipe
from countgeo.training.start import starting_point, teacher_if_kept
from countgeo.training.teaching import TeachersPoints, Teaching
from countgeo.training.trainer import reporting_divergence
from countgeo.training.unlabelled import open_unlabelled
from countgeo.training.validation import Validator
from countgeo_models.card import Calibration
from countgeo_models.inference.devices import choose_device
from countgeo_models.inference.torch_runtime import reporting_gpu_memory
from countgeo_models.model_file import Model
from countgeo_models.training.augment import Turns
from countgeo_pipeline.imagery.handles import closing_rasters
from countgeo_pipeline.imagery.sources import Sources, as_list
from countgeo_pipeline.output.files import replacing

_SPARE_S = 10
"""Kept out of --max-time for starting Python and saving, up to a twentieth of that time."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class TrainResult:
    out: Path
    validation: Accuracy
    """Out of sample. The biases are those that calibration then set out to correct."""
    threshold: float
    working_resolution: str
    steps: int
    seconds: float
    init_validation: Accuracy | None = None
    """That of the model of `init`, on the same samples."""


@closing_rasters()
@reporting_gpu_memory()
@reporting_divergence()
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
    earlier_card = earlier.model.card if earlier else None
    # A pretrained trunk needs the gentler rates that it was first trained at.
    inherited = earlier.model.card.training if earlier and not recipe else {}
    changes = inherited.get("settings", {}) | {"turns": turns}  # The new labels decide the turns.
    if patch_size is not None:
        changes["patch_px"] = patch_size
    variants = load_recipe(recipe or "fast", **changes)
    labelled, given = open_labelled_sets(inputs, images, labels, val, val_labels)
    if not earlier:
        variants = teacher_if_kept(variants, labelled, working_resolution, patch_size)
    data = Dataset.assemble(
        labelled,
        given,
        variants.usual,
        working_resolution,
        earlier_card,
        inputs.resolution,
        seed,
    )
    earlier_model = Model(earlier.model.card, earlier.model.network) if earlier else None
    chosen, start = starting_point(variants, data, earlier_model, is_default=not recipe)
    log.info("Using %s.", hardware.description)
    validator = _validator(data, chosen.training, radius, hardware.name, threshold)
    settings = data.scale, chosen, earlier and earlier.sha256, seed, steps, budget_s, second_step
    targets = open_unlabelled(data, inputs, adapt_to)
    deadline = started + budget_s - min(_SPARE_S, budget_s / 20)
    had_no_download = not (recipe or earlier or chosen.training.teacher)
    taught = TeachersPoints()
    if chosen.training.teacher and not (earlier or second_step or data.counts_only):
        teaching = Teaching(data, chosen.training, validator, deadline, steps, seed)
        taught = teaching.label(inputs.open_scenes(images)[0], targets)
    elif adapt_to and not had_no_download:
        raise InputError(
            "--adapt-to needs a teacher, which learns from dots, with a recipe such as fast. It "
            "cannot go with --init or --second-step, or where the teacher is itself the model."
        )
    identity = countgeo.__version__, data.digest, settings, targets, bool(taught)
    checkpoint = Checkpoint(out, repr(identity))
    learned = Learning(
        data, chosen, start, taught, validator, checkpoint, deadline, steps, seed, second_step
    ).run(scoring_passes=(len(SHARES) if earlier else 1) + bool(chosen.training.rgb_share))

    finished = finish(learned, data, validator, earlier_card)

    how = {
        "countgeo_version": countgeo.__version__,
        "recipe": "compact"
        if had_no_download
        else Path(recipe or inherited.get("recipe", "fast")).stem,
        "init_sha256": earlier and earlier.sha256,
        "seed": seed,
        "device": hardware.name.partition(":")[0],
        "inferred_objects": sum(area.count for area in taught.together),
        **summary_of(learned, data, earlier_card),
    }
    card, accuracy = msgspec.structs.replace(finished.model.card, training=how), finished.accuracy
    model = Model(card, finished.model.network)
    with replacing(out) as draft:
        draft.write_bytes(model.to_bytes())
        check_replaceable(out, overwrite)  # Another run may have finished meanwhile.
        keep_unless_model(out)
    checkpoint.remove()
    if report:
        from countgeo.reporting.accuracy import write_accuracy_report  # It is slow to import.

        write_accuracy_report(
            Path(report),
            overwrite,
            out,
            card,
            validator.counter(model),
            finished.predictions,
            accuracy,
            validator.radius,
            options=None,
        )
    seconds = round(time.monotonic() - started, 1)
    return TrainResult(
        out,
        accuracy,
        card.calibration.threshold,
        str(data.scale),
        card.training["steps"],
        seconds,
        finished.init_accuracy,
    )


def _validator(
    data: Dataset,
    training: Training,
    radius: str | None,
    device: str,
    threshold: float | None,
) -> Validator:
    usual = Length(Calibration().radius_px * data.scale.size, data.scale.in_metres)
    within = Length.parse(radius, "--radius") if radius else usual
    check_radius(within, data.scored)
    scene = data.scored[0].scene
    pixel_m = scene.resolution_m if within.in_metres else None
    radius_px = within.size / (pixel_m or 1) / data.scale.pixels_of(scene)[0]
    duplicates = duplicate_rule(data.training, training, data.scale)
    return Validator(data.scale, within, radius_px, device, duplicates, threshold)
