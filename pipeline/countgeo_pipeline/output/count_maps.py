"""The `count_map` layer, which has a row for each tile. docs/output.md has the encoding."""

import json
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from affine import Affine

from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.output.geopackage import Layer
from countgeo_pipeline.statistics.appearance import FEATURES, PATCH_PX
from countgeo_pipeline.tiling.count_map import CELL_PX, CountMap
from countgeo_pipeline.tiling.plan import Tile
from countgeo_pipeline.tiling.result import TileResult

BATCH_TILES = 16
POSITION_COLUMNS = ("mosaic", "crs", "transform", *Box._fields)
_SCHEMA = pa.schema(
    [(name, pa.string()) for name in POSITION_COLUMNS[:3]]
    + [(name, pa.int64()) for name in Box._fields]
    + [(name, pa.binary()) for name in ("cells", "covered", "looks", "imaged")]
)


class TilePosition(NamedTuple):
    mosaic: str
    grid: Grid
    box: Box

    @classmethod
    def decode(cls, row: dict[str, Any]) -> "TilePosition":
        grid = Grid(row["crs"], Affine(*json.loads(row["transform"])))
        return cls(row["mosaic"], grid, Box(*(row[side] for side in Box._fields)))


def count_map_layer(results: Iterable[tuple[Tile, TileResult]]) -> Layer:
    def batches() -> Iterator[pa.Table]:
        yield _SCHEMA.empty_table()
        rows = (_encode(*result) for result in results)
        while batch := list(islice(rows, BATCH_TILES)):
            yield pa.table(list(map(list, zip(*batch, strict=True))), schema=_SCHEMA)

    return Layer("count_map", batches())


def _encode(tile: Tile, result: TileResult) -> list[object]:
    return [
        tile.mosaic,
        tile.grid.crs,
        _as_json(tile.grid.transform),
        *result.box.tolist(),
        result.cells.astype("<f2", copy=False).tobytes(),  # Too noisy to be worth compressing.
        result.covered.tobytes(),
        result.looks.astype("<f2", copy=False).tobytes(),
        result.imaged.tobytes() or None,
    ]


@lru_cache(maxsize=1)
def _as_json(transform: Affine) -> str:
    return json.dumps(transform[:6])


def decode_count_map(row: dict[str, Any], box: Box) -> CountMap:
    rows, cols = box.shape
    bits = np.frombuffer(zlib.decompress(row["covered"]), np.uint8)
    return CountMap(
        box=box,
        cells=np.frombuffer(row["cells"], "<f2").reshape(-1, cols // CELL_PX).astype(np.float32),
        kept=np.unpackbits(bits).reshape(rows, cols).view(bool),
        appearance=np.frombuffer(row["looks"], "<f2").reshape(FEATURES, -1, cols // PATCH_PX),
        imaged=shapely.from_wkb(row["imaged"]),
    )
