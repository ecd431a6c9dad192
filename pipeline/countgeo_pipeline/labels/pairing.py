"""Finding the labels that belong to each scene, by name."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sources import IMAGE_SUFFIXES, files_under
from countgeo_pipeline.labels.formats.reader import COWC_SUFFIX
from countgeo_pipeline.labels.formats.suffixes import SUFFIXES

_METADATA = (".shp.xml", ".tif.xml")
"""ArcGIS writes these metadata files, which hold no labels."""
_UPLOADED = re.compile(r"(?:upload/(?:\d+/)?|(?:^|/)(?=\d*[a-f]))[0-9a-f]{8}-([^/]+)$")
"""Label Studio puts eight hexadecimal digits before the name of each file that it is given."""
_COPY_MARK = re.compile(r"^copy of |([\s_-]*(\(\d+\)|copy( \d+)?))+$")

log = logging.getLogger("countgeo")


def pair_files(folder: Path | None, scenes: Sequence[Scene]) -> list[Path | None]:
    """Each scene's label file: in a folder, or with none given, beside the scene."""
    if folder:
        files = files_under(folder)
    else:
        homes = {Path(scene.source).parent for scene in scenes}
        files = sorted(file for home in homes for file in home.glob("*"))
    files = [file for file in files if not file.name.lower().endswith(_METADATA)]
    names = [str(f) for f in files if f.suffix.lower() in SUFFIXES or is_cowc_mask(f)]
    paired = pair_names(names, scenes)
    for name, scene, own in _near_misses(names, paired, scenes):
        # Beside a scene's own label file, a.gpkg, there may well be others such as a_plots.gpkg.
        if not own or (_COPY_MARK.search(_stem(name)) and Path(name).suffix == Path(own).suffix):
            raise InputError(
                f"{name} is named after no image, and nearly after {scene.name}. Rename it, or "
                "move it away."
            )
    return [Path(name) if name else None for name in paired]


def pair_names(names: Iterable[str], scenes: Sequence[Scene]) -> list[str | None]:
    """For each scene, the name with the same stem. If several have it, their folders decide."""
    by_stem, uploads = defaultdict(list), defaultdict(list)
    for name in names:
        by_stem[_stem(name)].append(name)
        if _stem(name).startswith("gt_") and name.lower().endswith(".mat"):
            by_stem[_stem(name)[3:]].append(name)
        if uploaded := _UPLOADED.search(name):
            uploads[_stem(uploaded[1])].append(name)
    paired: dict[str, Scene] = {}
    chosen: list[str | None] = []
    for scene in scenes:
        stem = _stem(scene.name)
        as_uploaded = re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))
        similarity = {
            name: _similarity(name, scene) for name in by_stem[stem] or uploads[as_uploaded]
        }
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


def check_unpaired(
    names: Iterable[str], paired: Sequence[str | None], scenes: Sequence[Scene], path: Path
) -> None:
    """Check the images that a label file names, but that were not given.

    They may be another split of a dataset. A name that is nearly a given image's is refused.
    """
    if not (unpaired := sorted(set(names) - set(paired))):
        return
    for name, scene, _ in _near_misses(unpaired, paired, scenes):
        raise InputError(
            f"{path} has labels for {name}, which is not among the images, and is nearly "
            f"{scene.name}. Correct that name, or delete those labels."
        )
    if any(paired):
        log.warning(
            "%s also labels %d images that were not given, such as %s.",
            *(path, len(unpaired), unpaired[0]),
        )


def _near_misses(
    names: Iterable[str], paired: Sequence[str | None], scenes: Sequence[Scene]
) -> Iterator[tuple[str, Scene, str | None]]:
    """Each unpaired name that was probably meant for a scene, with it and its own paired name."""
    if not (unpaired := sorted(set(names) - set(paired))):
        return
    exact: dict[tuple[str, ...], tuple[Scene, str | None]] = {}
    shortened = exact.copy()
    for scene, own in zip(scenes, paired, strict=True):
        words = _words(_stem(scene.name))
        exact[words] = scene, own
        shortened |= dict.fromkeys(_with_a_letter_less(words), (scene, own))
    images: set[str] | None = None
    for name in unpaired:
        stem = _stem(name)
        words = _words(_COPY_MARK.sub("", stem))
        forms = [_words(stem), words, *_with_a_letter_less(words), *_with_a_word_less(words)]
        found = next((exact[form] for form in forms if form in exact), shortened.get(words))
        if not found:
            continue
        scene, own = found
        if stem == _stem(scene.name):  # It is another image's, if it names another folder.
            folders = _parts(name)[:-1]
            if _similarity(name, scene)[0] == len(folders):
                yield name, scene, own
            continue
        images = _images_near(scenes) if images is None else images
        if stem not in images:
            yield name, scene, own


def _words(stem: str) -> tuple[str, ...]:
    """A name's words and numbers, without punctuation or leading zeros."""
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", stem))


def _with_a_letter_less(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Short words are left whole, since a1 and ab1 are likely to be different images."""
    for at, word in enumerate(words):
        for cut in range(len(word) if word.isalpha() and len(word) > 3 else 0):
            yield (*words[:at], word[:cut] + word[cut + 1 :], *words[at + 1 :])


def _with_a_word_less(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Without an ending such as _final, or the extension of another kind of file."""
    if len(words) > 1 and words[-1].isalpha() and len(words[-1]) > 2:
        yield words[:-1]


def _images_near(scenes: Sequence[Scene]) -> set[str]:
    """The stems of the images in the scenes' folders, and in the folders beside those."""
    folders = {Path(scene.source).parent for scene in scenes}
    places = {(home.parent, "*/*") for home in folders}
    places |= {(home.parent.parent, f"*/{home.name}/*") for home in folders if home.name.isalnum()}
    files = (file for folder, pattern in places for file in folder.glob(pattern))
    return {_stem(file.name) for file in files if file.suffix.lower() in IMAGE_SUFFIXES}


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
