"""The options that several commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def _repeatable(name: str, metavar: str, text: str) -> Decorator:
    """An option whose value is a list only if it is repeated."""

    def value(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
        return list(values) if values[1:] else next(iter(values), None)

    return click.option(name, multiple=True, callback=value, metavar=metavar, help=text)


def _band_numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(number) for number in text.split(","))
    except ValueError:
        raise ValueError(f"{text!r} is not a list of band numbers, such as 3,2,1.") from None


model = click.option(
    "--model", metavar="FILE", help="The model.  [default: $COUNTGEO_MODEL, then model.safetensors]"
)
device = click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
precision = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "bf16", "fp16"], case_sensitive=False),
    default="auto",
    help="auto chooses for the hardware and the model.",
)
radius = click.option(
    "--radius", metavar="6m|10px", help="How near a point must be to a label to match it."
)
report = click.option("--report", metavar="FILE.html", help="Also write a report.")
subdataset = click.option(
    "--subdataset", type=int, metavar="N", help="The image to read, where a file holds several."
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")

mosaics = _together(
    click.option(
        "--overlap",
        type=click.Choice(["once", "separate"], case_sensitive=False),
        help="Count an overlap once, or count each scene alone.",
    ),
    click.option("--group-by", metavar="folder|REGEX", help="Make one mosaic of each flight."),
)

fields = _together(
    click.option("--fields", metavar="FILE", help="Polygons that each get a count."),
    click.option("--fields-layer", metavar="NAME", help="Their layer, where the file has several."),
    click.option(
        "--fields-crs", metavar="CRS", help="Their CRS, where the file's is missing or wrong."
    ),
    click.option("--id-column", metavar="NAME", help="The column that becomes field_id."),
    click.option(
        "--inset", type=float, default=0, metavar="METRES", help="Trim each field's border."
    ),
)

scenes = _together(
    click.option(
        "--bands", type=_band_numbers, metavar="1,2,3", help="The bands to read, in order."
    ),
    click.option(
        "--value-range", type=float, nargs=2, metavar="BLACK WHITE", help="Such as 0 4095."
    ),
    click.option(
        "--resolution",
        type=float,
        metavar="METRES",
        help="The pixel size of images, or of a model's training images, that have no CRS.",
    ),
    click.option(
        "--scene-crs", metavar="CRS", help="The CRS of images that have only a world file."
    ),
    subdataset,
)

exports = _together(
    click.option("--csv", metavar="FILE", help="Also write the counts as CSV."),
    click.option("--parquet", metavar="FILE", help="Also write the counts as GeoParquet."),
    click.option("--density", metavar="FILE", help="Also write the count map as a GeoTIFF."),
)

labels = _together(
    _repeatable(
        "--labels",
        "PATH",
        "A file, or a folder of files named after the images. Repeatable: later labels add to "
        "earlier ones, or correct them.  [default: beside the images]",
    ),
    _repeatable("--labels-layer", "NAME", "Their layer or sheet, if there are several."),
    _repeatable("--labels-crs", "CRS", "Their CRS, where the file's is missing or wrong."),
    click.option(
        "--class",
        "classes",
        multiple=True,
        metavar="NAME",
        help="Keep only this class. Repeatable.",
    ),
    _repeatable(
        "--regions",
        "FILE",
        "Polygons inside which the labels are complete. Give one for all --labels, or one for "
        "each, in order.",
    ),
    _repeatable("--regions-layer", "NAME", "Their layer, where the file has several."),
    click.option(
        "--unlabelled",
        type=click.Choice(["empty", "unknown"], case_sensitive=False),
        help="What an area with no labels means.",
    ),
    click.option(
        "--count-column", metavar="NAME", help="The hand counts, in --fields or in --labels."
    ),
)
