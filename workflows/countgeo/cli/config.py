"""`--config FILE.toml`, which gives any command's options."""

import tomllib
from pathlib import Path
from typing import Any

import click


def _load(ctx: click.Context, param: click.Parameter, path: Path | None) -> None:
    """Settings stand at the top of the file, or in a table named after their command."""
    if path is None:
        return
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        hint = (
            "Put a Windows path in single quotes."
            if "\\" in path.read_text(errors="replace")
            else ""
        )
        raise click.BadParameter(f"{path} is not a UTF-8 TOML file: {error}. {hint}") from None
    root = ctx.find_root().command
    commands = root.commands if isinstance(root, click.Group) else {}
    settings = {key: value for key, value in document.items() if not isinstance(value, dict)}
    for name, table in document.items():
        if isinstance(table, dict) and name.lower() not in commands:
            raise click.BadParameter(f"{path} has a table [{name}], and there is no such command.")
        if isinstance(table, dict) and name.lower() == ctx.command.name:
            settings |= table
    ctx.default_map = dict(_default(ctx, path, key, value) for key, value in settings.items())


def _default(ctx: click.Context, path: Path, key: str, value: Any) -> tuple[str, Any]:
    spelled = key.lower().replace("_", "-")
    for param in ctx.command.params:
        negated = f"--{spelled}" in param.secondary_opts
        if (
            param.name
            and param.expose_value
            and (negated or {spelled, f"--{spelled}"} & set(param.opts))
        ):
            break
    else:
        raise click.BadParameter(f"{path} sets {key}, and {ctx.command.name} has no such option.")
    if negated:
        return param.name, not click.BOOL.convert(str(value), param, ctx)
    # As text, a value meets the same checks as on the command line.
    texts = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    return param.name, texts if param.multiple or param.nargs != 1 else ",".join(texts)


config = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_load,
    is_eager=True,
    expose_value=False,
    help="A TOML file of options. Those on the command line win.",
)
