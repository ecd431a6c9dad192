"""What runs the stages of a network."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
DeviceArray = Any
"""An array or a tensor, wherever the runtime keeps it. Both are reshaped and indexed alike."""


class Runtime(Protocol):
    """`countgeo_models.network.stages` describes each stage. Threads may share a runtime."""

    def trunk(
        self, pixels: Sequence[Array], valid: Sequence[Array]
    ) -> tuple[Array, Sequence[DeviceArray]]:
        """The count maps, and the features. Those last until the thread's next call."""

    def batch_size(self, stage: str, blocks: int) -> int:
        """How many blocks the stage takes at once, when this many are left."""

    def pet(self, stage: str, features: Sequence[DeviceArray]) -> list[Array]:
        """Run the stage `sparse` or `dense` on a batch of blocks."""

    def close(self) -> None:
        """Put back whatever was changed for the whole process."""
