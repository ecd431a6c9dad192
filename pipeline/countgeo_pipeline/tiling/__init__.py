"""Grouping scenes into mosaics, cutting them into tiles, and each tile's result."""
