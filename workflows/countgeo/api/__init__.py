"""The Python API. Each command's function is in the file of its name."""
