"""Ground only: scenes, tiles, labels, fields, metrics and the GeoPackage."""
