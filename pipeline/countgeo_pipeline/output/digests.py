"""Hashes of layers, which show whether a user has edited them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyogrio
from pyogrio.errors import DataLayerError

from countgeo_pipeline.imagery.paths import for_pyogrio
from countgeo_pipeline.output.count_maps import BATCH_TILES
from countgeo_pipeline.output.geopackage import read_batches

PLAIN_TYPES = {pa.int32(), pa.int64(), pa.float64(), pa.string(), pa.binary()}
"""SQLite stores values of these types as they are, and GDAL reads them back the same."""


def digest_layers(path: Path, names: Iterable[str]) -> str:
    """A hash of every row and column of these layers, in the batches that GDAL reads."""
    digest = hashlib.sha256()
    for name in names:
        try:
            with pyogrio.open_arrow(for_pyogrio(path), layer=name, use_pyarrow=True) as (_, reader):
                digest.update(repr(reader.schema.names).encode())
                for batch in reader:
                    digest.update(batch.serialize())
        except DataLayerError:
            digest.update(b"missing")
    return digest.hexdigest()


def digest_columns(path: Path, layer: str) -> str:
    """The `ColumnsDigest` of a layer as it is in the file."""
    digest = ColumnsDigest()
    options = {"batch_size": BATCH_TILES} if layer == "count_map" else {}
    try:
        for table in read_batches(path, layer, **options):
            digest.add(table)
    except DataLayerError:
        return "missing"
    return digest.text()


class ColumnsDigest:
    """A hash that can be taken as rows are written: for plain types, batches do not change it."""

    def __init__(self) -> None:
        self._hashes = defaultdict[tuple[str, int], "hashlib._Hash"](hashlib.sha256)

    def add(self, table: pa.Table) -> pa.Table:
        """Hash a batch, and return it."""
        for name, column in zip(table.column_names, table.columns, strict=True):
            for index, part in enumerate(_parts(column.combine_chunks())):
                self._hashes[name, index].update(part)
        return table

    def text(self) -> str:
        hashes = sorted((key, value.hexdigest()) for key, value in self._hashes.items())
        return hashlib.sha256(repr(hashes).encode()).hexdigest()


def _parts(array: pa.Array) -> Iterator[memoryview]:
    """Which values are null, then the lengths of the others if they vary, and then their bytes."""
    yield array.is_null().to_numpy(zero_copy_only=False).data
    array = array.drop_null()
    if array.type in (pa.string(), pa.binary()):
        _, offsets, data = array.buffers()
        ends = np.frombuffer(offsets, np.int32)[array.offset :][: len(array) + 1]
        yield np.diff(ends).data
        yield memoryview(data)[ends[0] : ends[-1]]
    elif array.type in PLAIN_TYPES:
        yield array.to_numpy().data
    else:
        yield pa.record_batch([array], ["values"]).serialize()
