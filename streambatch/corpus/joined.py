"""One source, opened: its shards, with the rows of its side files matched to them by key."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints, Mask
from streambatch.corpus.binder import Binder
from streambatch.corpus.catalog import Catalog, small_values
from streambatch.corpus.lengthcache import LengthCache
from streambatch.corpus.matching import UNMATCHED, matches
from streambatch.corpus.shards import Shards
from streambatch.corpus.sides import Side
from streambatch.corpus.source import Source, untagged, wanted_fields
from streambatch.corpus.summary import NO_OUTPUT, BlockSize, Outputs
from streambatch.corpus.values import Pick
from streambatch.errors import OptionError
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.binding import reading
from streambatch.fields.clips import Clips
from streambatch.fields.derived import Derived
from streambatch.fields.inputs import Named, as_stored, is_foreign, laid_out
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Value
from streambatch.formats.refs import Form


def is_stored_here(field: Field) -> bool:
    return not isinstance(field, Derived) and not is_foreign(field)


class _Home(NamedTuple):
    """Where some fields lie."""

    catalog: Catalog
    match: Ints | None = None  # In a side: for each example, the side's row with its key, or UNMATCHED.

    def in_order(self, column: Ints, absent: int) -> Ints:
        """A column of its catalog, in the order of the source's examples."""
        if self.match is None:
            return column
        ordered = np.full(len(self.match), absent, column.dtype)
        matched = self.match != UNMATCHED
        ordered[matched] = column[self.match[matched]]
        return ordered


class Joined:
    """A catalog of the source's own shards, and one for each side. Examples go by their numbers in the first."""

    def __init__(
        self,
        source: Source,
        shards: Shards,
        shared: Mapping[str, Field] | None,
        blocks: BlockSize,
        *,
        is_alone: bool = True,
    ) -> None:
        """`shared` are the dataset's fields. Unless it `is_alone`, it may have no example of an optional one."""
        self.tags = dict(source.tags)
        self.where = source.where
        self.name = source.name or shards.name
        wanted = wanted_fields(source, shared)
        clips = [field for field in (wanted or {}).values() if isinstance(field, Clips)]
        optional = {name for name, field in (shared or {}).items() if field.optional}
        may_lack = set() if is_alone else optional - source.fields.keys()
        may_lack.update(name for field in clips for name in field.takes[int(is_alone) :])
        key = source.key
        sides: list[Side] = []
        if source.join is not None:
            from streambatch.corpus.joining import open_sides  # Plain shards need not wait for the readers.

            key, sides = open_sides(source, shards, wanted, blocks)
        self._binder = Binder(shards, sides)
        self.inferred = wanted is None
        if wanted is None:
            everything = self._binder.everything()
            kept = untagged(source, {name: own.field for name, own in everything.items()})
            self._bound = {name: everything[name] for name in kept}
            self.fields = {name: own.field for name, own in self._bound.items()}
        else:
            wanted = laid_out(self._with_stored_inputs(wanted))
            stored = {name: field for name, field in wanted.items() if is_stored_here(field)}
            self._bound = {
                name: self._binder.bind(name, field, may_lack=name in may_lack) for name, field in stored.items()
            }
            self.fields = wanted | {name: own.field for name, own in self._bound.items()}
        for field in clips:
            self._refuse_more_clips(field)
        self.measured: dict[str, Ints] = {}  # The lengths of derived fields, by what they depend on.
        self.length_caches: list[LengthCache] = []  # Where those lie.
        self.sequences = {name: field for name, field in self.fields.items() if isinstance(field, SequenceField)}
        self.main = Catalog(shards, self._fields_in(None), key, blocks, may_lack)
        self._homes: dict[Side | None, _Home] = {None: _Home(self.main)}
        for side in sides:
            catalog = Catalog(side.shards, self._fields_in(side), side.key, blocks)
            self._homes[side] = _Home(catalog, matches(self.main, catalog, side.fields))

    def _with_stored_inputs(self, wanted: dict[str, Field]) -> dict[str, Field]:
        named = {name: field for name, field in wanted.items() if isinstance(field, Named)}
        if not named:
            return wanted
        inferred = {name: own.field for name, own in self._binder.everything().items()}
        return wanted | {name: as_stored(name, field, inferred) for name, field in named.items()}

    def _refuse_more_clips(self, clips: Clips) -> None:
        """Any shard may have them, not only the sampled ones."""
        excess = reading(self.fields[clips.takes[0]], clips.excess)
        shards = self._binder.shards_of(self._bound[clips.takes[0]])
        if Catalog(shards, {"excess": excess}, None, BlockSize(), may_lack=["excess"]).summary.found:
            raise OptionError(f"{self.name} has {clips.excess!r}, and so more than {clips.most} clips. Raise most=.")

    def __getstate__(self) -> dict[str, Any]:
        """`where` has been applied by now, and is often a lambda, which does not pickle."""
        return {**vars(self), "where": None}

    def _fields_in(self, side: Side | None) -> dict[str, Field]:
        return {name: own.field for name, own in self._bound.items() if own.side is side}

    def __len__(self) -> int:
        return len(self.main)

    @property
    def catalogs(self) -> list[Catalog]:
        return [home.catalog for home in self._homes.values()]

    def _home(self, name: str) -> _Home:
        return self._homes[self._bound[name].side]

    def catalog_of(self, name: str) -> Catalog:
        return self._home(name).catalog

    def lengths(self, name: str) -> Ints:
        home = self._home(name)
        return home.in_order(home.catalog.lengths(name), 0)

    def _derived_outputs(self, name: str, field: Derived) -> Outputs:
        """Only its rate is known before it runs."""
        like = field.takes[0] if isinstance(field, Clips) else field.like
        if field.rate or like is None:
            return Outputs([Form(rate=field.rate or 0)], None)
        model = self.sequences[like]
        if is_foreign(model):
            raise OptionError(f"{name!r} cannot be like {like!r}, which is of another corpus. Give length=.")
        forms, number = self.outputs(like)
        return Outputs([Form(rate=model.axis(like, form).rate or 0) for form in forms], number)

    def outputs(self, name: str) -> Outputs:
        if isinstance(field := self.fields[name], Derived):
            return self._derived_outputs(name, field)
        home = self._home(name)
        forms, number = home.catalog.summary.outputs[name]
        return Outputs(forms, None if number is None else home.in_order(number, NO_OUTPUT))

    def metadata_names(self) -> list[str]:
        """The fields, tags and stored names that hold text or small values."""
        fields = [name for name, own in self._bound.items() if self._binder.is_metadata(own)]
        return [*fields, *self.tags, *self._binder.metadata_names()]

    def metadata(self, name: str) -> list[Any] | None:
        """Every example's value of a field, tag or stored name, or None if there is no such thing."""
        if name in self.tags:
            return [self.tags[name]] * len(self)
        try:
            bound = self._bound.get(name)
            if bound is None or (bound.field.hidden and name in self.sequences):
                bound = self._binder.bind(name, Value())
        except OptionError:
            return None
        catalog, match = self._homes[bound.side]
        values = small_values(catalog.shards, bound.field)
        if all(value is None for value in values) and name not in self.metadata_names():
            return None
        if match is None:
            return values
        return [None if row == UNMATCHED else values[row] for row in match.tolist()]

    def block_bytes(self) -> Ints:
        """With an even share of the payload that is joined."""
        starts, sizes, *_ = self.main.summary.blocks
        joined = 0
        for side in self.catalogs[1:]:
            if any(isinstance(own, SequenceField) and not isinstance(own, Tokens) for own in side.fields.values()):
                joined += int(side.summary.blocks.sizes.sum()) // max(len(side), 1)
        return sizes + joined * np.diff(starts) if joined else sizes

    def holds(self, name: str) -> bool:
        """Whether any of its examples has this field."""
        if name not in self._bound:
            return name in self.fields
        return name in self.catalog_of(name).summary.found

    def ranged(self) -> Mask:
        """By block. A side that is read in whole row groups is likely in the source's order, so that must be kept."""
        sides_are_ranged = all(side.summary.blocks.ranged.all() for side in self.catalogs[1:])
        return self.main.summary.blocks.ranged & sides_are_ranged

    def unusable(self) -> Ints:
        """The examples that the index knows to be unreadable, or that a side file lacks."""
        found = []
        for catalog, match in self._homes.values():
            unusable = catalog.summary.unusable
            if match is not None:
                unusable = np.flatnonzero(np.isin(match, np.append(unusable, UNMATCHED)))
            found.append(unusable)
        return np.unique(np.concatenate(found))

    def complaint(self, example: int) -> str:
        """An unusable example, and why it is so."""
        where = self.main.describe(example)
        for catalog, match in self._homes.values():
            row = example if match is None else int(match[example])
            if row == UNMATCHED:
                return (
                    f"{where}: its key is missing from {catalog.shards.name}. Add it there, "
                    "or leave it out with where= or on_error='skip'."
                )
            if row in catalog.summary.unusable:
                return f"{where}: {catalog.complaint(row)}"
        raise AssertionError(f"{where} is usable")

    def picks(self, name: str, examples: Ints) -> Iterator[Pick]:
        """Where a field of these ascending examples lies."""
        catalog, match = self._home(name)
        if match is None:
            yield from catalog.picks(name, examples)
            return
        order = np.argsort(match[examples], kind="stable")
        for pick in catalog.picks(name, match[examples][order]):
            yield replace(pick, places=order[pick.places])
