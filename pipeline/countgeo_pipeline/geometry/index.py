"""A spatial index of polygons that can be queried in any CRS."""

from dataclasses import dataclass, field

import numpy as np
import shapely

from countgeo_pipeline.arrays import Ints, Shapes
from countgeo_pipeline.geometry.crs import reproject_shapes


@dataclass
class ShapeIndex:
    shapes: Shapes
    crs: str | None
    _trees: dict[str | None, shapely.STRtree] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.shapes)

    def near(self, area: shapely.Geometry, crs: str | None) -> tuple[Ints, Shapes]:
        """Return the sorted indexes of the shapes that touch `area`, and those shapes in `crs`."""
        tree = self.tree(crs)
        rows = np.sort(tree.query(area, predicate="intersects"))
        return rows, tree.geometries[rows]

    def tree(self, crs: str | None) -> shapely.STRtree:
        if crs not in self._trees:
            self._trees[crs] = shapely.STRtree(reproject_shapes(self.shapes, self.crs, crs))
        return self._trees[crs]
