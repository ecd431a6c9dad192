"""What runs the stages of a network."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
DeviceArray = Any
"""An array or a tensor, wherever the runtime keeps it. Both are reshaped and indexed alike."""
Blocks = tuple[Array, Array, Array]
"""The image, the row and the column of each of some blocks."""


class Runtime(Protocol):
    """`countgeo_models.network.stages` describes each stage."""

    def trunk(
        self, pixels: Sequence[Array], valid: Sequence[Array]
    ) -> tuple[Array, Sequence[DeviceArray]]:
        """The count maps, and the features. Those last until the next call."""

    def batch_size(self, stage: str, blocks: int) -> int:
        """How many blocks the stage takes at once, when this many are left."""

    def pet(self, stage: str, features: Sequence[DeviceArray], blocks: Blocks) -> list[Array]:
        """Run the stage `sparse` or `dense` on these blocks of the features."""

    def close(self) -> None:
        """Free what it holds, and put back any number of threads that it set."""
