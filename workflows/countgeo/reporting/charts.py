"""The charts of a model's report, as SVG."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from countgeo.reporting.page import data_url
from countgeo.reporting.pictures import encoded
from countgeo_pipeline.arrays import Floats

_INK, _FAINT = "#55625d", "#e3e7e4"
_COLOURS = {"count": "#1d6b5a", "gsp_count": "#d9822b", "point_count": "#b5338a"}
_MAX_VECTOR_MARKS = 1000


def learning_curve(losses: Sequence[float], steps: int) -> Markup:
    axes = _axes("step", "training loss")
    at = np.linspace(0, steps, len(losses) + 1)[1:]
    axes.plot(at, losses, color=_COLOURS["count"], linewidth=2, marker=".", markersize=4)
    axes.set_xlim(0, max(steps, 1) * 1.02)
    axes.set_ylim(bottom=min(0, *losses))
    return _as_url(axes)


def predicted_against_true(true: Floats, predicted: Mapping[str, Floats]) -> Markup:
    """A scatter plot, with `count` drawn on top of the two heads' counts."""
    axes = _axes("true count", "predicted count")
    everything = np.concatenate([[0, 1], true, *predicted.values()])
    limits = np.array([everything.min(), everything.max()]) + np.ptp(everything) * np.array(
        [-0.03, 0.05]
    )
    axes.axline((0, 0), slope=1, color=_INK, linewidth=0.8, linestyle=(0, (4, 3)))
    for name, values in predicted.items():
        is_main = name == "count"
        axes.scatter(
            true,
            values,
            s=26 if is_main else 12,
            color=_COLOURS[name],
            alpha=0.85 if is_main else 0.5,
            linewidths=0,
            label=name,
            zorder=3 + is_main,
            rasterized=len(true) > _MAX_VECTOR_MARKS,
        )
    axes.set(xlim=limits, ylim=limits)
    axes.legend(frameon=False, labelcolor=_INK, loc="upper left", handletextpad=0)
    return _as_url(axes)


def heat_map(values: Floats, colours: str) -> Markup:
    """An image with one pixel for each value from 0 to 1, as a data URL."""
    return encoded(matplotlib.colormaps[colours](values.clip(0, 1), bytes=True), lossless=True)


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(6, 4), layout="constrained").subplots()
    axes.set_xlabel(across, color=_INK)
    axes.set_ylabel(up, color=_INK)
    axes.spines[:].set_visible(False)
    axes.tick_params(colors=_INK, length=0)
    axes.grid(color=_FAINT)
    axes.set_axisbelow(True)
    return axes


def _as_url(axes: Axes) -> Markup:
    file = io.BytesIO()
    axes.figure.figure.savefig(file, format="svg", dpi=150, transparent=True)
    return data_url("image/svg+xml", file.getvalue())
