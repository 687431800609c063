"""Measures the derived fields of one source, by running their functions over its examples."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from streambatch.arrays import AnyArray, Ints
from streambatch.corpus.cache import remembered_array
from streambatch.corpus.joined import Joined
from streambatch.corpus.lengthcache import SAMPLE_ROWS, LengthCache, Witnesses, sampled_rows, suspects
from streambatch.corpus.whole import whole_values
from streambatch.errors import Error, ExampleError
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.derived import Derived
from streambatch.fields.entries import EntryType
from streambatch.fields.inputs import KEY, lens_owner, origins
from streambatch.fields.tokens import Tokens
from streambatch.formats.locations import SAMPLED_SHARDS, spread_over
from streambatch.formats.refs import NO_FORM
from streambatch.storage.progress import Progress
from streambatch.storage.settings import digest

# In place of a length. A failure counts only if `where` keeps that example.
_REJECTED = -1  # By an ExampleError.
_FAILED = -2

_RUN_ROWS = 8192  # Those that are held at one time.
_RUN_PAYLOADS = 32  # The same if sequences must be decoded. It is also their sample.


def _in_batch_layout(field: SequenceField, frames: AnyArray) -> AnyArray:
    return frames.T if field.channels_first else frames


def _length(result: AnyArray | Error) -> int:
    if isinstance(result, Error):
        return _REJECTED if isinstance(result, ExampleError) else _FAILED
    return len(result)


class Measurer:
    """One derived field of one source. `table` gives the lengths that it takes."""

    def __init__(self, source: Joined, name: str, table: Mapping[str, AnyArray]) -> None:
        self._source = source
        self._name = name
        fields = source.fields
        taken = origins(name, fields)
        self._lens = {own: table[own] for own in taken if lens_owner(own, fields)}
        self._fields = {own: fields[own] for own in [name, *taken] if own in fields}
        stored = [field for field in self._fields.values() if not isinstance(field, Derived | Tokens)]
        self._decodes = any(isinstance(field, SequenceField) for field in stored)
        self._unusable = source.unusable()

    @property
    def mark(self) -> str:
        """All that the lengths depend on, apart from the user's code."""
        catalogs = [catalog.identity for catalog in self._source.catalogs]
        fields = [(name, field.signature, repr(field.default)) for name, field in self._fields.items()]
        lens = [xxhash.xxh3_64_hexdigest(np.ascontiguousarray(own).data) for own in self._lens.values()]
        return digest(catalogs, fields, lens, repr(self._source.tags))

    def _as_given(self, name: str, field: Field, value: Any) -> Any:
        """A stored value as a row has it."""
        if isinstance(field, SequenceField):
            if value is None:
                form = next(iter(self._source.outputs(name).forms), field.output(NO_FORM))
                value = np.zeros((0, *form.shape), form.dtype or np.float32)
            return _in_batch_layout(field, value)
        if value is None:
            return [] if field.timed else field.default
        return value

    def _stored(self, name: str, examples: Ints) -> list[Any]:
        field = self._fields[name]
        column: list[Any] = [None] * len(examples)
        for pick in self._source.picks(name, examples):
            for place, value in zip(pick.places.tolist(), whole_values(pick), strict=True):
                column[place] = value if isinstance(value, ExampleError) else self._as_given(name, field, value)
        if field.settles_entry and not field.hidden:
            entry = EntryType(frozenset(self._source.outputs(name).forms), getattr(field, "dtype", None))
            if not entry.takes_as_they_are(column):
                return list(map(entry.value, column))
        return column

    def _computed(self, field: Derived, arguments: Sequence[Any]) -> AnyArray | Error:
        if failures := [argument for argument in arguments if isinstance(argument, Error)]:
            return failures[0]
        try:
            return _in_batch_layout(field, field.compute(arguments))
        except Error as error:
            return error

    def _column(self, name: str, examples: Ints) -> list[Any]:
        """A value or an error for each of these ascending examples."""
        source = self._source
        field = self._fields.get(name)
        if name in self._lens:
            return list(self._lens[name][examples].tolist())
        if name in source.tags:
            return [source.tags[name]] * len(examples)
        if field is None:
            assert name == KEY
            return source.main.keys(examples)
        if not isinstance(field, Derived):
            return self._stored(name, examples)
        rows = zip(examples, *(self._column(own, examples) for own in field.takes), strict=True)
        return [self._computed(field, arguments) for _, *arguments in rows]

    def _results(self, examples: Ints) -> Iterator[AnyArray | Error]:
        run = _RUN_PAYLOADS if self._decodes else _RUN_ROWS
        for low in range(0, len(examples), run):
            yield from self._column(self._name, examples[low : low + run])

    def lengths(self, examples: Ints) -> Ints:
        """0 for one whose inputs are known to be unreadable."""
        usable = ~np.isin(examples, self._unusable)
        count = int(usable.sum())
        results = Progress(self._results(examples[usable]), f"Measuring {self._name}", count, delay=2, leave=False)
        lengths = np.zeros(len(examples), np.int64)
        lengths[usable] = list(map(_length, results))
        return lengths

    def complaint(self, example: int) -> str:
        (error,) = self._results(np.array([example]))
        return f"{self._source.main.describe(example)}: {error}"

    def refuse_failures(self, examples: Ints) -> None:
        """Raises if the function does worse than reject one of these examples."""
        failed = examples[measured_lengths(self._source, self)[examples] == _FAILED]
        for error in self._results(failed[:1]):
            assert isinstance(error, Error)
            raise type(error)(self.complaint(int(failed[0]))) from error

    def behaviour(self, witnesses: Witnesses) -> object:
        """Computed floats differ between machines, so only whole numbers count with their values."""
        firsts = self._source.main.summary.firsts.tolist()
        shards = spread_over(self._source.main.shards.files, SAMPLED_SHARDS)
        count = (_RUN_PAYLOADS if self._decodes else SAMPLE_ROWS) // len(shards)
        sampled = [firsts[number] + sampled_rows(firsts[number + 1] - firsts[number], count) for number in shards]
        examples = np.concatenate([*sampled, np.array(witnesses.get(0, ()), np.int64)])
        hasher = xxhash.xxh3_64()
        for result in self._results(np.setdiff1d(examples, self._unusable)):
            hasher.update(str(_length(result)).encode())
            if isinstance(result, np.ndarray) and result.dtype.kind in "biu":
                hasher.update(result.tobytes())
        return [hasher.hexdigest(), [getattr(field, "version", 0) for field in self._fields.values()]]


def _through_cache(source: Joined, measurer: Measurer, mark: str) -> Ints:
    storage = source.main.shards.storage

    def measure(cache: LengthCache) -> Ints:
        cache.make_room()
        return measurer.lengths(np.arange(len(source)))

    cache = LengthCache(storage, mark, measurer.behaviour)
    lengths = remembered_array(storage, cache.folder, "derived", partial(measure, cache))
    checked = suspects([lengths], np.flatnonzero(lengths < 0))
    if wrong := checked[measurer.lengths(checked) != lengths[checked]].tolist():
        cache.drop(0, wrong[0])
        cache = LengthCache(storage, mark, measurer.behaviour)
        lengths = remembered_array(storage, cache.folder, "derived", partial(measure, cache))
    source.length_caches.append(cache)
    return lengths


def measured_lengths(source: Joined, measurer: Measurer) -> Ints:
    """Of every example, and below 0 where the function raises an error."""
    mark = measurer.mark
    if mark not in source.measured:
        if source.main.shards.identity is None:
            source.measured[mark] = measurer.lengths(np.arange(len(source)))
        else:
            source.measured[mark] = _through_cache(source, measurer, mark)
    return source.measured[mark]
