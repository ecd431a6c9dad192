"""Whether a new run may build on an existing output, without losing any of its counts."""

from collections.abc import Iterable
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.geopackage import check_closed
from countgeo_pipeline.output.reader import LAYERS, Output
from countgeo_pipeline.output.scene_paths import ScenePath, missing_from, scene_paths
from countgeo_pipeline.output.settings import COUNT_SETTINGS, RunSettings
from countgeo_pipeline.output.updating import check_names_free

_FIX = "Pass --overwrite to replace it, or choose another --out."
_SHAPE_OPTIONS = ("fields_layer", "fields_crs", "inset")
"""Options that alter the fields' shapes. A message names them when the shapes have changed."""


def find_previous(path: Path, overwrite: bool) -> Output | None:
    """The output that is at `path`. Any other file there is refused, unless `overwrite`."""
    if not path.exists() or not path.stat().st_size:
        return None
    check_closed(path)
    try:
        output = Output.find(path)
    except InputError as error:
        if overwrite:
            return None
        raise InputError(f"{error} Or pass --overwrite to start again.") from None
    if output and output.has_known_format:
        return output
    if not output:
        check_names_free(path, LAYERS | {"run": "setting"})
    if overwrite:
        return None
    if output:
        raise InputError(f"{path} exists, and was written by a newer countgeo. {_FIX}")
    raise InputError(
        f"{path} exists, and was written by something other than countgeo, or has lost its run "
        "layer. Pass --overwrite to write into it, keeping your layers, or choose another --out."
    )


def check_extends(
    previous: Output, settings: RunSettings, scenes: list[str], model_is_bundled: bool
) -> None:
    """Refuse a run that counts differently from the previous one, or leaves out a scene of it."""
    was, now = previous.run_rows, settings.to_rows()
    has_other_weights = was.get("model_sha256") != settings.model_sha256
    if model_is_bundled and was.get("model") == settings.model and has_other_weights:
        raise InputError(
            f"The bundled model {settings.model} has changed since {previous.path} was counted "
            "with it, and one output cannot mix the counts of two models. Count again with "
            "--overwrite, or choose another --out."
        )
    names = [*COUNT_SETTINGS, *(["precision"] if settings.precision != "auto" else [])]
    if changed := [name for name in names if was.get(name, "") != now[name]]:
        raise InputError(
            f"{previous.path} holds counts made with {_difference(changed[0], was, now)}. They "
            f"would be lost. {_FIX}"
        )
    if dropped := missing_from(scene_paths(scenes, previous.path), _counted(previous)):
        name, _, path = dropped[0]
        example = f"{path} (here {name} is another file)" if name in scenes else name
        raise InputError(
            f"{previous.path} holds the counts of {len(dropped)} scenes that this run leaves out, "
            f"such as {example}. They would be lost. {_FIX}"
        )


def has_counts_of(previous: Output, scenes: Iterable[str]) -> bool:
    counted = _counted(previous)
    return len(missing_from(scene_paths(scenes, previous.path), counted)) < len(counted)


def _counted(previous: Output) -> list[ScenePath]:
    try:
        return sorted(scene.path for scene in previous.scenes if scene.is_done)
    except InputError:
        previous.check_unchanged()
        return []  # The scenes layer is gone or damaged, and this run will write it again.


def _difference(name: str, was: dict[str, str], now: dict[str, str]) -> str:
    if name == "model_sha256":
        return f"another model ({was.get('model')}, as it was then)"
    if name != "fields_sha256":
        return f"{name} {was.get(name) or 'unset'}, and this run has {now[name] or 'none'}"
    if not was.get(name):
        return "no fields, and this run has some"
    fields = f"the fields of {was.get('fields')}"
    if not now[name]:
        return f"{fields}, and this run has none"
    causes = [
        f"--{option.replace('_', '-')} was {was.get(option) or 'unset'} and is now "
        f"{now[option] or 'unset'}"
        for option in _SHAPE_OPTIONS
        if was.get(option, "") != now[option]
    ]
    return "; ".join([f"{fields}, whose shapes differ from this run's", *causes])
