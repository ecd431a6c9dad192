"""Names for the kinds of NumPy array that pass between stages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Pixels = NDArray[Any]
"""(bands, rows, cols), of any numeric type."""
Shapes = NDArray[np.object_]
"""Shapely geometries."""
