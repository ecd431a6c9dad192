"""Finding and opening the model that a command should use."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from countgeo.errors import ModelError
from countgeo_models.model_file import MAX_BYTES, SavedModel
from countgeo_pipeline.output.files import as_url, keep_dated_copy

DEFAULT_MODEL = "model.safetensors"
BUNDLED = {path.stem: path for path in Path(__file__).parents[1].glob("bundled/*.safetensors")}


@dataclass(frozen=True)
class StoredModel:
    path: Path
    model: SavedModel
    data: bytes = field(repr=False)

    @property
    def is_bundled(self) -> bool:
        return self.path in BUNDLED.values()

    @property
    def name(self) -> str:
        """What `--model` takes to mean this model."""
        return self.path.stem if self.is_bundled else str(self.path)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def model_path(name: str | Path | None) -> Path:
    """A file of that name, or else the bundled model of that name."""
    path = Path(name or os.environ.get("COUNTGEO_MODEL") or DEFAULT_MODEL)
    return path if as_url(path) or path.is_file() else BUNDLED.get(str(path), path)


def keep_unless_model(path: Path) -> None:
    """Before `path` is replaced by a model, keep a dated copy of any other kind of file there."""
    if path.exists():
        try:
            open_model(path)
        except ModelError:
            keep_dated_copy(path, "was not a countgeo model")


def open_model(name: str | Path | None) -> StoredModel:
    path = model_path(name)
    if url := as_url(path):
        raise ModelError(f"{url} is a URL. Download the model, and give the file's path.")
    if not path.is_file():
        raise ModelError(
            f"There is no model at {path}. Pass --model with a file or a bundled model "
            f"({', '.join(BUNDLED)}), or train one: countgeo train IMAGES --labels LABELS"
        )
    if path.stat().st_size > MAX_BYTES:
        raise ModelError(f"{path} is larger than 2 GiB, so it is not a countgeo model.")
    data = path.read_bytes()
    return StoredModel(path, SavedModel.from_bytes(data, str(path)), data)
