"""All the sources of a dataset, with their examples numbered as one."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from streambatch.arrays import Ints
from streambatch.corpus.cache import remembered
from streambatch.corpus.cells import Found
from streambatch.corpus.selection import IndexTable, Selection, group_numbers, mixed_forms, select
from streambatch.corpus.source import Joined, Source
from streambatch.corpus.summary import BlockSize
from streambatch.errors import ExampleError, OptionError
from streambatch.fields.base import Field, Form, SequenceField
from streambatch.fields.entries import ABSENT, NO_NUMBER, Entry, form_of
from streambatch.formats.part import Part
from streambatch.plan.integers import edges_of
from streambatch.plan.rows import Axis, Table, slices
from streambatch.storage.settings import Storage

log = logging.getLogger("streambatch")

FORGIVEN = 8  # Unreadable examples that never count as too many.


class Examples(Protocol):
    """What a reader needs to know of numbered examples. `examples` are ascending and distinct."""

    fields: dict[str, Field]
    entries: dict[str, Entry]

    def find(self, name: str, examples: Ints) -> Iterator[Found]: ...

    def keys(self, examples: Ints) -> list[str]: ...

    def tags(self, examples: Ints) -> dict[str, list[Any]]: ...

    def describe(self, example: int) -> str: ...


def too_many(failed: int, seen: int, rate: float, last: str) -> None:
    if failed > max(FORGIVEN, rate * seen):
        raise ExampleError(
            f"{failed} of {seen} examples are unreadable, above max_error_rate={rate}. Repair the data, or raise "
            f"the rate. One of them is {last}"
        )


def _refuse_other_layout(name: str, sources: Sequence[Joined]) -> None:
    """A batch holds rows of all corpora, so a field cannot be padded or typed in two ways."""
    one, *others = sources
    options = dict.fromkeys(option for source in sources for option in source.fields[name].batch_options)
    for other, option in itertools.product(others, options):
        wishes = [getattr(source.fields[name], option, None) for source in (one, other)]
        # Compared as text too, for NaN. A dtype equals None if it is NumPy's default.
        if str(wishes[0]) != str(wishes[1]) and (option == "dtype" or wishes[0] != wishes[1]):
            raise OptionError(
                f"{name!r} has {option}={wishes[0]} in {one.name}, but {wishes[1]} in {other.name}. That holds "
                "for whole batches, so set it once, in the dataset's fields."
            )


class SourceMarks(NamedTuple):
    """Hashes of all that a plan knows of one source. Those of columns that it lacks are None."""

    keys: str
    weight: float | None
    lengths: dict[str, str]  # By field, for those in the shards themselves.
    joined_lengths: dict[str, str]
    blocks: str
    block_bytes: str
    seekable: str
    keep: str | None
    groups: str | None


def _hash(column: Ints) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(column).data)


class Corpus:
    def __init__(
        self,
        given: Sequence[Source],
        fields: Mapping[str, Field] | None,
        storage: Storage,
        blocks: BlockSize,
        selection: Selection | None,
    ) -> None:
        self.storage = storage
        self.sources = sources = [
            Joined(s, fields, storage, target=blocks.target, decoded=blocks.decoded) for s in given
        ]
        self.files = [file for source in sources for file in source.main.files]
        if len({source.weight is None for source in sources}) > 1:
            raise OptionError("Some Sources have a weight and some have none. Give all of them one, or none.")
        names = [source.name for source in self.sources]
        for at, source in enumerate(self.sources):
            source.name += f" (source {at})" * (names.count(source.name) > 1)
        self.firsts = edges_of(np.array([len(source) for source in self.sources]))
        self.fields: dict[str, Field] = {}
        for source in self.sources:
            self.fields |= {name: field for name, field in source.fields.items() if name not in self.fields}
        first = self.sources[0]
        sequences = [name for name, field in self.fields.items() if isinstance(field, SequenceField)]
        for source in self.sources:
            if set(source.sequences) != set(sequences):
                raise OptionError(
                    f"{source.name} has the sequence fields {source.sequences}, but the mix has {sequences}. "
                    "Name the fields, and map them for each corpus with sb.Source(..., fields=...)."
                )
        for name in self.fields:
            _refuse_other_layout(name, [source for source in self.sources if name in source.fields])
        if first.inferred and sequences:  # The lead is the longest.
            lead = max(sequences, key=lambda name: first.home(name).about_lengths(name)[1])
            self.fields = {lead: self.fields[lead], **self.fields}
        self.sequences = {name: field for name, field in self.fields.items() if isinstance(field, SequenceField)}
        self.dropped: Counter[str] = Counter()
        self.first_unreadable = ""
        self.entries: dict[str, Entry] = {}  # The fields and tags whose type the selected examples settle.
        self._keep: list[Ints | None] = [None] * len(sources)
        self._groups: Sequence[Ints | None] = [None] * len(sources)

        if selection:
            wheres = [(selection.where, source.where) for source in given]
            self.select(wheres, selection.group_by, skip=selection.skip, max_error_rate=selection.max_error_rate)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def index_tables(self) -> list[IndexTable]:
        return [IndexTable(source, next(iter(self.sequences), None)) for source in self.sources]

    def select(
        self,
        wheres: Sequence[Sequence[Any]],
        group_by: str | Sequence[str] | None,
        *,
        skip: bool,
        max_error_rate: float,
    ) -> None:
        tables = self.index_tables()
        for at, (source, table, where) in enumerate(zip(self.sources, tables, wheres, strict=True)):
            selection = select(source, table, where, skip=skip)
            self._keep[at] = selection.keep
            self.dropped += selection.dropped
            if failed := selection.dropped["unreadable"]:
                example = int(source.unusable()[0])
                self.first_unreadable = sample = f"{source.main.describe(example)}: {source.complaint(example)}"
                too_many(failed, len(source), max_error_rate, sample)
                log.warning("Skipping %d unreadable example(s), such as %s", failed, sample)
        if group_by is not None:
            self._groups = group_numbers(tables, group_by)
        self.entries = self._entries()

    def _source_outputs(self, at: int, name: str) -> dict[Form, int]:
        source = self.sources[at]
        keep = self._keep[at]
        forms, number = source.outputs(name)
        found = {}
        for own, form in enumerate(forms):
            has = True if number is None else number == own
            has = np.atleast_1d(has if keep is None else has & keep)
            if has.any():
                found[form] = int(self.firsts[at] + has.argmax())
        return found

    def outputs(self, name: str) -> dict[Form, int]:
        """The outputs that kept examples have, each with one of those examples."""
        found: dict[Form, int] = {}
        for at in range(len(self.sources)):
            found |= {form: example for form, example in self._source_outputs(at, name).items() if form not in found}
        return found

    def entry_forms(self, name: str) -> dict[Form, int]:
        """What the kept examples' values of a field or tag are like, each with one of those examples."""
        lists = getattr(self.fields.get(name), "dtype", None) is not None
        found: dict[Form, int] = {}
        for at, source in enumerate(self.sources):
            if name not in source.fields:
                found.setdefault(form_of(source.tags.get(name), lists=lists), int(self.firsts[at]))
                continue
            for form, example in self._source_outputs(at, name).items():
                found.setdefault(form_of(source.fields[name].default, lists=lists) if form == ABSENT else form, example)
            if NO_NUMBER in source.outputs(name)[0]:  # Text stays text, as `where` saw it, whatever is kept.
                found.setdefault(NO_NUMBER, int(self.firsts[at]))
        return found

    def _entries(self) -> dict[str, Entry]:
        names = dict.fromkeys(name for source in self.sources for name in (*source.fields, *source.tags))
        return {
            name: Entry(frozenset(self.entry_forms(name)), getattr(self.fields.get(name), "dtype", None))
            for name in names
            if all(source.fields[name].settles_entry for source in self.sources if name in source.fields)
        }

    def output_of(self, name: str, example: int) -> Form:
        ((source, _, own),) = self._split(np.array([example]))
        forms, number = source.outputs(name)
        return (forms or [Form()])[0 if number is None else number[own[0]]]

    def axes(self, *, apart: bool) -> list[Axis]:
        """The time axes. Unless batches keep unlike examples `apart`, those are an error now and not mid-job."""
        axes = []
        for name, field in self.sequences.items():
            outputs = self.outputs(name) or {field.output(Form()): 0}
            if len(outputs) > 1 and not apart:
                one, other, *_ = ((self.describe(example), form) for form, example in list(outputs.items())[:2])
                raise mixed_forms(name, field, one, other)
            if len({field.axis(name, form).hop for form in outputs}) > 1:
                raise OptionError(
                    f"The audio of {name!r} has several sample rates. Choose one: sb.Fbank(..., rate=16000)."
                )
            axis = max((field.axis(name, form) for form in outputs), key=lambda axis: axis.elements)
            axes.append(axis if len({form.rate for form in outputs}) == 1 else replace(axis, rate=None))
        return axes

    def tables(self, axes: Sequence[Axis]) -> list[Table]:
        """One table for each corpus of a weighted mix, or else one for all."""
        tables = [
            Table(
                lengths=[source.lengths(name) for name in self.sequences],
                blocks=source.main.layout["blocks"],
                block_bytes=source.block_bytes(),
                seekable=source.main.layout["seekable"].view(bool),
                keep=keep,
                groups=groups,
                rates=index[f"{axes[0].name}_rate"]
                if axes and axes[0].rate is None and len(self.outputs(axes[0].name)) > 1
                else None,
                weight=source.weight,
            )
            for source, keep, groups, index in zip(
                self.sources, self._keep, self._groups, self.index_tables(), strict=True
            )
        ]
        return tables if len(tables) == 1 or tables[0].weight else [Table.join(tables)]

    def marks(self) -> list[SourceMarks]:
        """They name the examples, their lengths and their selection, wherever the files lie."""
        marks = []
        for source, keep, groups in zip(self.sources, self._keep, self._groups, strict=True):
            main = source.main
            joined = [name for name in self.sequences if source.home(name) is not main]
            own = SourceMarks(
                keys=main.keys_hash,
                weight=source.weight,
                lengths={name: main.about_lengths(name)[0] for name in self.sequences if name not in joined},
                joined_lengths={name: _hash(source.lengths(name)) for name in joined},
                blocks=_hash(main.layout["blocks"]),
                block_bytes=_hash(source.block_bytes()),
                seekable=_hash(main.layout["seekable"]),
                keep=None if keep is None else _hash(keep),
                groups=None if groups is None else _hash(groups),
            )
            marks.append(own)
        return marks

    def remember(self, key: int, compute: Callable[[], Ints]) -> Ints:
        def build() -> tuple[dict[str, Part], dict[str, Any]]:
            result = compute()
            return {"result": Part({"numbers": result.ravel()})}, {"shape": result.shape}

        parts, meta = remembered(self.storage, "plans", key, build)
        return np.asarray(parts["result"]["numbers"].reshape(meta["shape"]))

    def _split(self, examples: Ints) -> Iterator[tuple[Joined, int, Ints]]:
        edges = np.searchsorted(examples, self.firsts)
        for source, low, high, first in zip(self.sources, edges, edges[1:], self.firsts, strict=False):
            if high > low:
                yield source, low, examples[low:high] - first

    def find(self, name: str, examples: Ints) -> Iterator[Found]:
        for source, low, own in self._split(examples):
            for found in source.find(name, own) if name in source.fields else ():
                yield found._replace(places=found.places + low)

    def keys(self, examples: Ints) -> list[str]:
        return [key for source, _, own in self._split(examples) for key in source.main.keys(own)]

    def numbers(self, keys: Sequence[str]) -> list[int]:
        """The first example with each of these keys, or -1."""
        places = dict.fromkeys(keys, -1)
        for part in slices(len(self)):
            found = self.keys(np.arange(part.start, part.stop))
            places |= {key: part.start + at for at, key in reversed(list(enumerate(found))) if places.get(key) == -1}
            if -1 not in places.values():
                break
        return [places[key] for key in keys]

    def tags(self, examples: Ints) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for source in self.sources for name in source.tags)
        return {
            name: [tag for source, _, own in self._split(examples) for tag in [source.tags.get(name)] * len(own)]
            for name in names
        }

    def describe(self, example: int) -> str:
        ((source, _, own),) = self._split(np.array([example]))
        return source.main.describe(int(own[0]))
