"""CRSs, shapes, points, and exact sums over polygons."""
