"""Spelling a local path for GDAL, pyogrio and SQLite, so that each opens that very file.

Each would otherwise read some paths as URIs or as connection strings. pyarrow does too, so it is
given open files.
"""

import os
from pathlib import Path, PurePath
from urllib.parse import quote, urlencode

import pyogrio.raw
import pyogrio.util


class _Verbatim(str):
    """A name that pyogrio must pass to GDAL as it is."""

    def __str__(self) -> str:
        return self


def for_gdal(path: str | Path) -> str:
    """GDAL gives meaning to how a name starts, as in `GPKG:a.gpkg`, `{a}.json` or `/vsizip/a`."""
    name = os.fspath(path)
    return f"/.{name}" if name.startswith("/vsi") else os.path.join(os.curdir, name)  # noqa: PTH118


def for_pyogrio(path: Path, member: str | None = None) -> str:
    """The name of a file or folder or, with `member`, of a file inside a zip archive."""
    name = for_gdal(path)
    return _Verbatim(name if member is None else f"/vsizip/{name}/{member}")


def sqlite_uri(path: PurePath, **parameters: object) -> str:
    """The URI of an absolute path. SQLite refuses a host, so a UNC path's goes in the path."""
    name = quote(os.fsencode(path.as_posix()))
    return f"file://{'' if name.startswith('/') else '/'}{name}?{urlencode(parameters)}"


def _parse_unless_verbatim(path: str | Path) -> str:
    return path[:] if isinstance(path, _Verbatim) else str(_pyogrio_parse(path))


# pyogrio parses every path as a URI: it cuts one at `!` or `;`, and takes a folder named a.zip for
# an archive. It has no way to turn that off, so its parser is wrapped. Other callers see no change.
_pyogrio_parse = pyogrio.util.vsi_path
pyogrio.util.vsi_path = pyogrio.raw.vsi_path = _parse_unless_verbatim
