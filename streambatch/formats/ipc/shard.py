"""An Arrow file as a shard. Its columns mean what they do in Parquet."""

from streambatch.formats.ipc.file import ArrowFile
from streambatch.formats.ipc.messages import is_arrow
from streambatch.formats.parquet.shard import ParquetShard


class ArrowShard(ParquetShard):
    format = "arrow"
    suffixes = (".arrow",)
    reader = ArrowFile

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return is_arrow(head)
