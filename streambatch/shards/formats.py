"""Opens a file as the kind of shard that its content says it is."""

from streambatch.shards.files import File
from streambatch.shards.parquet import ParquetShard
from streambatch.shards.shard import Shard
from streambatch.shards.storage import Storage
from streambatch.shards.tar import TarShard
from streambatch.shards.tarnames import NameRule
from streambatch.shards.tarstream import is_plain_tar


def format_of(file: File) -> str:
    head = file.blob().read(0, 512)
    return "parquet" if head.startswith(b"PAR1") and not is_plain_tar(head) else "tar"


def open_shard(file: File, storage: Storage, rule: NameRule, known_format: str | None = None) -> Shard:
    if (known_format or format_of(file)) == "parquet":
        return ParquetShard(file, storage)
    return TarShard(file, storage, rule)
