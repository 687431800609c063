"""Which examples a corpus keeps, and how it groups them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints, Mask
from streambatch.corpus.joined import Joined
from streambatch.corpus.source import Where
from streambatch.corpus.table import IndexTable
from streambatch.errors import Error, ExampleError, OptionError

log = logging.getLogger("streambatch")

_FORGIVEN = 8  # Unreadable examples that never count as too many.


@dataclass(frozen=True, kw_only=True)
class Selection:
    where: Where | None = None
    group_by: str | Sequence[str] | None = None
    skip: bool = False  # Whether unreadable examples are left out, and not refused.
    max_error_rate: float = 0


class Kept(NamedTuple):
    """What is left of one source."""

    mask: Mask | None  # None if all examples are.
    dropped: Counter[str]  # By reason.
    complaint: str = ""  # About the first example that was dropped as unreadable.


def refuse_many_failures(failed: int, seen: int, rate: float, one: str) -> None:
    if failed > max(_FORGIVEN, rate * seen):
        raise ExampleError(
            f"{failed} of {seen} examples are unreadable, above max_error_rate={rate}. Repair the data, or raise "
            f"the rate. One of them is {one}"
        )


def _mask(where: Where, table: IndexTable, count: int) -> Mask:
    try:
        mask = np.asarray(where(table) if callable(where) else where)
    except Error:
        raise
    except Exception as error:
        raise OptionError(
            f"where= failed with {error!r}. It gets whole NumPy columns, so combine tests with & and |."
        ) from error
    if mask.dtype != bool or mask.shape != (count,):
        raise OptionError(
            f"where= must give one bool for each of the {count} examples, not {mask.dtype} of shape {mask.shape}. "
            "Write, for example, where=lambda table: table['duration'] < 20."
        )
    return mask


def select(source: Joined, table: IndexTable, selection: Selection) -> Kept:
    """Keeps what every `where` keeps, then refuses or leaves out the examples that the index knows to be unreadable."""
    wheres = [where for where in (selection.where, source.where) if where is not None]
    dropped = Counter[str]()
    unusable = source.unusable()
    keep = None
    if wheres:
        keep = np.logical_and.reduce([_mask(where, table, len(source)) for where in wheres])
        dropped["where"] = len(keep) - int(keep.sum())
        unusable = unusable[keep[unusable]]
    if not len(unusable):
        return Kept(keep, dropped)
    complaint = source.complaint(int(unusable[0]))
    if not selection.skip:
        if len(unusable) > 1:
            complaint += f" {len(unusable) - 1} more example(s) are unreadable; `streambatch check` lists them."
        raise ExampleError(complaint)
    refuse_many_failures(len(unusable), len(source), selection.max_error_rate, complaint)
    log.warning("Skipping %d unreadable example(s), such as %s", len(unusable), complaint)
    if keep is None:
        keep = np.ones(len(source), bool)
    keep[unusable] = False
    dropped["unreadable"] = len(unusable)
    return Kept(keep, dropped, complaint)


def group_numbers(tables: Sequence[IndexTable], group_by: str | Sequence[str]) -> list[Ints]:
    """A number for each example of each source, equal where the `group_by` columns are."""
    names = [group_by] if isinstance(group_by, str) else list(group_by)
    numbers: dict[Any, int] = {}
    groups: list[Ints] = []
    for table in tables:
        rows = zip(*(map(repr, table[name].tolist()) for name in names), strict=True)
        groups.append(np.array([numbers.setdefault(row, len(numbers)) for row in rows], np.int32))
    return groups
