"""The `evaluate` function."""

from pathlib import Path
from typing import Any

from countgeo.counting.counter import counting_on_all_cores
from countgeo.counting.scoring import (
    Evaluation,
    check_radius,
    join_pieces,
    only_covered,
    predict_samples,
    score,
    score_each,
)
from countgeo.inputs.model_store import open_model
from countgeo.inputs.options import Inputs, Labels, PathLike
from countgeo.inputs.units import Length
from countgeo.progress import progress
from countgeo.reporting.page import check_report
from countgeo_pipeline.imagery.handles import closing_rasters
from countgeo_pipeline.imagery.sources import Sources, as_list
from countgeo_pipeline.labels.by_field import cut_by_field


@closing_rasters()
def evaluate(
    images: Sources,
    labels: Labels = None,
    *,
    model: PathLike | None = None,
    radius: str | None = None,
    precision: str = "auto",
    device: str = "auto",
    report: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Evaluation:
    """Score a model's counts, for each image or each field, and its points, against labels.

    The arguments are the options of `countgeo evaluate`.
    """
    inputs, stored, images = Inputs(**options), open_model(model), as_list(images)
    card = stored.model.card
    if report:
        check_report(Path(report), overwrite)
    samples, scale = inputs.open_labelled_for(card.imagery, images, labels)
    if samples[0].total is None and (fields := inputs.open_fields()):
        samples = cut_by_field(samples, fields)
    default = Length(card.calibration.radius_px * scale.size, scale.in_metres)
    within = Length.parse(radius, "--radius") if radius else default
    check_radius(within, samples)

    scenes, predictions = [sample.scene for sample in samples], []
    with counting_on_all_cores(stored.model, scale, device, precision, scenes=scenes) as counter:
        with progress("Evaluating") as advance:
            for found in predict_samples(counter, samples):
                predictions.append(found)
                advance(len(predictions) / len(samples), f"{len(predictions)} of {len(samples)}")
        predictions = only_covered(join_pieces(predictions))
        accuracy = score(predictions, counter.blend, within)
        if report:
            from countgeo.reporting.accuracy import write_accuracy_report  # Slow to import.

            given = {"images": images, "labels": labels, **options, "precision": counter.precision}
            shown: dict[str, object] = {"model": stored.name, "model_sha256": stored.sha256}
            shown |= {name: value for name, value in given.items() if value}
            write_accuracy_report(
                Path(report),
                overwrite,
                stored.path,
                card,
                counter,
                predictions,
                accuracy,
                within,
                shown,
            )
    return Evaluation(**vars(accuracy), rows=score_each(predictions, counter.blend))
