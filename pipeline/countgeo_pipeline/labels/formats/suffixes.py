"""The file extensions of the label formats."""

from countgeo_pipeline.fields.tables import TABLE_SUFFIXES

VECTOR_SUFFIXES = (
    *(".gpkg", ".shp", ".zip", ".gdb", ".geojson", ".kml", ".kmz", ".fgb"),
    *(".parquet", ".geoparquet"),
)
SUFFIXES = (*VECTOR_SUFFIXES, *TABLE_SUFFIXES, ".txt", ".xml", ".json", ".pnt", ".mat")
