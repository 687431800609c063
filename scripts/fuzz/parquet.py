"""Parquet footers and pages: indexes every column of a file, and loads its extents."""

import io
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streambatch.formats.listing import Column
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.refs import Measure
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


def parse(data, format=ParquetShard):
    with tempfile.NamedTemporaryFile(suffix=format.suffixes[0]) as file:
        file.write(data)
        file.flush()
        shard = format.scan(LocalFile.at(file.name), Storage())
        for name, kind in shard.listing.kinds.items():
            column = Column((name,), kind)
            if kind == "value":
                shard.small_values(column)
                continue
            for extent in shard.refs(column, lambda _: Measure()).extents:
                shard.load(extent).read(0, extent.size)
