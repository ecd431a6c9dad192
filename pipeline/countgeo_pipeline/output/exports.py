"""The files that are made from a finished output: CSV, GeoParquet and the density raster."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.remote import is_remote
from countgeo_pipeline.imagery.sources import as_glob
from countgeo_pipeline.output.count_maps import TilePosition
from countgeo_pipeline.output.density import write_density
from countgeo_pipeline.output.files import (
    check_destination,
    explaining,
    file_state,
    keep_dated_copy,
    remove_drafts,
    replacing,
)
from countgeo_pipeline.output.journal import EXPORTS, Journal
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.output.table_files import write_csv, write_parquet
from countgeo_pipeline.tiling.count_map import CountMap

_SUFFIXES = {"csv": (".csv",), "parquet": (".parquet", ".geoparquet"), "density": (".tif", ".tiff")}
_LABEL = r"[\w-]"

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Exports:
    csv: Path | None
    parquet: Path | None
    density: Path | None

    @classmethod
    def check(cls, inputs: Iterable[str | Path | None], **paths: str | Path | None) -> "Exports":
        """Refuse unusable paths. `inputs` are the files, folders and globs that are read."""
        chosen, inputs = {name: Path(p) if p else None for name, p in paths.items()}, list(inputs)
        for name, path in chosen.items():
            if path:
                check_destination(path, inputs, f"--{name}")
                if path.suffix.lower() not in _SUFFIXES[name]:
                    raise InputError(f"--{name} {path} must end in {_SUFFIXES[name][0]}.")
        if density := chosen["density"]:
            _check_not_a_scene(density, [Path(i) for i in inputs if i and not is_remote(str(i))])
        return cls(**chosen)

    def write(self, out: Path, journal: Journal) -> list[Path]:
        """Bring each file up to date. If someone else wrote or changed it, keep a dated copy."""
        if not (self.csv or self.parquet or self.density):
            return []
        written, paths = json.loads(journal.recall(EXPORTS) or "{}"), []
        for path, write in self._files(Output.open(out)):
            paths.append(path)
            name = str(path.resolve())
            made_from, as_written = written.get(name, ("", ""))
            if (made_from, as_written) == (file_state(out), file_state(path)):
                continue
            remove_drafts(path)
            with explaining(path), replacing(path) as draft:
                write(draft)
                if file_state(path) not in ("", as_written):
                    keep_dated_copy(path, "was not as countgeo left it")
            written[name] = file_state(out), file_state(path)
            journal.note(EXPORTS, json.dumps(written))
        return paths

    def _files(self, source: Output) -> Iterator[tuple[Path, Callable[[Path], None]]]:
        if self.csv:
            yield self.csv, partial(write_csv, source)
        if self.parquet:
            yield self.parquet, partial(write_parquet, source)
        if self.density:
            yield from _density_files(source, self.density)


def _check_not_a_scene(density: Path, inputs: list[Path]) -> None:
    """Refuse a density path that would replace a scene, or that a later run would read as one."""
    path = density.parent.resolve() / density.name
    per_mosaic = re.compile(rf"{re.escape(path.stem)}\.{_LABEL}+{re.escape(path.suffix)}", re.I)
    for given in inputs:
        source = given.resolve()
        pattern = as_glob(source)
        if any(place == source or place.match(pattern) for place in (path, *path.parents)):
            raise InputError(
                f"--density {density} lies in {given}, where the next run would take it for a "
                "scene. Choose another folder."
            )
        for file in (source, given.parent.resolve() / given.name):
            if file.parent == path.parent and per_mosaic.fullmatch(file.name):
                raise InputError(
                    f"{given} is one of the inputs, and --density {density} gives such names to "
                    "the densities of scenes and groups. Choose another --density."
                )


def _density_files(source: Output, path: Path) -> Iterator[tuple[Path, Callable[[Path], None]]]:
    """Yield a path and a writer for each mosaic. They share one pass over `count_map`."""
    positions = defaultdict(list)
    for position in source.tile_positions():
        positions[position.mosaic].append(position)
    if not (positions and source.settings.rules.blend.gsp):
        log.warning("%s has no count map, so %s is not written.", source.path, path)
        return
    mosaics = groupby(source.count_maps(), key=lambda tile: tile[0].mosaic)

    def tiles(mosaic: str) -> Iterator[tuple[TilePosition, CountMap]]:
        yield from next(group for name, group in mosaics if name == mosaic)

    for mosaic, label in zip(positions, _labels(list(positions)), strict=True):
        target = path.with_stem(f"{path.stem}.{label}") if source.grouping.column else path
        yield target, partial(write_density, positions[mosaic], tiles(mosaic))


def _labels(mosaics: list[str]) -> Iterator[str]:
    """Turn mosaics' names into parts of file names that are unique in any letter case."""
    taken: set[str] = set()
    for mosaic in mosaics:
        label = "_".join(re.findall(f"{_LABEL}+", mosaic)).strip("_")[-60:] or "_"
        while label.lower() in taken:
            label += "_"
        taken.add(label.lower())
        yield label
