"""`infer`: scenes to a GeoPackage, through Dask."""
