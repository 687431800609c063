"""The cached lengths of stored fields that run a user's code."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.cache import remembered
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.indexfile import load_refs, refs_section
from streambatch.corpus.lengthcache import SAMPLE_ROWS, LengthCache, Witnesses, sampled_rows
from streambatch.corpus.measuring import behaviour, measure_rows, with_measures
from streambatch.corpus.sections import Sections
from streambatch.corpus.shards import Shards, early_index
from streambatch.fields.base import Field, SequenceField
from streambatch.formats.locations import SAMPLED_SHARDS, spread_over

_SAMPLE_BYTES = 8 << 20  # Of payload, which must be read and decoded at every start.
_MOST_SAMPLED_SHARDS = 32


def _sampled_rows(index: ShardIndex, field: SequenceField, shards: int) -> Ints:
    """The rows of one of so many sampled shards."""
    count = SAMPLE_ROWS // shards
    sizes = index.refs[field].size
    if sizes.any():
        count = min(count, int(_SAMPLE_BYTES / shards / sizes.mean()) + 1)
    return sampled_rows(len(index), count)


class OwnLengths:
    """The cached lengths of those fields of one source that run a user's code."""

    def __init__(self, shards: Shards, fields: Sequence[SequenceField]) -> None:
        self._shards = shards
        self._fields = fields
        self._storage = shards.storage
        self.cache = LengthCache(shards.storage, str(shards.identity), self._behaviour)

    @staticmethod
    def of(shards: Shards, fields: Iterable[Field]) -> "OwnLengths | None":
        """The cached lengths that belong to the user's code as it is now, if there is anything to cache."""
        own = [field for field in fields if isinstance(field, SequenceField) and field.runs_own_code]
        return OwnLengths(shards, own) if own and shards.identity else None

    def _sampled(self, count: int) -> list[ShardIndex]:
        return [early_index(self._shards, number, self._fields) for number in spread_over(self._shards.files, count)]

    def _behaviour(self, witnesses: Witnesses) -> object:
        sampled = self._sampled(SAMPLED_SHARDS)
        if sum(map(len, sampled)) < SAMPLE_ROWS:
            sampled = self._sampled(_MOST_SAMPLED_SHARDS)
        marks: list[object] = []
        for field in self._fields:
            marks += [type(field).__qualname__, field.version, field.signature]
            for index in sampled:
                marks.append(behaviour(index, field, _sampled_rows(index, field, len(sampled))))
            for number, rows in sorted(witnesses.items()):
                marks.append(behaviour(early_index(self._shards, number, [field]), field, np.sort(rows)))
        return marks

    def measured(self, unmeasured: ShardIndex, number: int) -> ShardIndex:
        """The index of shard `number`, with the lengths that the user's code gives."""

        def build() -> Sections:
            sections = (refs_section(measure_rows(unmeasured, field)) for field in self._fields)
            return Sections({str(at): section for at, section in enumerate(sections)}, {})

        cached = remembered(self._storage, f"{self.cache.folder}/shards", number, build)
        refs = dict(unmeasured.refs)
        for at, field in enumerate(self._fields):
            refs[field] = with_measures(refs[field], load_refs(cached.named[str(at)]))
        return replace(unmeasured, refs=refs, on_stale_length=partial(self.cache.drop, number))

    def wrong_rows(self, number: int, rows: Ints) -> list[int]:
        """Those rows of a shard for which the code no longer gives what is cached."""
        unmeasured = self._shards.index(number, self._fields)
        index = self.measured(unmeasured, number)
        wrong = np.zeros(len(rows), bool)
        for field in self._fields:
            now = measure_rows(unmeasured, field, rows)
            cached = index.refs[field]
            wrong |= now.length != cached.length[rows]
            wrong |= (now.form < 0) != (cached.form[rows] < 0)
        return list(rows[wrong].tolist())
