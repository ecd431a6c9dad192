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
from countgeo_pipeline.labels.formats.suffixes import VECTOR_SUFFIXES
from countgeo_pipeline.output.files import file_state
from countgeo_pipeline.tiling.survey import Survey


@dataclass(frozen=True)
class Fingerprint:
    """A hash of a run's options and of the state of its files and their sidecar files."""

    digest: str
    versions: frozenset[str]
    model: tuple[str, str] = ("", "")
    """The model file's path and state. A later run reuses the path, to avoid importing torch."""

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
        """The text to save for the next run's `matches`. It includes the output's state."""
        return json.dumps([*self.model, self.digest, file_state(out)])

    def matches(self, note: str, out: Path) -> bool:
        try:
            model = Path(json.loads(note)[0])
        except ValueError:
            return False
        return note == self.with_model(model).note(out)

    def covers(self, survey: Survey) -> bool:
        """Whether the fingerprint sees every change of input: not with URLs, VRTs or failures."""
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
    """The stem that a file shares with its sidecars: `a` for a.tif, A.tfw and a.tif.aux.xml."""
    stem = name.lower()
    for ending in (".aux.xml", ".ovr", ".msk"):
        stem = stem.removesuffix(ending)
    return stem.rpartition(".")[0] or stem
