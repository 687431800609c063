"""All the sources of a dataset after join and filter, with their examples numbered as one."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import AnyArray, Floats, Ints, Mask
from streambatch.corpus.cache import remembered_array
from streambatch.corpus.catalog import spelt
from streambatch.corpus.joined import Joined
from streambatch.corpus.opening import open_shards
from streambatch.corpus.pairing import Examples, choice_of
from streambatch.corpus.partner import Partner
from streambatch.corpus.repeats import Repeat, repeats_of
from streambatch.corpus.selection import Groups, Kept, Selection, groups_of, select
from streambatch.corpus.source import Source
from streambatch.corpus.summary import BlockSize
from streambatch.corpus.table import IndexTable, KeptTable
from streambatch.corpus.values import Pick, Values
from streambatch.errors import OptionError
from streambatch.fields.base import Field, SequenceField, mixed_forms
from streambatch.fields.binding import unknown_field
from streambatch.fields.derived import Derived
from streambatch.fields.entries import ABSENT, NO_NUMBER, EntryType, form_of
from streambatch.fields.inputs import hidden_last, is_foreign
from streambatch.formats.refs import NO_FORM, Form
from streambatch.plan.integers import edges_of
from streambatch.plan.partners import Choice
from streambatch.plan.rows import NORMAL_SPEED, Axis
from streambatch.storage.settings import Storage

log = logging.getLogger("streambatch")


@dataclass(frozen=True)
class Precedent:
    """The types that earlier examples of a stream have settled."""

    entries: Mapping[str, EntryType]
    are_text: Mapping[str, bool]  # For the columns that `where` and `group_by` have seen.


class _InSource(NamedTuple):
    """Those of some ascending examples that lie in one source."""

    source: Joined
    examples: Ints  # By the source's own numbers.
    first_place: int


def open_sources(
    sources: Sequence[Source], fields: Mapping[str, Field] | None, storage: Storage, blocks: BlockSize
) -> list[Joined]:
    shards = [open_shards(source, storage) for source in sources]
    names = [source.name or own.name for source, own in zip(sources, shards, strict=True)]
    uses = Counter(names)
    opened = []
    for at, (source, name) in enumerate(zip(sources, names, strict=True)):
        named = replace(source, name=f"{name} (source {at})") if uses[name] > 1 else source
        opened.append(Joined(named, shards[at], fields, blocks, is_alone=len(sources) == 1))
        if opened[-1].inferred and not source.join:
            for lack in shards[at].report.lacks:
                log.warning("%s", lack)
    for name, field in (fields or {}).items():
        if len(opened) > 1 and not any(source.holds(name) or name in source.tags for source in opened):
            raise unknown_field(name, field, "any source", [listing for own in shards for listing in own.listings])
    return opened


def _refuse_other_layout(name: str, sources: Sequence[Joined]) -> None:
    """A batch holds rows of all corpora, so a field cannot be padded or typed in two ways."""
    one, *others = sources
    for other in others:
        if isinstance(one.fields[name], Derived) != isinstance(other.fields[name], Derived):
            raise OptionError(
                f"{name!r} is derived in only one of {one.name} and {other.name}. Make it an sb.Derived in both."
            )
    options = dict.fromkeys(option for source in sources for option in source.fields[name].batch_options)
    options["partner"] = None
    for other, option in itertools.product(others, options):
        wishes = [getattr(source.fields[name], option, None) for source in (one, other)]
        # Compared as text too, for NaN. A dtype equals None if it is NumPy's default.
        if str(wishes[0]) != str(wishes[1]) and (option == "dtype" or wishes[0] != wishes[1]):
            raise OptionError(
                f"{name!r} has {option}={wishes[0]} in {one.name}, but {wishes[1]} in {other.name}. That holds "
                "for whole batches, so set it once, in the dataset's fields."
            )


def _common_fields(sources: Sequence[Joined]) -> dict[str, Field]:
    """The fields of a batch. Where they are inferred, the longest sequence comes first, and so leads."""
    fields: dict[str, Field] = {}
    for source in sources:
        fields |= {name: field for name, field in source.fields.items() if name not in fields}
    fields = hidden_last(fields)
    sequences = [name for name, field in fields.items() if isinstance(field, SequenceField)]
    for source in sources:
        if source.sequences.keys() != set(sequences):
            raise OptionError(
                f"{source.name} has the sequence fields {list(source.sequences)}, but the mix has {sequences}. "
                "Name the fields, and map them for each corpus with sb.Source(..., fields=...). "
                "The sequences that derived fields take must be the same too."
            )
    for name in fields:
        _refuse_other_layout(name, [source for source in sources if name in source.fields])
    first = sources[0]
    if not first.inferred or not sequences:
        return fields
    lead = max(sequences, key=lambda name: first.catalog_of(name).summary.lengths[name].total)
    return {lead: fields[lead], **fields}


class Corpus:
    """All sources, filtered and numbered as one. With no `selection`, even unreadable examples are kept."""

    def __init__(
        self,
        sources: Sequence[Joined],
        selection: Selection | None,
        earlier: Precedent | None = None,
        foreign: Mapping[Partner, "Corpus"] | None = None,
    ) -> None:
        """`foreign` has the corpus of each partner that comes from another."""
        self._foreign = foreign or {}
        self.sources = sources
        self.storage = sources[0].main.shards.storage
        self.files = [file for source in sources for file in source.main.shards.files]
        self.firsts = edges_of(np.array([len(source) for source in sources]))
        self.fields = _common_fields(sources)
        self.sequences = {name: field for name, field in self.fields.items() if isinstance(field, SequenceField)}
        self.derives = any(isinstance(field, Derived) for source in sources for field in source.fields.values())
        self.kept = [Kept(None, Counter()) for _ in sources]
        self.groups: Groups | None = None
        self.repeats: Sequence[Floats | None] = [None] * len(sources)
        self._speeds = (selection and selection.speeds) or [(NORMAL_SPEED,)] * len(sources)
        self._refuse_misplaced_partners()
        tables = self.index_tables(earlier.are_text if earlier else {})
        if selection:
            self.kept = list(map(select, sources, tables, itertools.repeat(selection), self._speeds))
            if selection.group_by is not None:
                self.groups = groups_of(tables, selection.group_by)
            if selection.repeat is not None:
                self.repeats = self._repeats(selection.repeat, tables)
        drawn = dict.fromkeys(field.partner for field in self.fields.values() if field.partner is not None)
        self.partners = {partner: self.choice(partner, self._foreign.get(partner, self)) for partner in drawn}
        # The fields and tags whose type the kept examples settle.
        self.entries = self._entries(earlier.entries if earlier else {})
        known = {name: entry for name, entry in self.entries.items() if entry.forms}
        self.precedent = Precedent(known, tables[0].are_text)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @property
    def is_stream(self) -> bool:
        """Whether it is only the part of one that is in memory."""
        return self.sources[0].main.shards.identity is None

    @property
    def unranged_bytes(self) -> int:
        """Those of the blocks that can only be read whole."""
        return sum(int(source.block_bytes()[~source.ranged()].sum()) for source in self.sources)

    @property
    def fastest(self) -> Ints:
        """The highest speed that each example is played at."""
        return np.repeat(list(map(max, self._speeds)), np.diff(self.firsts))

    @property
    def dropped(self) -> Counter[str]:
        return sum((kept.dropped for kept in self.kept), Counter())

    def index_tables(self, are_text: Mapping[str, bool] | None = None) -> list[IndexTable]:
        lead = next(iter(self.sequences), None)
        return [IndexTable(source, lead, are_text or {}) for source in self.sources]

    def kept_table(self, tables: Sequence[IndexTable] = ()) -> KeptTable:
        return KeptTable(tables or self.index_tables(), [kept.mask for kept in self.kept])

    def keep(self) -> Mask:
        """Which examples are kept."""
        pairs = zip(self.sources, self.kept, strict=True)
        return np.concatenate(
            [np.ones(len(source), bool) if kept.mask is None else kept.mask for source, kept in pairs]
        )

    def _refuse_misplaced_partners(self) -> None:
        for name, field in self.fields.items():
            if field.partner is not None and self.is_stream:
                raise OptionError(f"{name!r} is a partner's, which needs an index. Read shards without stream=True.")
            if is_foreign(field) and field.partner not in self._foreign:
                raise OptionError(f"{name!r} is a partner's, so it belongs in the dataset's fields, not in a Source's.")
        if self.sequences and next(iter(self.sequences.values())).partner is not None:
            raise OptionError(
                "The first sequence field leads, so it cannot be a partner's. Put one of the row's first."
            )

    def home(self, name: str) -> "Corpus":
        """The corpus that a field is read from."""
        return self._foreign.get(self.fields[name].partner, self)

    def choice(
        self, partner: Partner, home: "Corpus", usable: Mask | bool = True, has_rows: Mask | bool = True
    ) -> Choice:
        """Which of the `usable` examples of `home` each of its own may get as this partner."""
        rows = Examples(self.index_tables(), self.keep())
        choice = choice_of(partner, rows, Examples(home.index_tables(), home.keep() & usable))
        if choice.ranges is not None and (lacks := rows.kept & has_rows & (choice.ranges.sizes == 0)).any():
            raise OptionError(
                f"{self.describe(int(lacks.argmax()))} can have no {partner}: no example fits. "
                "Leave it out with where=, or loosen the partner."
            )
        return choice

    def source_lengths(self, at: int, name: str) -> Ints:
        """Each example's stored length in one source. A derived field has the most that any speed gives it."""
        source = self.sources[at]
        field = source.fields[name]
        if not isinstance(field, Derived):
            return source.lengths(name)
        table = IndexTable(source, next(iter(self.sequences)), {})
        return np.asarray(np.maximum.reduce([table.at_speed(speed)[f"{name}_lens"] for speed in self._speeds[at]]))

    def lengths(self, name: str) -> Ints:
        return np.concatenate([self.source_lengths(at, name) for at in range(len(self.sources))])

    def report_stale_length(self, example: int) -> None:
        """Drops the cached lengths of derived fields, because one is wrong for this example."""
        ((source, own, _),) = self._by_source(np.array([example]))
        for cache in source.length_caches:
            cache.drop(0, int(own[0]))

    def _repeats(self, repeat: Repeat, tables: Sequence[IndexTable]) -> list[Floats]:
        keep = self.keep()
        repeats = np.zeros(len(keep))
        repeats[keep] = repeats_of(repeat, self.kept_table(tables), int(keep.sum()))
        return np.split(repeats, self.firsts[1:-1])

    def _source_outputs(self, at: int, name: str) -> dict[Form, int]:
        keep = self.kept[at].mask
        forms, number = self.sources[at].outputs(name)
        found = {}
        for output, form in enumerate(forms):
            has_it = np.ones(1, bool) if number is None else number == output
            if keep is not None:
                has_it = has_it & keep
            if has_it.any():
                found[form] = int(self.firsts[at] + has_it.argmax())
        return found

    def outputs(self, name: str) -> dict[Form, int]:
        """The outputs that kept examples have, each with one of those examples."""
        if self.home(name) is not self:
            return self.home(name).outputs(name)
        found: dict[Form, int] = {}
        for at in range(len(self.sources)):
            for form, example in self._source_outputs(at, name).items():
                found.setdefault(form, example)
        return found

    def _entry_forms(self, name: str, *, lists: bool) -> dict[Form, int]:
        """What the kept examples' values of a field or tag are like, each with one of those examples."""
        found: dict[Form, int] = {}
        for at, source in enumerate(self.sources):
            first = int(self.firsts[at])
            if name not in source.fields:
                found.setdefault(form_of(source.tags.get(name), lists=lists), first)
                continue
            for form, example in self._source_outputs(at, name).items():
                found.setdefault(form_of(source.fields[name].default, lists=lists) if form == ABSENT else form, example)
            if NO_NUMBER in source.outputs(name).forms:  # Text stays text, as `where` saw it, whatever is kept.
                found.setdefault(NO_NUMBER, first)
        return found

    def _entries(self, earlier: Mapping[str, EntryType]) -> dict[str, EntryType]:
        entries: dict[str, EntryType] = {}
        for name in dict.fromkeys(name for source in self.sources for name in (*source.fields, *source.tags)):
            if name in self.fields and is_foreign(self.fields[name]):
                if name in self.home(name).entries:
                    entries[name] = self.home(name).entries[name]
                continue
            if name in self.fields and self.fields[name].hidden:
                continue
            if not all(source.fields[name].settles_entry for source in self.sources if name in source.fields):
                continue
            dtype = getattr(self.fields.get(name), "dtype", None)
            forms = self._entry_forms(name, lists=dtype is not None)
            entries[name] = EntryType(frozenset(forms), dtype)
            if name in earlier:
                for form, example in forms.items():
                    earlier[name].refuse_other(name, form, self.describe(example))
                entries[name] = EntryType(earlier[name].forms.union(forms), dtype)
        return entries

    def output_of(self, name: str, example: int) -> Form:
        if self.fields[name].partner is not None:
            return next(iter(self.outputs(name)), NO_FORM)
        ((source, own, _),) = self._by_source(np.array([example]))
        forms, number = source.outputs(name)
        if not forms:
            return NO_FORM
        return forms[0 if number is None else int(number[own[0]])]

    def _axis(self, name: str, *, apart: bool) -> Axis:
        field = self.sequences[name]
        outputs = self.outputs(name) or {field.output(NO_FORM): 0}
        if len(outputs) > 1 and (not apart or field.partner is not None):
            raise mixed_forms(name, field, outputs, self.home(name).describe)
        axes = [field.axis(name, form) for form in outputs]
        if field.partner is not None:
            axes = [replace(axis, partner=list(self.partners).index(field.partner)) for axis in axes]
        if len({axis.hop for axis in axes}) > 1:
            raise OptionError(f"The audio of {name!r} has several sample rates. Choose one: sb.Fbank(..., rate=16000).")
        widest = max(axes, key=lambda axis: axis.elements)
        return widest if len({form.rate for form in outputs}) == 1 else replace(widest, rate=None)

    def axes(self, *, apart: bool) -> list[Axis]:
        """The time axes. Unless batches keep unlike examples `apart`, those are an error now and not mid-job."""
        return [self._axis(name, apart=apart) for name in self.sequences]

    def remember(self, key: int, compute: Callable[[], Ints]) -> Ints:
        return remembered_array(self.storage, "plans", key, compute)

    def _by_source(self, examples: Ints) -> Iterator[_InSource]:
        edges = np.searchsorted(examples, self.firsts).tolist()
        for source, first, (low, high) in zip(self.sources, self.firsts, itertools.pairwise(edges), strict=False):
            if high > low:
                yield _InSource(source, examples[low:high] - first, low)

    def picks(self, name: str, examples: Ints) -> Iterator[Pick]:
        """Where a field of these ascending, distinct examples lies, shard by shard."""
        for source, own, first_place in self._by_source(examples):
            if name in source.fields:
                for pick in source.picks(name, own):
                    yield replace(pick, places=pick.places + first_place)

    def values(self, name: str, examples: Ints) -> Values:
        return Values(self.picks(name, examples), len(examples))

    def key_column(self, examples: Ints) -> AnyArray:
        """Of ascending examples. Numbers stay so until they are `spelt`, which is cheaper for one batch at a time."""
        runs = [run for source, own, _ in self._by_source(examples) for run in source.main.key_runs(own)]
        if runs and not any(isinstance(run, list) for run in runs):
            return np.concatenate(runs)
        return np.array(list(itertools.chain.from_iterable(map(spelt, runs))), object)

    def keys(self, examples: Ints) -> list[str]:
        return spelt(self.key_column(examples))

    def tags(self, examples: Ints) -> dict[str, list[Any]]:
        tags: dict[str, list[Any]] = {name: [] for source in self.sources for name in source.tags}
        for source, own, _ in self._by_source(examples):
            for name, column in tags.items():
                column += [source.tags.get(name)] * len(own)
        return tags

    def examples_of(self, key: str) -> Iterator[int]:
        """Those with this key, in order, whether they are kept or not."""
        for source, first in zip(self.sources, self.firsts.tolist(), strict=False):
            yield from (first + example for example in source.main.examples_of(key))

    def describe(self, example: int) -> str:
        ((source, own, _),) = self._by_source(np.array([example]))
        return source.main.describe(int(own[0]))
