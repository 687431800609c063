"""Which examples each row's partner may be."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from streambatch.arrays import Ints, Mask
from streambatch.corpus.partner import Partner
from streambatch.corpus.selection import groups_of, mask_of
from streambatch.corpus.table import IndexTable
from streambatch.errors import OptionError
from streambatch.plan.integers import stable_order
from streambatch.plan.partners import Choice, Ranges


class Examples(NamedTuple):
    """Those of a corpus, source by source."""

    tables: Sequence[IndexTable]
    kept: Mask


def _is_missing(tables: Sequence[IndexTable], name: str) -> Mask:
    columns = (np.asarray(table[name]) for table in tables)
    return np.concatenate([np.isnan(column) if column.dtype.kind == "f" else column == "" for column in columns])


def _numbered(tables: Sequence[IndexTable], names: Sequence[str]) -> Ints:
    """A number for each example's values in these columns."""
    if not names:
        return np.zeros(sum(table.examples for table in tables), np.int64)
    groups = groups_of(tables, names)
    return np.concatenate([groups.of_source(at) for at in range(len(tables))]).astype(np.int64)


def _same_groups(partner: Partner, tables: Sequence[IndexTable]) -> Ints:
    """Examples that lack a value are not known to agree, so each is a group of its own."""
    each = np.arange(sum(table.examples for table in tables))
    if partner.same == ["key"] and not partner.is_foreign:
        return each
    group = _numbered(tables, partner.same)
    for name in partner.same:
        group = np.where(_is_missing(tables, name), len(each) + each, group)
    if partner.is_foreign:
        return group
    # A source's plan must not depend on the others, or a changed mix could not be replayed.
    source = np.repeat(np.arange(len(tables)), [table.examples for table in tables])
    return np.unique(source * 2 * len(each) + group, return_inverse=True)[1]


def _candidates(partner: Partner, home: Examples) -> Ints:
    allowed = home.kept
    if partner.where is not None and not partner.is_foreign:  # Another corpus was opened with it.
        allowed = allowed & np.concatenate([mask_of(partner.where, table) for table in home.tables])
    if not allowed.any():
        raise OptionError(f"{partner} has no example to draw from. Loosen its where=.")
    return np.flatnonzero(allowed)


def choice_of(partner: Partner, rows: Examples, home: Examples) -> Choice:
    """For the examples of `rows`, among those of `home`. The range of one that has no partner is empty."""
    candidates = _candidates(partner, home)
    if partner.is_foreign and not partner.same and not partner.different:
        return Choice(candidates)
    tables = [*rows.tables, *home.tables] if partner.is_foreign else rows.tables
    group = _same_groups(partner, tables)
    # A row never gets a partner of its own kind. With no `different`, each example is one.
    kind = _numbered(tables, partner.different) if partner.different else np.arange(len(group))
    place = group * len(group) + kind
    own = slice(len(rows.kept))
    places = place[len(group) - len(home.kept) :][candidates]
    order = stable_order(places)
    places = places[order]
    low = np.searchsorted(places, group[own] * len(group))
    high = np.searchsorted(places, (group[own] + 1) * len(group))
    gap_low = np.searchsorted(places, place[own])
    gap_count = np.searchsorted(places, place[own], "right") - gap_low
    if not partner.different:
        gap_count[high - low == 1] = 0  # It has only itself.
    return Choice(candidates[order], Ranges(low, high, gap_low, gap_count))


def longest_partners(choice: Choice, lengths: Ints, examples: slice) -> Ints:
    """For each of these examples, the most of `lengths` in the group that its partner comes from."""
    own = lengths[choice.candidates]
    if choice.ranges is None:
        return np.broadcast_to(own.max(), examples.stop - examples.start)
    low, high, *_ = choice.ranges.of(examples)
    edges = np.unique(np.concatenate([low, high]))
    most = np.maximum.reduceat(np.append(own, 0), edges)
    return np.where(high > low, most[np.searchsorted(edges, low)], 0)


def choice_mark(choice: Choice, lengths: Sequence[Ints], examples: slice) -> int:
    """Changes if these examples' partners would be drawn with other lengths."""
    columns = [own[choice.candidates] for own in lengths]
    if choice.ranges is not None:
        ranges = choice.ranges.of(examples)
        columns = [own[ranges.low.min() : ranges.high.max()] for own in columns]
        columns += [ranges.sizes, ranges.gap_low - ranges.low]
    hasher = xxhash.xxh3_64()
    for column in columns:
        hasher.update(column.astype(np.int64).data)
    return hasher.intdigest()
