"""Scenes at URLs: how GDAL is to reach them, and keeping their secrets out of what is written."""

import ctypes
import logging
import re
from urllib.parse import quote

import rasterio
from rasterio import _base

_FILE_SYSTEMS = {"http": "/vsicurl/http://", "https": "/vsicurl/https://", "s3": "/vsis3/"}


def is_remote(source: str) -> bool:
    return "://" in source or source.startswith("/vsi")


def without_secrets(text: str) -> str:
    """Strip the password and the query, where a signed URL keeps its token, from every URL."""
    text = re.sub(r"(?<=:/)(/?)[^/\s]*@", r"\1", text)
    return re.sub(r"(?<=\S)\?[^\s'\"]+", "", text)


def display_name(source: str) -> str:
    """A path or a URL, as messages and outputs may show it."""
    return without_secrets(source) if re.match(r"/vsi|\w\w+:/", source) else source


def gdal_path(source: str) -> str:
    """GDAL's own name for a URL.

    Given the URL itself, rasterio would look for credentials through boto3 wherever that happens
    to be installed, and log them.
    """
    scheme, _, rest = source.partition("://")
    if scheme.lower() not in _FILE_SYSTEMS:
        return source
    if scheme.lower() != "s3" and "?" in rest:
        # GDAL's messages quote whatever follows the last slash, which must not be part of a token.
        return f"/vsicurl?url={quote(source, safe='')}"
    return _FILE_SYSTEMS[scheme.lower()] + rest


def gdal_options(source: str) -> dict[str, object]:
    return {
        # Listing a folder for side files costs more than asking for the few that matter. After a
        # query, their endings would be ignored, and the scene itself sent back as its own mask.
        "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR" if "?" in source else "TRUE",
        # Otherwise a process remembers a file's old bytes, or that it was missing, for ever.
        "CPL_VSIL_CURL_NON_CACHED": "/vsi",
        # These settings and rasterio's log hold for the calling thread, and not for GDAL's own.
        "GDAL_NUM_THREADS": 1,
        "GDAL_HTTP_MAX_RETRY": 4,
        "GDAL_HTTP_RETRY_DELAY": 0.5,
        "GDAL_HTTP_CONNECTTIMEOUT": 20,
        "GDAL_HTTP_TIMEOUT": 300,
    }


def entity_tag(path: str) -> str | None:
    """The ETag of a file that GDAL can reach, which its server changes whenever the file does.

    Only GDAL holds the credentials to ask for it, and rasterio does not wrap that call. It is found
    through rasterio's extension, which every system but Windows searches with its libraries.
    """
    gdal, strings = ctypes.CDLL(_base.__file__), ctypes.c_void_p
    if not hasattr(gdal, "VSIGetFileMetadata"):
        return None
    gdal.VSIGetFileMetadata.restype, gdal.CSLFetchNameValue.restype = strings, ctypes.c_char_p
    headers = strings(gdal.VSIGetFileMetadata(path.encode(), b"HEADERS", None))
    tag: bytes | None = gdal.CSLFetchNameValue(headers, b"ETag")
    gdal.CSLDestroy(headers)
    return tag.decode("latin-1") if tag else None


def censor_rasterio_logs() -> None:
    """rasterio passes GDAL's messages, with their URLs, to whatever log the caller has set up."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == rasterio.__name__:
            logging.getLogger(name).addFilter(_censor)  # A parent's filter would not apply.


def _censor(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True
