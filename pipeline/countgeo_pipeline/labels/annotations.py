"""What a label file says, before it is placed on any scene."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from countgeo_pipeline.arrays import Floats, Ints, Mask

Space = Literal["pixels", "map", "either"]
Texts = NDArray[np.str_]


@dataclass(frozen=True)
class Annotations:
    """The objects in a label file. Each array has one row for each object."""

    xy: Floats
    space: Space
    """Whether `xy` holds pixels or map coordinates. Columns named x and y may hold either."""
    crs: str | None = None
    sizes: Floats | None = None
    """The side of a square with the object's area, in the units of `xy`."""
    classes: Texts | None = None
    images: Texts | None = None
    """The name of each object's image, in a file that labels several images."""
    listed: tuple[str, ...] = ()
    """Images that the file names, with or without objects."""
    drawn_on: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """The image sizes that the file states, by name, or under "" for its only image."""
    negatives: Floats | None = None
    """Look-alikes that are not objects."""

    @classmethod
    def of_boxes(cls, corners: Floats, space: Space = "pixels") -> "Annotations":
        """The centres and sizes of boxes, given as (n, 4) rows of xmin, ymin, xmax, ymax."""
        low, high = np.split(np.reshape(corners, (-1, 4)).astype(np.float64), 2, axis=1)
        return cls((low + high) / 2, space, sizes=np.sqrt(np.abs(high - low).prod(axis=1)))

    def __getitem__(self, index: Mask | Ints) -> "Annotations":
        return replace(
            self,
            xy=self.xy[index],
            sizes=None if self.sizes is None else self.sizes[index],
            classes=None if self.classes is None else self.classes[index],
            images=None if self.images is None else self.images[index],
        )


@dataclass(frozen=True)
class ImageCounts:
    """One number for each image, and no positions."""

    images: Texts
    counts: Floats
    """A blank count is NaN."""
