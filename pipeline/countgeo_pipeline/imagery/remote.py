"""Scenes at URLs: the address that GDAL reads, and the name that is shown in its place."""

import ctypes
import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote

from rasterio import _base

from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.imagery.paths import for_gdal

_FILE_SYSTEMS = {"http": "/vsicurl/http://", "https": "/vsicurl/https://", "s3": "/vsis3/"}
# `Path` turns the // of a URL into /, so one slash is enough after a scheme at the start.
_REMOTE = re.compile(r'://|^[\w+.-]{2,}:/|(^|:"?)/vsi')
_SCHEME = re.compile(r"[^?]*?\w\w://?")
_CONNECTION = re.compile(
    r"(?i)(PG|MySQL|MSSQL|OCI|ODBC|HANA|GeoRaster|PLMosaic|PLScenes):(?=.*[=@])", re.DOTALL
)
"""The start of one of GDAL's connection strings, which may hold a password anywhere."""
_ANY_HOST = r"(\[[\da-fA-F:.]+\]|[\w.-]+)(:\d+)?([/?#]|$)"
_EVIDENT_HOST = r"(\[[\da-fA-F:.]+\]|localhost|[\w-]+(\.[\w-]+)+)(:\d+)?/"
"""A host and the start of a path, in a form that a part of a password is unlikely to have."""


@dataclass(frozen=True)
class _Url:
    scheme: str
    """With its `://`, and any prefix of GDAL's. It is empty for a path such as /vsis3/a.tif."""
    login: str = field(repr=False)
    """The user name and password."""
    location: str
    """The host and the path."""
    query: str = field(repr=False)
    """With its `?`, and any fragment."""

    @classmethod
    def parse(cls, url: str) -> "_Url":
        """Unlike `urlsplit`, this finds the end of a password that holds a bare `/`, `?` or `#`."""
        scheme = found[0] if (found := _SCHEME.match(url)) else ""
        rest, login = url.removeprefix(scheme), ""
        if scheme and re.match(r"[^/?#]*[:@]", rest):
            for host in (_EVIDENT_HOST, _ANY_HOST, "[^@]*$"):
                if found := re.match(rf"(?:(.*?)@)??(?={host})", rest, re.DOTALL):
                    login, rest = found[1] or "", rest[found.end() :]
                    break
        is_web = re.search("(https?|ftp)://?$", scheme, re.IGNORECASE)  # An S3 key may hold a #.
        location = re.split("[?#]" if is_web else "[?]", rest)[0]
        return cls(scheme, login, location, rest.removeprefix(location))


def is_remote(source: str) -> bool:
    """Whether this is a URL or a virtual path of GDAL's. A path into a local folder never is."""
    if not _REMOTE.search(source):
        return False
    first_folder = re.match("/*[^/]*", source)
    assert first_folder
    return not os.path.isdir(first_folder[0])  # noqa: PTH112


def is_connection_string(source: str) -> bool:
    """Whether this names a database, as `PG:dbname=farm` does, and not a local file."""
    return bool(_CONNECTION.match(source)) and not os.path.lexists(source)


def display_name(source: str) -> str:
    """The name to show and store: a path as it is, or a URL without its login and its query."""
    if is_connection_string(source):
        return source.partition(":")[0] + ":..."
    if not is_remote(source):
        return source
    url = _Url.parse(source)
    return url.scheme + url.location


def gdal_path(source: str) -> str:
    """GDAL's own name for a URL, or for an absolute path.

    Given the URL itself, rasterio would look for credentials through boto3 wherever that happens
    to be installed, and log them.
    """
    if source.startswith("/") and not is_remote(source):
        return for_gdal(source)
    scheme = source.partition("://")[0].lower()
    if scheme not in _FILE_SYSTEMS:
        return source
    url = _Url.parse(source)
    if scheme == "s3":
        return _FILE_SYSTEMS[scheme] + url.location + url.query
    # By the standard, such a URL names another host. Never guess where to send a password.
    if re.match(rf"([^/?#]*@)?{_ANY_HOST}", url.login) and re.search("[/?#]", url.login):
        raise SceneError(
            display_name(source),
            "has a URL that can be read in two ways. In its password, write /, ? and # as %2F, %3F "
            "and %23. After its host, write @ as %40.",
        )
    login = quote(url.login, safe="%:") + "@" if url.login else ""
    address = login + (url.location + url.query).replace(" ", "%20")
    if url.query:  # Otherwise GDAL would take the end of the query for the file's name.
        return "/vsicurl?url=" + quote(f"{scheme}://{address}", safe="")
    return _FILE_SYSTEMS[scheme] + address


def may_hold_urls(path: str) -> bool:
    """Whether a local file, such as a VRT, could send GDAL to a URL, itself or through another."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            start = file.read(1024)
            is_markup = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"<", b"{"))
            return is_markup and bool(re.search(rb"(?i)://|/vsi|\.vrt", start + file.read()))
    except OSError:  # GDAL cannot read it either, and says why.
        return False


def gdal_options(source: str) -> dict[str, object]:
    """GDAL's settings for a URL, or for a local file that refers to URLs."""
    options = {
        # Otherwise a process remembers a file's old bytes, or that it was missing, for ever.
        "CPL_VSIL_CURL_NON_CACHED": "/vsi",
        # GDAL's own threads would print their messages, with the URLs, and so would libcurl.
        "GDAL_NUM_THREADS": 1,
        "VRT_NUM_THREADS": 1,
        "CPL_CURL_VERBOSE": False,
        "GDAL_HTTP_MAX_RETRY": 4,
        "GDAL_HTTP_RETRY_DELAY": 0.5,
        "GDAL_HTTP_CONNECTTIMEOUT": 20,
        "GDAL_HTTP_TIMEOUT": 300,
    }
    if is_remote(source):
        # Listing a folder for side files costs more than asking for the few that matter. After a
        # query, their endings would be ignored, and the scene itself sent back as its own mask.
        options["GDAL_DISABLE_READDIR_ON_OPEN"] = "EMPTY_DIR" if "?" in source else "TRUE"
    return options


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
