"""Telling from folder listings alone that a run has nothing to do. No scene is opened."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import countgeo
from countgeo_pipeline.labels.formats import VECTOR_SUFFIXES
from countgeo_pipeline.output.files import file_state
from countgeo_pipeline.tiling.survey import Survey


@dataclass(frozen=True)
class Fingerprint:
    """A run's options, and the state of its files and of their namesakes, such as world files."""

    digest: str
    versions: frozenset[str]
    model: tuple[str, str] = ("", "")
    """Its path and state. Finding it takes torch, so a later run goes by the path in the note."""

    @classmethod
    def of(cls, files: Iterable[str | Path], out: Path, options: object) -> "Fingerprint":
        listing, states, versions = cache(_by_stem), [], set()
        for file in map(Path, files):
            states.append(f"{file} {os.path.realpath(file)}")
            for path in listing(file.parent).get(_stem(file.name), ()):
                with suppress(OSError):
                    if path.name != out.name or path.resolve() != out.resolve():
                        versions.add(version := file_state(path))
                        states.append(f"{path.name} {version} {path.stat().st_ctime_ns}")
        described = countgeo.__version__, os.environ.get("COUNTGEO_MODEL"), options, states
        return cls(hashlib.sha256(ascii(described).encode()).hexdigest(), frozenset(versions))

    def with_model(self, path: Path) -> "Fingerprint":
        return replace(self, model=(str(path), file_state(path)))

    def note(self, out: Path) -> str:
        """For the next run, with the output that these inputs gave."""
        return json.dumps([*self.model, self.digest, file_state(out)])

    def matches(self, note: str, out: Path) -> bool:
        try:
            model = Path(json.loads(note)[0])
        except ValueError:
            return False
        return note == self.with_model(model).note(out)

    def covers(self, survey: Survey) -> bool:
        """Whether it would show any change. Not for a URL, a VRT's sources or a failed scene."""
        fields = survey.fields and survey.fields.path
        return (
            not survey.errors
            and (not fields or (fields.is_file() and fields.suffix.lower() in VECTOR_SUFFIXES))
            and all(self.versions.issuperset(scene.version.split()) for scene in survey.scenes)
        )


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    paths = defaultdict(list)
    with suppress(OSError):
        for path in sorted(folder.iterdir()):
            paths[_stem(path.name)].append(path)
    return paths


def _stem(name: str) -> str:
    """The same for a.tif, A.tfw and a.tif.aux.xml. A name may have dots of its own."""
    stem = name.lower()
    for ending in (".aux.xml", ".ovr", ".msk"):
        stem = stem.removesuffix(ending)
    return stem.rpartition(".")[0] or stem
