"""Filters and groups a source, and lays it out as the planner's table."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.source import Joined
from streambatch.errors import Error, ExampleError, NoColumnError, OptionError, choices
from streambatch.fields.base import Form, SequenceField


class _TextColumn(np.ndarray[Any, Any]):
    """A column of text or objects, whose `np.isin` and `np.setdiff1d` use a set. NumPy's compare every pair."""

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.isin:
            with contextlib.suppress(TypeError):  # Lists and dicts have no hash.
                return _is_in(*arguments, **options)
        if function is np.setdiff1d and len(arguments) == 2 and not options:
            distinct = np.unique(np.asarray(arguments[0]))
            return distinct[_is_in(distinct, arguments[1], invert=True)].view(_TextColumn)
        return super().__array_function__(function, types, arguments, options)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Text that is made from it stays of this class. Masks and numbers do not."""
        plain = np.asarray(array)
        if return_scalar:
            return plain[()]
        return plain.view(_TextColumn) if plain.dtype.hasobject else plain


def _is_in(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, **_: Any) -> Ints:  # noqa: ARG001
    if not isinstance(test_elements, Set | Mapping):
        test_elements = set(np.asarray(test_elements, object).ravel().tolist())
    values = np.asarray(element)
    found = np.fromiter(map(test_elements.__contains__, values.ravel().tolist()), bool, values.size)
    return np.asarray(found.reshape(values.shape) != invert)


def as_array(values: list[Any]) -> Ints:
    """Metadata as a column that compares well: a missing text is "", and a missing number is NaN."""
    kinds = set(map(type, values))
    if kinds <= {str, type(None)}:
        return np.array([value or "" for value in values], np.dtypes.StringDType()).view(_TextColumn)
    if kinds <= {int, float, bool, type(None)}:
        return np.array(values, float if type(None) in kinds else None)
    return np.fromiter(values, object, len(values)).view(_TextColumn)


def describe_form(form: Form) -> str:
    shape = f"frames of shape {form.shape}" if form.shape else "single values"
    return f"{np.dtype(form.dtype or 'V1').name} {shape}" + (f" at {form.rate:g} Hz" if form.rate else "")


def mixed_forms(name: str, field: SequenceField, one: tuple[str, Form], other: tuple[str, Form]) -> OptionError:
    return OptionError(
        f"The field {name!r} cannot be batched: {one[0]} has {describe_form(one[1])}, but {other[0]} has "
        f"{describe_form(other[1])}. {field.mismatch(one[1], other[1])}"
    )


class IndexTable(Mapping[str, Ints]):
    """What `where` and `group_by` see: NumPy columns with one entry per example, each read when it is first used.

    They are `key`, `duration` (of the lead, in seconds), any text or value field, tag or stored metadata, and for
    each sequence field `<name>_lens` (or just `<name>`), `<name>_rate` and `<name>_channels`.
    """

    def __init__(self, source: Joined, lead: str | None) -> None:
        self._source, self._lead = source, lead
        self._columns: dict[str, Ints] = {}

    def __iter__(self) -> Iterator[str]:
        source = self._source
        about = [f"{name}_{what}" for name in source.sequences for what in ("lens", "rate", "channels")]
        timed = ["duration"] if self._is_timed() else []
        return iter(dict.fromkeys(["key", *timed, *source.sequences, *about, *source.metadata_names()]))

    def _is_timed(self) -> bool:
        return self._lead is not None and bool(self.frame_rate(self._lead).all())

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> Ints:
        if name not in self._columns:
            self._columns[name] = self._column(name)
        return self._columns[name]

    def _by_output(self, name: str, what: str) -> Ints:
        forms, number = self._source.outputs(name)
        values = np.array([form.rate if what == "rate" else (form.shape or (1,))[0] for form in forms or [Form()]])
        return np.broadcast_to(values[0], len(self._source)) if number is None else values[np.maximum(number, 0)]

    def frame_rate(self, name: str) -> Ints:
        """Each example's frames a second in a sequence field, or 0."""
        field, rate = self._source.fields[name], self._by_output(name, "rate")
        assert isinstance(field, SequenceField)
        return rate / field.axis(name, (self._source.outputs(name)[0] or [Form()])[0]).hop

    def _column(self, name: str) -> Ints:
        source, (field, _, what) = self._source, name.rpartition("_")
        if name in ("key", "keys"):
            return as_array(source.main.keys(np.arange(len(source))))
        if name in source.sequences:
            field, what = name, "lens"
        if field in source.sequences and what in ("rate", "channels"):
            return self._by_output(field, what)
        if field in source.sequences and what == "lens":
            sequence = source.fields[field]
            assert isinstance(sequence, SequenceField)
            return np.asarray(
                sequence.axis(field, (source.outputs(field)[0] or [Form()])[0]).frames(
                    source.lengths(field).astype(np.int64)
                )
            )
        if name == "duration" and self._lead and self._is_timed():
            return np.asarray(self[self._lead] / self.frame_rate(self._lead))
        if (values := source.metadata(name)) is None:
            raise NoColumnError(f"{source.name} has no column {name!r} to filter or group by. {choices(name, self)}")
        return as_array(values)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which examples a corpus keeps, and how it groups them."""

    where: Any = None
    group_by: str | Sequence[str] | None = None
    skip: bool = False  # Whether unreadable examples are left out, and not refused.
    max_error_rate: float = 0


@dataclass
class Kept:
    keep: Ints | None
    dropped: Counter[str]


def _mask(where: Any, table: IndexTable, count: int) -> Ints:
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


def select(source: Joined, table: IndexTable, wheres: Sequence[Any], *, skip: bool) -> Kept:
    """Keeps what all `wheres` keep, then refuses or leaves out the examples that the index knows to be unreadable."""
    masks = [_mask(where, table, len(source)) for where in wheres if where is not None]
    keep = np.logical_and.reduce(masks) if masks else None
    dropped = Counter({"where": 0 if keep is None else int(len(keep) - keep.sum())})
    bad = source.unusable()
    bad = bad if keep is None else bad[keep[bad]]
    if len(bad):
        if not skip:
            more = (
                f" {len(bad) - 1} more example(s) are unreadable; `streambatch check` lists them."
                if len(bad) > 1
                else ""
            )
            raise ExampleError(f"{source.main.describe(int(bad[0]))}: {source.complaint(int(bad[0]))}{more}")
        keep = np.ones(len(source), bool) if keep is None else keep
        keep[bad], dropped["unreadable"] = False, len(bad)
    return Kept(keep, dropped)


def group_numbers(tables: Sequence[IndexTable], group_by: str | Sequence[str]) -> list[Ints]:
    """A number for each example of each source, equal where the `group_by` columns are."""
    numbers: dict[Any, int] = {}
    names = [group_by] if isinstance(group_by, str) else list(group_by)
    rows = (zip(*(map(repr, table[name].tolist()) for name in names), strict=True) for table in tables)
    return [np.array([numbers.setdefault(row, len(numbers)) for row in source], np.int32) for source in rows]
