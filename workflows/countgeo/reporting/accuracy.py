"""The report of `train` and of `evaluate`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch

from countgeo.counting.counter import Counter, tiling_for
from countgeo.counting.scoring import (
    SamplePrediction,
    blend_for,
    only_covered,
    predict_samples,
    score,
)
from countgeo.inputs.units import Length
from countgeo.reporting.charts import learning_curve, predicted_against_true
from countgeo.reporting.examples import choose, illustrate
from countgeo.reporting.page import write_page
from countgeo_models.card import Card
from countgeo_models.inference.devices import choose_precision
from countgeo_models.inference.predictor import Predictor
from countgeo_models.model_file import Model
from countgeo_pipeline.imagery import handles
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.labels.area import LabelledArea

_LONGEST_LIST = 8


def write_training_report(
    path: Path,
    model_path: Path,
    model: Model,
    samples: Sequence[LabelledArea],
    radius: Length,
    device: torch.device,
    overwrite: bool,
) -> None:
    """Count a finished model's validation ground once more, and report on it."""
    imagery = model.card.imagery
    predictor = Predictor(model, device, choose_precision("auto", device))
    scale = Scale(imagery.pixel_size, imagery.in_metres)
    counter = Counter(predictor, tiling_for(model.network, scale))
    try:
        predictions = only_covered(list(predict_samples(counter, samples)))
        write_accuracy_report(
            path, overwrite, model_path, model.card, counter, predictions, radius, options=None
        )
    finally:
        handles.close_all()


def write_accuracy_report(
    path: Path,
    overwrite: bool,
    model_path: Path,
    card: Card,
    counter: Counter,
    predictions: Sequence[SamplePrediction],
    radius: Length,
    options: Mapping[str, object] | None,
) -> None:
    """`options` are those of an evaluation. With none, the readings are of validation ground."""
    blend = blend_for(card)
    true, gsp, found = np.array(
        [(r.truth.count, r.gsp_count, len(r.points)) for r in predictions]
    ).T
    counts = blend.count(gsp, found)
    heads = {"gsp_count": gsp, "point_count": found} if blend.gsp and blend.pet else {}
    losses = card.training.get("losses")
    described = msgspec.to_builtins(card) | {"validation": {}}
    write_page(
        path,
        overwrite,
        "accuracy.html",
        title=model_path.name,
        is_validation=options is None,
        accuracy=score(predictions, blend, radius),
        count_is=str(blend),
        scale=str(counter.tiling.scale),
        curve=losses and learning_curve(losses, card.training.get("steps", len(losses))),
        scatter=predicted_against_true(true, {"count": counts, **heads}),
        examples=[
            illustrate(predictions, at, kind, counts[at], counter, radius)
            for at, kind in choose(true, counts).items()
        ],
        options=dict(_flattened(options or {})),
        card={part: dict(_flattened(values)) for part, values in described.items() if values},
    )


def _flattened(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, list | tuple):
            more = ["\N{HORIZONTAL ELLIPSIS}"] * (len(value) > _LONGEST_LIST)
            yield prefix + name, ", ".join([*map(_text, value[:_LONGEST_LIST]), *more])
        elif value is not None:
            yield prefix + name, _text(value)


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
