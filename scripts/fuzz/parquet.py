"""Parquet pages: indexes every column of a file, and loads its extents."""

import io
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.shard import Column
from streambatch.storage.files import LocalFile
from streambatch.storage.settings import Storage


def seeds():
    """Rows are large enough to be read by page, and repeat themselves, so that headers are much of the file."""
    lists = pa.array([np.full(1200, 1, np.float32), None, np.full(1200, 2, np.float32)])
    structs = pa.array([{"bytes": b"a" * 5000, "path": "a"}, None, {"bytes": b"b" * 5000, "path": "b"}])
    for column in (lists, structs):
        for version in ("1.0", "2.0"):
            for codec in ("none", "snappy", "zstd"):
                out = io.BytesIO()
                settings = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
                pq.write_table(pa.table({"x": column}), out, compression=codec, data_page_version=version, **settings)
                yield out.getvalue()


def _footer(data):
    return data[-8 - int.from_bytes(data[-8:-4], "little") :]


_FOOTERS = {_footer(seed) for seed in seeds()}


def parse(data):
    if _footer(data) not in _FOOTERS:  # pyarrow parses the footer, and aborts the process on some damaged ones.
        return
    with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
        file.write(data)
        file.flush()
        shard = ParquetShard(LocalFile.at(file.name), Storage())
        base = shard.scan()
        for name, kind in base.meta["stored"].items():
            column = Column((name,), kind)
            extents = []
            if kind == "lists":
                shard.lists(base, column, extents)
            elif kind == "value":
                shard.values(base, column)
            else:
                list(shard.blobs(base, column, extents))
            for extent in extents:
                shard.load(extent).read(0, extent[1])
