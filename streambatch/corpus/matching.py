"""Finds each example's row in a side, by its key."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.corpus.cache import remembered_array
from streambatch.corpus.catalog import Catalog
from streambatch.corpus.shards import Shards
from streambatch.corpus.values import each_ref
from streambatch.errors import OptionError
from streambatch.fields.base import Field
from streambatch.fields.binding import column_of
from streambatch.fields.values import Value
from streambatch.formats.arrow import numbers
from streambatch.formats.kinds import SMALL_KINDS
from streambatch.formats.refs import Ref

UNMATCHED = -1


def holds_keys(shards: Shards, name: str) -> bool:
    """Whether they have a column of this name that is text or numbers."""
    field = shards.bind("key", Value(name))
    if field is None or field.stored != name:
        return False
    columns = (column_of(field, listing) for listing in shards.listings)
    return all(column.kind in SMALL_KINDS for column in columns if column)


def no_key_matches(main: str, main_key: str, side: str, side_key: str | None) -> OptionError:
    has = "it is empty" if side_key is None else f"its own are like {side_key!r}"
    return OptionError(
        f"Every key of {main}, such as {main_key!r}, is missing from {side}: {has}. Join the file that was made for "
        "these examples, or name the column that holds the keys with key=."
    )


def _keys(catalog: Catalog) -> pa.Array:
    return pa.array(catalog.keys(np.arange(len(catalog))), pa.large_string())


def _first_rows(wanted: pa.Array, keys: pa.Array) -> Ints:
    import pyarrow.compute as pc  # Its import takes longer than a first batch.

    return numbers(pc.index_in(wanted, keys).fill_null(UNMATCHED))


def _twice(catalog: Catalog, row: int) -> OptionError:
    return OptionError(
        f"{catalog.describe(row)} comes twice, so the join is ambiguous. "
        "Keep one of them, or name a column of distinct keys with key=."
    )


def _contents(catalog: Catalog, row: int) -> list[Any]:
    """All that a row holds, in a form that can be compared."""
    picks = (pick for name in catalog.fields for pick in catalog.picks(name, np.array([row])))
    refs = (ref for pick in picks for ref in each_ref(pick, verified=True))
    values = (ref.contents() if isinstance(ref, Ref) else ref for ref in refs)
    return [bytes(value) if isinstance(value, np.ndarray | memoryview) else repr(value) for value in values]


def _match(main: Catalog, side: Catalog, fields: Mapping[str, Field]) -> Ints:
    wanted = _keys(main)
    for row in np.flatnonzero(_first_rows(wanted, wanted) != np.arange(len(wanted)))[:1].tolist():
        raise _twice(main, row)
    keys = _keys(side)
    firsts = _first_rows(keys, keys)
    repeats = np.flatnonzero(firsts != np.arange(len(keys))).tolist()
    # A distributed sampler pads with examples that another rank has too, so a row may come again as it was.
    whole = side.with_fields(fields) if repeats else side
    for row in repeats:
        if _contents(whole, row) != _contents(whole, int(firsts[row])):
            raise _twice(side, row)
    match = _first_rows(wanted, keys)
    if len(match) and (match == UNMATCHED).all():
        raise no_key_matches(main.shards.name, wanted[0].as_py(), side.shards.name, keys[0].as_py() if keys else None)
    return match


def matches(main: Catalog, side: Catalog, fields: Mapping[str, Field]) -> Ints:
    """For each example, the side's row with its key, or UNMATCHED. `fields` are all that the side holds."""
    what = (main.identity, side.identity)
    return remembered_array(main.shards.storage, "matched", what, lambda: _match(main, side, fields))
