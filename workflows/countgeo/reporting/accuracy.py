"""The report of `train` and of `evaluate`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from countgeo.counting.counter import Counter
from countgeo.counting.scoring import Accuracy, SamplePrediction
from countgeo.inputs.units import Length
from countgeo.reporting.charts import learning_curve, predicted_against_true
from countgeo.reporting.examples import choose, illustrate
from countgeo.reporting.page import write_page
from countgeo_models.card import Card
from countgeo_pipeline.imagery.remote import display_name

_LONGEST_LIST = 8


def write_accuracy_report(
    path: Path,
    overwrite: bool,
    model_path: Path,
    card: Card,
    counter: Counter,
    predictions: Sequence[SamplePrediction],
    accuracy: Accuracy,
    radius: Length,
    options: Mapping[str, object] | None,
) -> None:
    """Write the report. `options` are those given to `evaluate`, or None for `train`."""
    blend = counter.blend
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
        accuracy=accuracy,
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
    """An option's value as text. An image may be a URL, which is shown by its name."""
    return f"{value:.6g}" if isinstance(value, float) else display_name(str(value))
