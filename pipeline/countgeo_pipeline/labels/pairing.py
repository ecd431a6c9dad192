"""Finding the labels that belong to each scene, by name."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sources import IMAGE_SUFFIXES, files_under
from countgeo_pipeline.labels.formats import COWC_SUFFIX, SUFFIXES

_METADATA = (".shp.xml", ".tif.xml")
"""ArcGIS writes these metadata files, which hold no labels."""


def pair_files(folder: Path | None, scenes: Sequence[Scene]) -> list[Path | None]:
    """Each scene's label file: in a folder, or with none given, beside the scene."""
    if folder:
        files = files_under(folder)
    else:
        homes = {Path(scene.source).parent for scene in scenes}
        files = sorted(file for home in homes for file in home.glob("*"))
    files = [file for file in files if not file.name.lower().endswith(_METADATA)]
    names = [str(f) for f in files if f.suffix.lower() in SUFFIXES or is_cowc_mask(f)]
    return [Path(name) if name else None for name in pair_names(names, scenes)]


def pair_names(names: Iterable[str], scenes: Sequence[Scene]) -> list[str | None]:
    """For each scene, the name with the same stem. If several have it, their folders decide."""
    by_stem = defaultdict(list)
    for name in names:
        by_stem[_stem(name)].append(name)
        if _stem(name).startswith("gt_") and name.lower().endswith(".mat"):
            by_stem[_stem(name)[3:]].append(name)
    paired: dict[str, Scene] = {}
    chosen: list[str | None] = []
    for scene in scenes:
        similarity = {name: _similarity(name, scene) for name in by_stem[_stem(scene.name)]}
        best = [name for name in similarity if similarity[name] == max(similarity.values())]
        if len(best) > 1:
            raise InputError(
                f"Both {best[0]} and {best[1]} could label {scene.name}. Keep one, or pass it as "
                "--labels."
            )
        if best and paired.setdefault(best[0], scene) is not scene:
            raise InputError(
                f"{best[0]} could label both {paired[best[0]].name} and {scene.name}. Rename one, "
                "or name the folder in the labels too."
            )
        chosen.append(best[0] if best else None)
    return chosen


def is_cowc_mask(path: Path) -> bool:
    return path.name.lower().endswith(COWC_SUFFIX)


def _parts(name: str) -> tuple[str, ...]:
    # macOS stores an accent apart from its letter.
    plain = unicodedata.normalize("NFC", name).replace("\\", "/").lower()
    return PurePosixPath(plain).parts


def _stem(name: str) -> str:
    """The file name without the endings of images and labels: a.tif.csv and A.jpg both give a."""
    stem = PurePosixPath("".join(_parts(name)[-1:]).removesuffix(COWC_SUFFIX))
    while stem.suffix in IMAGE_SUFFIXES or stem.suffix in SUFFIXES:
        stem = stem.with_suffix("")
    return stem.name


def _similarity(name: str, scene: Scene) -> tuple[int, int]:
    """How many folders a name shares with a scene's path: next to the file, then anywhere."""
    ours, theirs = _parts(name)[-2::-1], _parts(scene.source)[-2::-1]
    nearest = takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))
    return len(list(nearest)), len(set(ours) & set(theirs))
