"""PET's quadtree and its progressive rectangular windows, on held-out training images of crowds."""

from collections.abc import Iterator

from benchmarks.claims.trials import Trials, summary

_REGION = {"pet.region": [8, 16]}
_CHANGES: dict[str, dict[str, object]] = {
    "quadtree": {},
    "sparse queries alone": {"pet.queries": "sparse"},
    "dense queries alone": {"pet.queries": "dense"},
    "the paper's progressive rectangles": {"pet.encoder_windows": [[16, 32], [8, 16]]} | _REGION,
    "fixed squares": {"pet.encoder_windows": [[16, 16], [16, 16]]} | _REGION,
}
_PAPERS_PATCHES = {"training.patch_px": 256, "training.batch": 2}


def compare(trials: Trials) -> Iterator[str]:
    for name, change in _CHANGES.items():
        patches = _PAPERS_PATCHES if "pet.region" in change else {}
        yield f"{name}: {summary(trials.train('crowds', change | patches))}"
