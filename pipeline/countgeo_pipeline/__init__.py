"""Everything on the map: imagery, fields, tiles, labels and the GeoPackage. No torch, no Dask."""
