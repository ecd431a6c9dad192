"""Withholding GDAL's messages while it reads URLs, since they quote passwords and tokens."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import rasterio

_KNOWN_CAUSES = re.compile(
    r"HTTP (response|error) code ?: \d{3}\b|Could not resolve (host|proxy)|Failed to connect"
    r"|SSL certificate problem|[Tt]imed out|Range downloading not supported"
    r"|Access Denied|The specified (key|bucket) does not exist|No such file or directory"
    r"|does not exist in the file system|not recognized as being in a supported file format"
)
_is_muted = ContextVar("is_muted", default=False)


@contextmanager
def muted(when: bool) -> Iterator[None]:
    """Drop what rasterio logs in this thread. Inside a `rasterio.Env`, GDAL logs through it."""
    token = _is_muted.set(when or _is_muted.get())
    try:
        yield
    finally:
        _is_muted.reset(token)


def known_cause(error: BaseException) -> str:
    """One of a fixed list of phrases, which is all that may be shown of an error about a URL."""
    found = _KNOWN_CAUSES.search(f"{error.__cause__} {error}")
    return found[0] if found else "a request failed, or the file is damaged"


for _name in list(logging.root.manager.loggerDict):
    if _name.partition(".")[0] == rasterio.__name__:  # A parent's filter would not apply.
        logging.getLogger(_name).addFilter(lambda record: not _is_muted.get())
