"""A part of a manifest as a shard. It is a Parquet file in the cache, which has links in place of payload."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from streambatch.corpus.inquiries import save_inquiries
from streambatch.corpus.links import linked_ref
from streambatch.errors import ExampleError
from streambatch.formats.kinds import Kind
from streambatch.formats.listing import Column
from streambatch.formats.member_names import NameRule
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.refs import Measurer, RefOrFault, Refs
from streambatch.formats.shard import OwnFile
from streambatch.manifests.disk import Disk
from streambatch.manifests.links.saving import load_link
from streambatch.manifests.schema import WHERE
from streambatch.storage.files import File, LocalFile
from streambatch.storage.settings import Storage, digest

FAULTS_SUFFIX = ".faults"
PART_RULE = NameRule("key")  # Parts have no members to judge.

_WATCHED_FAULTS = 8  # Of one field in one part.


class PartShard(ParquetShard):
    format = "manifest"
    file: "Part"

    @classmethod
    def scan(cls, file: File, storage: Storage, rule: NameRule | None = None) -> Self:
        assert isinstance(file, Part)
        shard = super().scan(file, storage)
        kinds = {name: kind for name, kind in shard.listing.kinds.items() if name != WHERE}
        listing = replace(shard.listing, format=cls.format, kinds={**file.linked, **kinds, **file.linked})
        return cls(file, listing, storage, shard.parquet)

    def _linked(self, column: Column) -> Iterator[RefOrFault]:
        for text in self.parquet.whole(column.names[0]).to_pylist():
            try:
                yield None if text is None else linked_ref(load_link(text), samples=column.samples)
            except ExampleError as error:
                yield error

    def _watch_faults(self, name: str, refs: Refs) -> None:
        """So that the next start notices when they have been repaired."""
        texts = self.parquet.whole(name).to_pylist()
        rows = sorted(refs.errors)
        disk = Disk()
        for row in rows[:: len(rows) // _WATCHED_FAULTS + 1]:
            disk.watch(load_link(texts[row]).files)
        save_inquiries(Path(f"{self.file.location}.{digest(name)}{FAULTS_SUFFIX}"), disk.answers)

    def refs(self, column: Column, measure: Measurer) -> Refs:
        name = column.names[0]
        if name not in self.file.linked:
            return super().refs(column, measure)
        refs = Refs.of(self._linked(column), measure)
        if refs.errors:
            self._watch_faults(name, refs)
        return refs


class Part(OwnFile):
    format = PartShard

    def __init__(self, file: LocalFile, name: str, linked: Mapping[str, Kind]) -> None:
        """`linked` has the columns of links, with what they lead to."""
        super().__init__(file, name)
        self.linked = linked
