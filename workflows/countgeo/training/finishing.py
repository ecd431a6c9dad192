"""From the networks that training made to one calibrated model."""

import logging
from dataclasses import asdict, dataclass

import msgspec

from countgeo.counting.scoring import Accuracy, SamplePrediction
from countgeo.training.dataset import Dataset, learned_digests
from countgeo.training.fine_tuning import compare_with_start
from countgeo.training.learning import Learned
from countgeo.training.validation import Validator
from countgeo_models.card import Calibration, Card
from countgeo_models.model_file import Model
from countgeo_pipeline.labels.folds import digest_of, samples_of

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Finished:
    model: Model
    accuracy: Accuracy
    predictions: list[SamplePrediction]
    init_accuracy: Accuracy | None


def finish(learned: Learned, data: Dataset, validator: Validator, earlier: Card | None) -> Finished:
    """`earlier` is the card of the model of --init."""
    card, start, is_tuned = learned.start.card, None, True
    if earlier and _is_comparable(earlier, card):
        start, kept = compare_with_start(learned, validator)
        network, scored, validation = kept.network, kept.scored, kept.validation
        is_tuned = kept is not start
    else:
        if earlier:
            log.warning(
                "The new model has points or a working resolution that the model of --init lacks, "
                "so the two are not compared. Use countgeo evaluate to do so."
            )
        network, scored = learned.network, learned.scored
        validation = validator.validate(card, scored, validator.duplicates)
    validation = validator.with_intervals(card, scored, validation)
    calibration = validation.calibration
    if data.folds and is_tuned:
        calibration = validator.carried_over(Model(card, network), scored, data.folds, validation)
    seen = learned_digests(earlier)
    if earlier and any(sample.count and digest_of(sample) in seen for sample in data.scored):
        log.warning(
            "The model of --init has trained on these labels, so the figures are too good, and its "
            "own intervals are kept. For fair ones, label two or more new plots, or pass --val."
        )
        calibration = _with_margins_of(earlier.calibration, calibration)
    card = Card(card.architecture, card.imagery, calibration, asdict(validation.accuracy))
    return Finished(
        Model(card, network),
        validation.accuracy,
        validation.predictions,
        start.validation.accuracy if start else None,
    )


def summary_of(learned: Learned, data: Dataset, earlier: Card | None) -> dict[str, object]:
    """What a card records of the labels and of the run."""
    histories, samples = learned.histories, samples_of(data.training, data.scale)
    digests = {digest_of(sample) for sample in samples if sample.count}
    return {
        "settings": msgspec.to_builtins(learned.training),
        "images": len({item.scene.name for item in data.training}),
        "objects": sum(item.count for item in data.training),
        "sample_digests": sorted(learned_digests(earlier) | digests),
        "folds": len(data.folds),
        "steps": sum(history.steps for history in histories),
        "seconds": sum(history.seconds for history in histories),
        "waiting_s": sum(history.waiting_s for history in histories),
        "losses": [loss for history in histories for loss in history.losses],
    }


def _is_comparable(earlier: Card, new: Card) -> bool:
    """Whether the earlier model's weights would serve, as they are, in the new model's place."""
    gains_points = new.architecture.pet and not earlier.architecture.pet
    before, now = earlier.imagery, new.imagery
    is_rescaled = before.in_metres == now.in_metres and before.pixel_size != now.pixel_size
    return not (gains_points or is_rescaled)


def _with_margins_of(earlier: Calibration, calibration: Calibration) -> Calibration:
    names = ("margin", "gsp_margin", "rgb_margin", "rgb_gsp_margin")
    return msgspec.structs.replace(calibration, **{name: getattr(earlier, name) for name in names})
