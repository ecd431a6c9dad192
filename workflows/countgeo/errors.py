"""What the API raises. `InputError` and `ModelError` are refusals, with exit status 2."""

from countgeo_models.errors import ModelError
from countgeo_pipeline.errors import InputError

__all__ = ["ClusterError", "InputError", "ModelError"]


class ClusterError(RuntimeError):
    """The Dask cluster cannot do the work."""
