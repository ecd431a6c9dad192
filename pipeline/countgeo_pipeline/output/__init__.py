"""The output: saved work, the rows of each layer, and the GeoPackage that holds them."""
