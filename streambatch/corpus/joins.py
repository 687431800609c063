"""Side files that are joined to a corpus: what their columns are called, and which row belongs to which example."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.corpus.cache import Parts, remembered
from streambatch.corpus.catalog import Catalog
from streambatch.corpus.sidefiles import as_shard, is_side_file
from streambatch.errors import OptionError
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.infer import RESERVED, infer_fields
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Value
from streambatch.formats.locations import find_shards
from streambatch.formats.part import Part, numbers
from streambatch.formats.shard import output_name
from streambatch.storage.settings import Storage

UNMATCHED = -1


def join_entries(join: Any) -> Iterator[tuple[str | None, Any]]:
    """Each side's name, if it has one, and its files. `join` is a side, a dict of sides, or a list of those."""
    if isinstance(join, Mapping):
        yield from join.items()
    elif isinstance(join, list | tuple):
        for inner in join:
            yield from join_entries(inner) if isinstance(inner, Mapping) else [(None, inner)]
    elif join is not None:
        yield None, join


def _plain_name(stored: str) -> str:
    """What a side file calls the shards' `txt` or `json:text`."""
    return output_name(stored).removeprefix("json:")


class Side:
    """With a `name`, its lead goes by that name, and each other column by `<name>_<column>`."""

    def __init__(self, name: str | None, pattern: Any, storage: Storage, key: str | None, dots: str) -> None:
        if name in RESERVED:
            raise OptionError(f"A join cannot be called {name!r}: batches use that name themselves. Rename it.")
        self.name = name
        self._key = key
        found = find_shards(pattern, storage)
        files = [as_shard(file, storage, key, name) if is_side_file(file) else file for file in found]
        self.corpus = Catalog(files, storage, dots=dots)
        if key and self.corpus.bind("key", Value(key)):
            self.corpus = Catalog(files, storage, key, dots=dots)

    def _lead(self, fields: Mapping[str, Field]) -> str | None:
        if self.name in fields:
            return self.name
        sequences = {name: field for name, field in fields.items() if isinstance(field, SequenceField)}
        candidates = list(sequences or (name for name in fields if name != self._key))
        if len(candidates) == 1:
            return candidates[0]
        if not sequences:
            return None
        parts = self.corpus.index_with(0, list(sequences.values())).parts
        return max(sequences, key=lambda name: int(parts[sequences[name].part]["length"].sum()))

    @cached_property
    def fields(self) -> dict[str, Field]:
        """All that it holds, by the names that it is joined under."""
        fields = infer_fields(self.corpus.bases)
        if self.name is None:
            return fields
        lead = self._lead(fields)
        return {self.name if name == lead else f"{self.name}_{name}": field for name, field in fields.items()}

    def bind(self, name: str, wanted: Field, in_main: Field | None) -> Field | None:
        """The field, if this side holds it by name. `in_main` is what the shards themselves hold for it."""
        stored = wanted.stored or name
        replaced = in_main and _plain_name(in_main.stored or name)
        if self.name is None:
            found = self.corpus.bind(name, wanted.renamed(stored))
            if not found and replaced and isinstance(wanted, Value | Tokens):
                found = self.corpus.bind(name, wanted.renamed(replaced))
            return found
        for joined in (stored, replaced):
            if joined in self.fields:
                return wanted.renamed(self.fields[joined].stored or "")
        if name not in self.fields:
            return None
        if found := self.corpus.bind(name, wanted):
            return found
        raise OptionError(
            f"The field {name!r} has the name of what is joined from {self.corpus.name}, which has no {stored!r}. "
            "Leave out the stored name, or rename the field."
        )


def _first_repeat(keys: pa.Array) -> int | None:
    import pyarrow.compute as pc

    repeats = np.flatnonzero(numbers(pc.index_in(keys, keys)) != np.arange(len(keys)))
    return int(repeats[0]) if len(repeats) else None


def matches(main: Catalog, side: Catalog) -> Ints:
    """For each example of `main`, the one of `side` with its key, or UNMATCHED."""

    def distinct_keys(corpus: Catalog) -> pa.Array:
        keys = pa.array(corpus.keys(np.arange(len(corpus))), pa.large_string())
        if (repeat := _first_repeat(keys)) is not None:
            raise OptionError(
                f"{corpus.describe(repeat)} comes twice, so the join is ambiguous. "
                "Keep one of them, or name a column of distinct keys with key=."
            )
        return keys

    def build() -> Parts:
        import pyarrow.compute as pc

        rows = pc.index_in(distinct_keys(main), distinct_keys(side)).fill_null(UNMATCHED)
        return {"match": Part({"row": numbers(rows)})}, {}

    parts, _ = remembered(main.storage, "matches", (main.identity, side.identity), build)
    return np.asarray(parts["match"]["row"])
