"""Choosing the handles that read a window, so that several threads can read one scene at once.

A handle serves one thread at a time, and has its own cache of decoded blocks. A second handle on a
striped TIFF, a PNG or a JPEG would decode the same rows again, so only tiled TIFFs have several.
"""

import itertools
import threading

from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.remote import is_remote
from countgeo_pipeline.imagery.scene import Scene

MAX_HANDLES = 17
"""The most for one scene. A prime, so that both a row and a column of squares use them all."""
_SQUARE_PX = 1024
_STEP_PER_ROW = 4


class _Thread(threading.local):
    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number = next(self._numbers)


_this_thread = _Thread()


def parts_by_handle(scene: Scene, box: Box) -> list[tuple[Box, int]]:
    """Divide a box of a scene into parts, each with the number of the handle that must read it.

    Each square of a local file belongs to one handle, so no block is decoded twice. A remote file
    would then need a round trip for each part, so there each thread has a handle of its own.
    """
    if not _can_have_several(scene):
        return [(box, 0)]
    if is_remote(scene.source):
        return [(box, _this_thread.number % MAX_HANDLES)]
    return [
        (square & box, (square.left + _STEP_PER_ROW * square.top) // _SQUARE_PX % MAX_HANDLES)
        for square in box.tiles(_SQUARE_PX)
    ]


def _can_have_several(scene: Scene) -> bool:
    return (
        scene.tiff_block is not None
        and not any(_SQUARE_PX % side for side in scene.tiff_block)
        and not scene.striped
        and max(scene.width, scene.height) > _SQUARE_PX
    )
