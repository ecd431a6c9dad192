"""Listing the layers in a vector file, a zip archive or a folder, and choosing one."""

import os
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyogrio
from pyogrio.errors import DataSourceError

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.paths import for_pyogrio
from countgeo_pipeline.imagery.sources import files_under

_SUFFIXES = {".shp", ".gpkg", ".geojson", ".json", ".kml", ".kmz", ".fgb", ".gml", ".tab", ".mif"}
_SUFFIXES |= {".sqlite", ".gpx", ".dxf"}
_OUTPUT_LAYERS = {"counts", "points", "scenes", "run"}


@dataclass(frozen=True)
class Dataset:
    """A vector file, or a folder that GDAL reads as one, such as a file geodatabase."""

    path: Path
    """The dataset, or the archive or folder that holds it."""
    member: str | None = None
    """Its path within that archive or folder."""

    @property
    def source(self) -> str:
        """The name to give to pyogrio."""
        if self.member and self.path.is_dir():
            return for_pyogrio(self.path / self.member)
        return for_pyogrio(self.path, self.member)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.member or self.path.name).suffix.lower()

    def head(self, length: int) -> tuple[bytes, int]:
        """The file's first bytes, and its whole size."""
        if self.member and not self.path.is_dir():
            with zipfile.ZipFile(self.path) as archive:
                info = next(i for i in archive.infolist() if _posix(i.filename) == self.member)
                with archive.open(info) as packed:
                    return packed.read(length), info.file_size
        with (self.path / (self.member or "")).open("rb") as file:
            return file.read(length), file.seek(0, os.SEEK_END)


@dataclass(frozen=True)
class VectorLayer:
    dataset: Dataset
    index: int
    name: str


def choose_layer(path: Path, wanted: str | None, how_to_choose: str, of_output: str) -> VectorLayer:
    """The layer named `wanted`, or the only one. From an output of countgeo, it is `of_output`."""
    layers, names = [], set()
    for dataset in _datasets(path):
        for index, (name, geometry_type) in enumerate(_list_layers(dataset)):
            names.add(name)
            layers += [VectorLayer(dataset, index, name)] if geometry_type else []
    choices = dict(zip(_unique_names(layers), layers, strict=True))
    if not choices:
        raise InputError(f"{path} holds no geometry. Export it from a GIS as a GeoPackage.")
    if not wanted and len(choices) == 1:
        return layers[0]
    if not wanted and names >= _OUTPUT_LAYERS and len({layer.dataset for layer in layers}) == 1:
        wanted = of_output
    if wanted not in choices:
        raise InputError(f"{path} has the layers {', '.join(choices)}. {how_to_choose}.")
    return choices[wanted]


def _datasets(path: Path) -> list[Dataset]:
    """GDAL itself looks only at the top of an archive or a folder, and for one format there."""
    if path.is_dir():
        files = [file.relative_to(path).as_posix() for file in files_under(path)]
    elif path.suffix.lower() == ".zip":
        if not zipfile.is_zipfile(path):
            raise OSError("it is not a whole zip archive")
        with zipfile.ZipFile(path) as archive:
            files = list(map(_posix, archive.namelist()))
    else:
        return [Dataset(path)]
    members = set()
    for file in map(PurePosixPath, files):
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith("."):
            members.add(str(file))
        elif file.parent.suffix.lower() == ".gdb" and not file.name.startswith("."):
            members.add(str(file.parent))
    whole = Dataset(path, None if path.is_dir() else "")
    return [Dataset(path, member) for member in sorted(members)] or [whole]


def _list_layers(dataset: Dataset) -> list[list[str]]:
    try:
        return list(pyogrio.list_layers(dataset.source))
    except DataSourceError:
        if dataset.member and dataset.suffix == ".json":  # It is not GeoJSON, but metadata.
            return []
        raise


def _unique_names(layers: list[VectorLayer]) -> Iterator[str]:
    """Layers that share a name get their file's path too and, if that is not enough, a number."""
    named, per_file = Counter(x.name for x in layers), Counter(x.dataset for x in layers)
    used: Counter[str] = Counter()
    for layer in layers:
        name, member = layer.name, layer.dataset.member
        if named[name] > 1 and member:
            name = member if per_file[layer.dataset] == 1 else f"{member}/{name}"
        used[name] += 1
        yield name if used[name] == 1 else f"{name} ({used[name]})"


def _posix(name: str) -> str:
    """Some Windows programs write backslashes in a zip archive. GDAL reads them as slashes."""
    return str(PurePosixPath(name.replace("\\", "/")))
