"""Recipes: a network's sizes and how to train it, in TOML."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from countgeo.errors import InputError
from countgeo_models.card import Share
from countgeo_models.network.architecture import Architecture, GspSize, PetSize, TrunkSize
from countgeo_models.training.augment import Augmentation
from countgeo_pipeline.imagery.remote import display_name

BUILT_IN = Path(__file__).with_name("recipes")

Table = dict[str, Any]
Pixels = Annotated[int, Meta(ge=8, le=2048)]


class Training(Augmentation, frozen=True):
    pretrained: str = ""
    """The trunk's starting weights: a name on the Hugging Face Hub, or a file."""
    teacher: str = ""
    """The recipe of a model that labels the unlabelled imagery for this one."""
    keep_teacher: bool = False
    """Whether the teacher itself is the model, where one can learn from the labels."""
    object_px: Annotated[float, Meta(ge=0)] = 14
    """The working resolution makes objects about this large. With 0, images stay as they are."""
    patch_px: Pixels = 128
    batch: Annotated[int, Meta(ge=1, le=4096)] = 16
    object_share: Share = 0.5
    """The share of patches that are placed on an object, when objects are very sparse."""

    apart_px: Annotated[float, Meta(ge=0, le=64)] | Literal["auto"] = "auto"
    """Two points of sparse queries that are closer than this are taken as one object."""
    merge_duplicates: bool = False
    """Whether their scores are added up. Otherwise the weaker is dropped."""
    gsp_windows_px: Annotated[tuple[Pixels, ...], Meta(min_length=1)] = (16, 32, 64)
    optimiser: Literal["muon", "adamw"] = "muon"
    learning_rate: Share = 3e-3
    trunk_rate: Share = 0.15
    """The share of the learning rate that pretrained layers get."""
    weight_decay: Share = 0.05
    frozen_share: Share = 0
    """The last part of the schedule, in which batch norms use their running means."""
    gradient_clip: Annotated[float, Meta(gt=0)] = 2

    def unspoiled(self) -> "Training":
        """These settings, with patches that are only turned, scaled and recoloured."""
        shares = ("blank", "shade", "rgb", "clip", "haze", "jpeg")
        return msgspec.structs.replace(self, **{f"{s}_share": 0 for s in shares})


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    heads: tuple[Literal["gsp", "pet"], ...] = ("gsp", "pet")
    trunk: TrunkSize = TrunkSize()
    gsp: GspSize = GspSize()
    pet: PetSize = PetSize()
    training: Training = Training()

    def __post_init__(self) -> None:
        _ = self.architecture  # Run the architecture's checks while the file is read.

    @property
    def architecture(self) -> Architecture:
        gsp, pet = ("gsp" in self.heads), ("pet" in self.heads)
        return Architecture(self.trunk, self.gsp if gsp else None, self.pet if pet else None)


class RecipeVariants(Struct, frozen=True):
    """A recipe as it applies to each kind of dataset."""

    usual: Recipe
    reduced: Recipe
    """For images that are much reduced: with the file's `reduced` tables applied too."""
    reduced_for_counts: Recipe
    """The same for counts as labels. A step takes whole fields, so it keeps the compact trunk."""


def load_recipe(name: str | Path, **training: object) -> RecipeVariants:
    """A built-in recipe, or a TOML file, which may change only some settings of a `base` recipe.

    Each value in `training` that is not None overrides the setting of its name.
    """
    fast, *rest = _lineage(name)
    for base in rest[:-1]:  # It is not inherited, or a file's own settings would never be used.
        if isinstance(base.get("training"), dict):
            base["training"].pop("keep_teacher", None)
    compact = _read(_find("compact", BUILT_IN))
    overrides = {"training": {key: value for key, value in training.items() if value is not None}}
    try:
        usual, reduced = _combined([fast, *rest, overrides])
        for_counts = _combined([fast, compact, *rest, overrides])[1]
        msgspec.convert(usual, Recipe)  # First, so that its faults are named as in the file.
        tables = {"usual": usual, "reduced": reduced, "reduced_for_counts": for_counts}
        return msgspec.convert(tables, RecipeVariants)
    except msgspec.ValidationError as error:
        raise InputError(f"The recipe {name} is not valid: {error}.") from None


def _combined(files: list[Table]) -> tuple[Table, Table]:
    """Apply each file over the last -> the usual settings, and those for reduced images.

    A base's `reduced` tables are meant for its own trunk, so a file that sets a trunk drops them.
    """
    usual: Table = {}
    reduced: Table = {}
    for file in files:
        common = {key: value for key, value in file.items() if key != "reduced"}
        own = msgspec.convert(file.get("reduced", {}), Table)
        usual = _merged(usual, common)
        reduced = _merged(usual if "trunk" in common | own else _merged(reduced, common), own)
    return usual, reduced


def _merged(base: Table, changes: Table) -> Table:
    return base | {
        key: base[key] | value if type(base.get(key)) is type(value) is dict else value
        for key, value in changes.items()
    }


def _lineage(name: str | Path) -> list[Table]:
    """The tables of a recipe and of all its bases, from `fast` down."""
    tables: dict[Path, Table] = {}
    path = _find(name, Path())
    while path not in tables:
        tables[path] = _read(path)
        path = _find(str(tables[path].pop("base", "fast")), path.parent)
    if path != _find("fast", BUILT_IN):
        raise InputError(f"The recipe {path.name} is its own base.")
    return [*reversed(tables.values())]


def _find(name: str | Path, folder: Path) -> Path:
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    path = built_in.get(str(name), folder / name)
    if not path.is_file():
        raise InputError(
            f"There is no recipe {display_name(str(name))}. Choose {', '.join(built_in)}, or a "
            "local .toml file."
        )
    return path.resolve()


def _read(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not a UTF-8 TOML file: {error}.") from None
