"""Count and locate objects in very large GeoTIFFs. Each command is the function of its name."""

import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi are imported on first use: torch and GDAL take seconds to import, and
# `countgeo --help` needs neither.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
