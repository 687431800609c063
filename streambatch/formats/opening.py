"""Opens a file as the kind of shard that its content says it is."""

from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.shard import Shard
from streambatch.formats.tar.names import NameRule
from streambatch.formats.tar.shard import TarShard
from streambatch.storage.files import File
from streambatch.storage.inflate import is_plain_tar
from streambatch.storage.settings import Storage


def format_of(file: File) -> str:
    head = file.blob().read(0, 512)
    return "parquet" if head.startswith(b"PAR1") and not is_plain_tar(head) else "tar"


def open_shard(file: File, storage: Storage, rule: NameRule, known_format: str | None = None) -> Shard:
    if (known_format or format_of(file)) == "parquet":
        return ParquetShard(file, storage)
    return TarShard(file, storage, rule)
