"""What a label file says, before it is placed on any scene."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from countgeo_pipeline.arrays import Floats, Ints, Mask

Space = Literal["pixels", "map", "either"]
Texts = NDArray[np.str_]
LINE_FAULT = "is a line, which could be one object or a row of them. Put a dot on each object"


class Label(NamedTuple):
    """One object, with the fields of a row of `Annotations`. Its position is in pixels."""

    x: float
    y: float
    size: float = 0
    kind: str = ""
    image: str = ""
    fault: str = ""

    @classmethod
    def of_box(cls, corners: ArrayLike) -> "Label":
        """The box around any number of (x, y) corners."""
        xy = np.asarray(corners, np.float64).reshape(-1, 2)
        x, y = (xy.min(axis=0) + xy.max(axis=0)) / 2
        return cls(x, y, np.sqrt(np.ptp(xy, axis=0).prod()))

    @classmethod
    def of_polygons(cls, rings: Iterable[ArrayLike]) -> "Label":
        """The centroid of an object that is drawn as one or more rings of (x, y) corners."""
        corners = [np.asarray(ring, np.float64).reshape(-1, 2) for ring in rings]
        parts = shapely.make_valid([shapely.Polygon(xy) for xy in corners if len(xy) > 2])
        if not (shape := shapely.union_all(parts)).area:
            return cls.of_box(np.vstack(corners))
        largest = shapely.area(shapely.get_parts(shape)).max()
        if largest < 0.5 * shape.area and shape.convex_hull.area > 5 * shape.area:
            return cls.unusable("has scattered parts, which could be many objects. Ungroup them")
        return cls(shape.centroid.x, shape.centroid.y, np.sqrt(shape.area))

    @classmethod
    def unusable(cls, fault: str) -> "Label":
        return cls(np.nan, np.nan, fault=fault)


@dataclass(frozen=True)
class Annotations:
    """The objects in a label file. Each array has one row for each object."""

    xy: Floats
    space: Space
    """Whether `xy` holds pixels or map coordinates. Columns named x and y may hold either."""
    crs: str | None = None
    sizes: Floats | None = None
    """The side of a square with the object's area, in the units of `xy`. A dot has 0."""
    classes: Texts | None = None
    images: Texts | None = None
    """The name of each object's image, in a file that labels several images."""
    listed: tuple[str, ...] = ()
    """Images that the file names, with or without objects."""
    drawn_on: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """The image sizes that the file states, by name, or under "" for its only image."""
    faults: NDArray[np.object_] | None = None
    """Why a label cannot be taken as one object, and the fix. Empty for those that can."""
    negatives: Floats | None = None
    """Look-alikes that are not objects."""

    @classmethod
    def of_boxes(cls, corners: Floats, space: Space = "pixels") -> "Annotations":
        """The centres and sizes of boxes, given as (n, 4) rows of xmin, ymin, xmax, ymax."""
        low, high = np.split(np.reshape(corners, (-1, 4)).astype(np.float64), 2, axis=1)
        return cls((low + high) / 2, space, sizes=np.sqrt(np.abs(high - low).prod(axis=1)))

    @classmethod
    def of(cls, labels: list[Label], images: Mapping[str, tuple[float, ...]]) -> "Annotations":
        """`images` has each image's stated width and height, or (). A lone one may be named ""."""
        return cls(
            np.array([(label.x, label.y) for label in labels], np.float64).reshape(-1, 2),
            "pixels",
            sizes=np.array([label.size for label in labels], np.float64),
            classes=np.array([label.kind for label in labels], str),
            images=None if "" in images else np.array([label.image for label in labels], str),
            listed=tuple(filter(None, images)),
            drawn_on=dict(images),
            faults=np.array([label.fault for label in labels], object),
        )

    def __getitem__(self, index: Mask | Ints) -> "Annotations":
        return replace(
            self,
            xy=self.xy[index],
            sizes=None if self.sizes is None else self.sizes[index],
            classes=None if self.classes is None else self.classes[index],
            images=None if self.images is None else self.images[index],
            faults=None if self.faults is None else self.faults[index],
        )


@dataclass(frozen=True)
class Counts:
    """Numbers of objects with no positions. Each is for an image, a field, or a field in one."""

    counts: Floats
    """A blank count is NaN."""
    images: Texts | None = None
    ids: Texts | None = None
    id_column: str = ""
    """The title of the column that holds `ids`."""
    classes: Texts | None = None
    """The class of each count, where an image or field has one count for each."""
