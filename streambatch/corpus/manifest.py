"""A corpus that is read as it lies."""

from collections.abc import Iterator

from streambatch.corpus.editions import Edition
from streambatch.corpus.parts import PART_RULE
from streambatch.corpus.shards import F, StoredShards
from streambatch.fields.binding import reading
from streambatch.formats.parquet.file import ParquetFile
from streambatch.manifests.links.base import Link
from streambatch.manifests.links.saving import load_link
from streambatch.manifests.schema import WHERE
from streambatch.storage.settings import Storage


class ManifestShards(StoredShards):
    def __init__(self, edition: Edition, storage: Storage) -> None:
        super().__init__(edition.parts, storage, PART_RULE.dots)
        self.name = edition.parts[0].name
        self.format = edition.format
        self.report = edition.report
        self._linked = edition.parts[0].linked

    def bind(self, name: str, field: F) -> F | None:
        """A column that became `audio` or `text` also answers to its own name."""
        stored = field.stored or name
        if found := super().bind(name, field):
            return found
        alias = self.report.aliases.get(stored)
        return super().bind(name, reading(field, alias)) if alias else None

    def audio_links(self) -> Iterator[Link | None]:
        """That of each example's first field of audio."""
        name = next((name for name, kind in self._linked.items() if kind == "audio"), None)
        if name is None:
            return
        for file in self.files:
            for text in ParquetFile(file).whole(name).to_pylist():
                yield None if text is None else load_link(text)

    def shard_name(self, number: int, row: int) -> str:
        return str(ParquetFile(self.files[number]).whole(WHERE)[row].as_py())
