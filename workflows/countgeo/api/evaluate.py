"""The `evaluate` function."""

from pathlib import Path
from typing import Unpack

from countgeo.counting.counter import Counter, tiling_for
from countgeo.counting.scoring import (
    Accuracy,
    blend_for,
    check_radius,
    only_covered,
    predict_samples,
    score,
)
from countgeo.errors import InputError
from countgeo.inputs.compatibility import working_scale
from countgeo.inputs.model_store import open_model
from countgeo.inputs.options import Inputs, LabelKeywords, PathLike, prepare_areas
from countgeo.inputs.units import Length
from countgeo.progress import progress
from countgeo.reporting.page import check_report
from countgeo_models.inference.devices import choose_device, choose_precision
from countgeo_models.inference.predictor import Predictor
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.imagery import handles
from countgeo_pipeline.imagery.sources import Sources, as_list
from countgeo_pipeline.labels.area import LabelledArea


def evaluate(
    images: Sources,
    labels: PathLike | None = None,
    *,
    model: PathLike | None = None,
    radius: str | None = None,
    precision: str = "auto",
    device: str = "auto",
    report: PathLike | None = None,
    overwrite: bool = False,
    **reading: Unpack[LabelKeywords],
) -> Accuracy:
    """Score a model's counts, for each image or each field, and its points, against labels.

    The arguments are the options of `countgeo evaluate`.
    """
    inputs, stored, hardware = Inputs(**reading), open_model(model), choose_device(device)
    card, network, images = stored.model.card, stored.model.network, as_list(images)
    if report:
        check_report(Path(report), overwrite)
    try:
        samples = inputs.open_labelled(images, labels)
        scale = working_scale(card.imagery, [sample.scene for sample in samples], inputs.resolution)
        samples = prepare_areas(samples, card.imagery, scale)
        if not inputs.count_column and (fields := inputs.open_fields()):
            samples = _by_field(samples, fields)
        usual = Length(card.calibration.radius_px * scale.size, scale.in_metres)
        within = Length.parse(radius, "--radius") if radius else usual
        check_radius(within, samples)

        precision = choose_precision(precision, hardware)
        counter = Counter(Predictor(stored.model, hardware, precision), tiling_for(network, scale))
        predictions = []
        with progress("Evaluating") as advance:
            for found in predict_samples(counter, samples):
                predictions.append(found)
                advance(len(predictions) / len(samples), f"{len(predictions)} of {len(samples)}")
        predictions = only_covered(predictions)
        if report:
            from countgeo.reporting.accuracy import write_accuracy_report  # Slow to import.

            given = {"images": images, "labels": labels, **reading, "precision": precision}
            options: dict[str, object] = {"model": stored.name, "model_sha256": stored.sha256}
            options |= {name: value for name, value in given.items() if value}
            write_accuracy_report(
                Path(report), overwrite, stored.path, card, counter, predictions, within, options
            )
    finally:
        handles.close_all()
    return score(predictions, blend_for(card), within)


def _by_field(labelled: list[LabelledArea], fields: Fields) -> list[LabelledArea]:
    """The labelled part of each field, on each image."""
    if labelled[0].total is not None:
        raise InputError(
            "One count for each image cannot be shared among --fields. Leave them out."
        )
    fields.check_against([item.scene for item in labelled])
    samples: list[LabelledArea] = []
    for item in labelled:
        scene = item.scene
        shapes = fields.near(scene.footprint(scene.crs), scene.crs)[1]
        samples += map(item.within, scene.shapes_to_pixels(shapes, scene.crs))
    if not (samples := [sample for sample in samples if sample.region.area >= 1]):
        raise InputError(f"No field in {fields.path} lies on labelled ground.")
    return samples
