"""A window of a stream as a corpus, so that it is indexed, filtered and read as shards are."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from streambatch.corpus.catalog import Catalog
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.measuring import attach, carried, measured_shard
from streambatch.corpus.naming import Naming
from streambatch.corpus.summary import build_catalog
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field, SequenceField
from streambatch.formats.memory import MemoryShard
from streambatch.formats.part import Part
from streambatch.formats.records import Record
from streambatch.formats.shard import resolve
from streambatch.formats.tar.names import NameRule
from streambatch.storage.settings import Storage


class WindowCorpus(Catalog):
    def __init__(self, held: Sequence[Record], storage: Storage, *, settled: bool) -> None:
        """Once the fields are `settled`, a window need not hold all of them."""
        shard = MemoryShard([key for key, _, _ in held], [values for _, values, _ in held], held[-1][2].about)
        super().__init__([shard.file], storage)
        self._held, self._settled = held, settled
        self._indexed = ShardIndex(shard, {"base": shard.scan()})

    def _name_members(self, dots: str) -> Naming:
        return Naming(NameRule(dots), "")  # The examples have their keys already.

    @cached_property
    def bases(self) -> list[Part]:
        return [self._indexed.base]

    def bind(self, name: str, field: Field, *, search: bool = False) -> Field | None:
        return field.renamed(field.stored or name) if self._settled else super().bind(name, field)

    def recast(self, fields: Mapping[str, Field]) -> dict[str, Field]:
        """Those of the bound fields that lack a rate or channels which the stream's audio was cast to, filled in."""
        meta = self._indexed.base.meta
        casts = meta.get("casts", {})
        changed: dict[str, Field] = {}
        for name, field in fields.items():
            if casts and isinstance(field, Audio):
                column = resolve(field.stored or name, field.reads, meta)
                if column and column.names[0] in casts:
                    filled = casts[column.names[0]].fill(field)
                    if (filled.rate, filled.channels) != (field.rate, field.channels):
                        changed[name] = filled
        return changed

    def index_with(self, number: int, fields: Sequence[Field], *, verify: bool = False) -> ShardIndex:
        indexed = self._indexed
        indexed.build(carried(fields))
        for field in fields:
            if isinstance(field, SequenceField) and field.part not in indexed.parts:
                attach(indexed, field, measured_shard(indexed, field))
        return indexed

    def indexed(self, number: int) -> ShardIndex:
        return self.index_with(number, self._needed)

    def _settle_own_lengths(self) -> None:
        """Nothing of a stream is cached."""

    @cached_property
    def _catalog(self) -> tuple[dict[str, Part], dict[str, Any]]:
        parts, meta = build_catalog(self.files, self.indexed, self.fields, 2**62, decoded=False)
        return parts, {**meta, "found": list(self.fields)} if self._settled else meta

    def describe(self, example: int) -> str:
        key, _, origin = self._held[example]
        return f"{origin.name}: example {key!r}"

    def keys(self, examples: np.ndarray[Any, Any]) -> list[str]:
        return [self._held[example][0] for example in examples.tolist()]
