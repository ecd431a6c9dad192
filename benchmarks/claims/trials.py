"""Short training runs that differ in one thing."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import countgeo
from benchmarks.data_sets import RADII, Split, splits_of
from countgeo.counting.scoring import Accuracy

_RECIPE = {
    "training.batch": 8,
    "training.object_px": 0,
    "training.turns": "upright",
    "training.teacher": "",
}


@dataclass(frozen=True)
class Trials:
    data: Path
    folder: Path
    steps: int
    seed: int

    @property
    def model(self) -> Path:
        """That of the latest run."""
        return self.folder / "model.safetensors"

    def split(self, data_set: str, name: str) -> Split:
        return splits_of(self.data, data_set)[name]

    def train(self, data_set: str, settings: dict[str, Any], **options: Any) -> Accuracy:
        """`settings` are those of a recipe, by their dotted names, and `options` are `train`'s."""
        recipe, splits = self.folder / "recipe.toml", splits_of(self.data, data_set)
        recipe.write_text(
            "".join(f"{k} = {json.dumps(v)}\n" for k, v in (_RECIPE | settings).items())
        )
        usual = {"labels": splits["train"].labels, "radius": RADII[data_set], "steps": self.steps}
        if "val" in splits:
            usual |= {"val": splits["val"].images, "val_labels": splits["val"].labels}
        fixed = {"out": self.model, "recipe": recipe, "seed": self.seed, "overwrite": True}
        return countgeo.train(splits["train"].images, **usual | options, **fixed).validation


def summary(accuracy: Accuracy) -> str:
    assert accuracy.points
    assert accuracy.point_count
    return f"F {accuracy.points.f:.3f}, point_count MAE {accuracy.point_count.mae:.1f}"
