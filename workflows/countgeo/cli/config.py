"""`--config FILE.toml`, which gives any command's options."""

import os
import tomllib
from pathlib import Path
from typing import Any

import click

_WINDOWS_PATH = "Put a Windows path in single quotes."
_ALSO_READS = {"inspect": "infer"}
"""`inspect` checks a job before it runs, so it reads the job's own file."""


def _load(ctx: click.Context, param: click.Parameter, name: str | None) -> None:
    """Settings stand at the top of the file, or in a table named after their command."""
    if name is None:
        return
    if not os.path.exists(name) or (path := Path(name)).is_dir():  # noqa: PTH110 (any length)
        from countgeo_pipeline.imagery.remote import display_name  # GDAL is slow to import.

        raise click.BadParameter(f"{display_name(name)} does not exist, or is not a local file.")
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        hint = _WINDOWS_PATH if b"\\" in path.read_bytes() else "Correct it."
        raise click.BadParameter(f"{path} is not a UTF-8 TOML file: {error}. {hint}") from None
    root = ctx.find_root().command
    commands = root.commands if isinstance(root, click.Group) else {}
    top = {key: value for key, value in document.items() if not isinstance(value, dict)}
    tables = {name: table for name, table in document.items() if name not in top}
    for name in tables:
        if name.lower() not in commands:
            raise click.BadParameter(f"{path} has a table [{name}], and there is no such command.")
    other = commands.get(_ALSO_READS.get(ctx.command.name or "", ""))
    defaults = _defaults(ctx, path, _shared_keys(other, ctx.command, top))
    for command in filter(None, (other, ctx.command)):
        for name, table in tables.items():
            if name.lower() == command.name:
                defaults |= _defaults(ctx, path, _shared_keys(command, ctx.command, table))
    ctx.default_map = defaults


def _shared_keys(
    other: click.Command | None, reader: click.Command, table: dict[str, Any]
) -> dict[str, Any]:
    """`table` without the keys that `other` has as options and `reader` lacks."""
    return {
        key: value
        for key, value in table.items()
        if _param(reader, key) or not (other and _param(other, key))
    }


def _spelled(key: str) -> str:
    return key.lower().replace("_", "-")


def _param(command: click.Command, key: str) -> click.Parameter | None:
    names = {_spelled(key), f"--{_spelled(key)}"}
    params = (p for p in command.params if p.expose_value and names & {*p.opts, *p.secondary_opts})
    return next(params, None)


def _defaults(ctx: click.Context, path: Path, table: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, value in table.items():
        name, default = _default(ctx, path, key, value)
        if name in defaults:
            raise click.BadParameter(f"{path} sets {key} twice, in two spellings. Keep one.")
        defaults[name] = default
    return defaults


def _default(ctx: click.Context, path: Path, key: str, value: Any) -> tuple[str, Any]:
    param = _param(ctx.command, key)
    if not (param and param.name):
        raise click.BadParameter(f"{path} sets {key}, and {ctx.command.name} has no such option.")
    if f"--{_spelled(key)}" in param.secondary_opts:
        return param.name, not click.BOOL.convert(str(value), param, ctx)
    # As text, a value meets the same checks as on the command line.
    texts = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    if min("".join(texts), default=" ") < " ":  # In double quotes, \t is a tab.
        raise click.BadParameter(f"{path} has a control character in {key}. {_WINDOWS_PATH}")
    # Expand ~, as a shell would.
    texts = [
        f"{Path.home()}{text[1:]}" if text.startswith(("~/", "~\\")) else text for text in texts
    ]
    return param.name, texts if param.multiple or param.nargs != 1 else ",".join(texts)


config = click.option(
    "--config",
    metavar="FILE",
    callback=_load,
    is_eager=True,
    expose_value=False,
    help="A TOML file of options. Those on the command line win.",
)
