"""The messages of Arrow streams and files: indexes every column, and loads its extents."""

import io

import numpy as np
import pyarrow as pa

from scripts.fuzz import parquet
from streambatch.formats.ipc.shard import ArrowShard


def seeds():
    lists = pa.array([np.full(12, 1, np.float32), None, np.full(7, 2, np.float32)])
    structs = pa.array([{"bytes": b"a" * 50, "path": "a"}, None, {"bytes": b"b" * 50, "path": "b"}])
    for column in (lists, structs, pa.array(["x", None, "x"]).dictionary_encode()):
        table = pa.table({"x": column})
        for new in (pa.ipc.new_stream, pa.ipc.new_file):
            for codec in (None, "zstd"):
                out = io.BytesIO()
                with new(out, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
                    writer.write_table(table, max_chunksize=2)
                yield out.getvalue()


def parse(data):
    parquet.parse(data, ArrowShard)
