"""Which examples a corpus keeps, and how it groups them."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints, Mask
from streambatch.corpus.joined import Joined
from streambatch.corpus.repeats import Repeat
from streambatch.corpus.source import Where
from streambatch.corpus.table import IndexTable, combinations
from streambatch.errors import ExampleError, OptionError
from streambatch.plan.asking import column_from
from streambatch.plan.integers import seed_of
from streambatch.plan.rows import NORMAL_SPEED

log = logging.getLogger("streambatch")

_FORGIVEN = 8  # Unreadable examples that never count as too many.
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0")


@dataclass(frozen=True, kw_only=True)
class Selection:
    where: Where | None = None
    group_by: str | Sequence[str] | None = None
    repeat: Repeat | None = None
    speeds: Sequence[tuple[int, ...]] = ()  # Those that each source is played at.
    skip: bool = False  # Whether unreadable examples are left out, and not refused.
    max_error_rate: float = 0


class Kept(NamedTuple):
    """What is left of one source."""

    mask: Mask | None  # None if all examples are.
    dropped: Counter[str]  # By reason.
    complaint: str = ""  # About the first example that was dropped as unreadable.
    at_own_speed: Mask | None = None  # If other speeds take some away: what `mask` would be without them.


def refuse_many_failures(failed: int, seen: int, rate: float, one: str) -> None:
    if failed > max(_FORGIVEN, rate * seen):
        raise ExampleError(
            f"{failed} of {seen} examples are unreadable, above max_error_rate={rate}. Repair the data, or raise "
            f"the rate. One of them is {one}"
        )


def mask_of(where: Where, table: Mapping[str, np.ndarray]) -> Mask:
    assert isinstance(table, IndexTable)
    count = table.examples
    mask = column_from("where=", where, table, "so combine tests with & and |")
    if mask.dtype != bool or mask.shape != (count,):
        raise OptionError(
            f"where= must give one bool for each of the {count} examples, not {mask.dtype} of shape {mask.shape}. "
            "Write, for example, where=lambda table: table['duration'] < 20."
        )
    return mask


def _passing(wheres: Sequence[Where], table: IndexTable) -> Mask:
    return np.asarray(np.logical_and.reduce([mask_of(where, table) for where in wheres]))


def select(source: Joined, table: IndexTable, selection: Selection, speeds: Sequence[int]) -> Kept:
    """Keeps what every `where` keeps at every speed, then refuses or leaves out what is known to be unreadable."""
    wheres = [where for where in (selection.where, source.where) if where is not None]
    dropped = Counter[str]()
    rejected = table.rejected()
    unusable = np.union1d(source.unusable(), np.array(list(rejected), np.int64))
    keep = None
    at_own_speed = None
    if wheres:
        keep = _passing(wheres, table)
        if table.used_lengths and set(speeds) != {NORMAL_SPEED}:
            at_own_speed = keep.copy()
            at_own_speed[unusable] = False
            keep = np.logical_and.reduce([_passing(wheres, table.at_speed(speed)) for speed in set(speeds)])
        dropped["where"] = len(keep) - int(keep.sum())
        unusable = unusable[keep[unusable]]
    if not len(unusable):
        return Kept(keep, dropped, at_own_speed=at_own_speed)
    for measurer in set(rejected.values()):
        measurer.refuse_failures(unusable)
    first = int(unusable[0])
    complaint = rejected.get(first, source).complaint(first)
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
    return Kept(keep, dropped, complaint, at_own_speed)


class Groups(NamedTuple):
    """Groups are numbered in the order of their marks, which another source does not disturb."""

    found: list[Ints]  # For each example of each source, the number of its values in the order in which they came.
    numbers: Ints  # By that, its group's.
    marks: Ints  # A hash of each group's values.

    def of_source(self, at: int) -> Ints:
        return self.numbers[self.found[at]]


def _group_mark(values: Sequence[str]) -> int:
    """A column with a missing number holds floats, and 1.0 there is the 1 of another source."""
    return seed_of([whole[1] if (whole := _WHOLE_FLOAT.fullmatch(value)) else value for value in values]) >> 1


def groups_of(tables: Sequence[IndexTable], group_by: str | Sequence[str]) -> Groups:
    names = [group_by] if isinstance(group_by, str) else list(group_by)
    seen: dict[Any, int] = {}
    found: list[Ints] = []
    for table in tables:
        rows = combinations(table, names)
        found.append(np.array([seen.setdefault(row, len(seen)) for row in rows], np.int32))
    marks, numbers = np.unique(np.array(list(map(_group_mark, seen)), np.int64), return_inverse=True)
    return Groups(found, numbers.astype(np.int32), marks)
