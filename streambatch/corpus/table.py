"""The columns that `where`, `group_by` and `repeat` see."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray, Floats, Ints, Mask
from streambatch.corpus.deriving import Measurer, measured_lengths
from streambatch.corpus.joined import Joined
from streambatch.errors import NoColumnError, OptionError, choices
from streambatch.fields.derived import Derived
from streambatch.fields.inputs import is_foreign, lens_owner, origins
from streambatch.formats.refs import NO_FORM, Form
from streambatch.plan.following import PlannedLengths
from streambatch.plan.rows import NORMAL_SPEED, Axis, stretched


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


def _is_in(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, **_: Any) -> Mask:  # noqa: ARG001
    if not isinstance(test_elements, Set | Mapping):
        test_elements = set(np.asarray(test_elements, object).ravel().tolist())
    values = np.asarray(element)
    found = np.fromiter(map(test_elements.__contains__, values.ravel().tolist()), bool, values.size)
    return np.asarray(found.reshape(values.shape) != invert)


def _as_column(values: list[Any]) -> AnyArray:
    """Metadata as a column that compares well: a missing text is "", and a missing number is NaN."""
    kinds = set(map(type, values))
    if kinds <= {str, type(None)}:
        return np.array([value or "" for value in values], np.dtypes.StringDType()).view(_TextColumn)
    if kinds <= {int, float, bool, type(None)}:
        return np.array(values, float if type(None) in kinds else None)
    return np.fromiter(values, object, len(values)).view(_TextColumn)


class IndexTable(Mapping[str, AnyArray]):
    """NumPy columns with one entry per example, each read when it is first used.

    They are `key`, `duration` (of the lead, in seconds), any text or value field, tag or stored metadata, and for
    each sequence field `<name>_lens` (or just `<name>`), `<name>_rate` and `<name>_channels`.
    """

    def __init__(self, source: Joined, lead: str | None, are_text: Mapping[str, bool]) -> None:
        """`are_text` says what the earlier examples of a stream had in some columns."""
        self.are_text = dict(are_text)
        self._source = source
        self._lead = lead
        self._columns: dict[str, AnyArray] = {}
        self._speed = NORMAL_SPEED
        self.examples = len(source)
        self.used_lengths = False  # Whether a column has been read that changes with the speed.

    def at_speed(self, speed: int) -> "IndexTable":
        """With the lengths that audio has when it is played so."""
        table = copy.copy(self)
        sequences = self._source.sequences
        lengths = {"duration", *sequences, *(f"{name}_lens" for name in sequences)}
        table._columns = {name: column for name, column in self._columns.items() if name not in lengths}
        table._speed = speed
        return table

    def __iter__(self) -> Iterator[str]:
        sequences = [name for name, field in self._source.sequences.items() if not is_foreign(field)]
        about = [f"{name}_{what}" for name in sequences for what in ("lens", "rate", "channels")]
        timed = ["duration"] if self._is_timed() else []
        shown = [name for name in sequences if not self._source.fields[name].hidden]
        return iter(dict.fromkeys(["key", *timed, *shown, *about, *self._source.metadata_names()]))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> AnyArray:
        if name not in self._columns:
            self._columns[name] = self._column(name)
        return self._columns[name]

    def _is_timed(self) -> bool:
        return self._lead is not None and (self._lacks_lead() or bool(self.frame_rate(self._lead).all()))

    def _lacks_lead(self) -> bool:
        return self._lead is not None and not self._source.holds(self._lead)

    def _forms(self, name: str) -> Sequence[Form]:
        return self._source.outputs(name).forms or [NO_FORM]

    def _axis(self, name: str) -> Axis:
        return self._source.sequences[name].axis(name, self._forms(name)[0])

    def _by_output(self, name: str, trait: Callable[[Form], float]) -> AnyArray:
        number = self._source.outputs(name).number
        values = np.array(list(map(trait, self._forms(name))))
        return np.broadcast_to(values[0], len(self._source)) if number is None else values[np.maximum(number, 0)]

    def _rate(self, name: str) -> AnyArray:
        return self._by_output(name, lambda form: form.rate)

    def _channels(self, name: str) -> Ints:
        return self._by_output(name, lambda form: form.shape[0] if form.shape else 1)

    def _measurer(self, name: str) -> Measurer:
        for own in origins(name, self._source.fields):
            field = self._source.fields.get(lens_owner(own, self._source.fields) or own)
            if field is not None and (field.partner is not None or (isinstance(field, Derived) and field.random)):
                raise OptionError(
                    f"{name!r} takes {own!r}, which is drawn anew in each epoch. Give it length= or like=."
                )
        return Measurer(self._source, name, self)

    def rejected(self) -> dict[int, Measurer]:
        """The examples for which the function of a derived field gives no length, each with that field."""
        found: dict[int, Measurer] = {}
        for name, field in self._source.fields.items():
            if isinstance(field, Derived) and field.is_measured:
                measurer = self._measurer(name)
                lengths = measured_lengths(self._source, measurer)
                found |= dict.fromkeys(np.flatnonzero(lengths < 0).tolist(), measurer)
        return found

    def _derived_lens(self, name: str, field: Derived) -> Ints:
        if field.is_measured:
            return np.maximum(measured_lengths(self._source, self._measurer(name)), 0)
        axes = [self._axis(own) for own, other in self._source.sequences.items() if not is_foreign(other)]
        planned = PlannedLengths(axes, lambda at: self[f"{axes[at].name}_lens"], self.examples)
        return np.asarray(planned[f"{name}_lens"])

    def _lens(self, name: str) -> Ints:
        field = self._source.sequences[name]
        if is_foreign(field):
            raise NoColumnError(f"{name!r} is drawn from another corpus, so filter it with sb.Partner(..., where=).")
        if isinstance(field, Derived):
            return self._derived_lens(name, field)
        axis = self._axis(name)
        stored = self._source.lengths(name).astype(np.int64)
        if axis.audio:
            self.used_lengths = True
            stored = stored if self._speed == NORMAL_SPEED else stretched(stored, self._speed)
        return np.asarray(axis.frames(stored))

    def frame_rate(self, name: str) -> Floats:
        """Each example's frames a second in a sequence field, or 0."""
        return self._rate(name) / self._axis(name).hop

    def _column(self, name: str) -> AnyArray:
        source = self._source
        if name in ("key", "keys"):
            return _as_column(source.main.keys(np.arange(len(source))))
        # A hidden field may have the name of the column that it reads.
        if name in source.sequences and not source.sequences[name].hidden:
            return self._lens(name)
        field, _, what = name.rpartition("_")
        of_sequence = {"lens": self._lens, "rate": self._rate, "channels": self._channels}
        if field in source.sequences and what in of_sequence:
            return of_sequence[what](field)
        if name == "duration" and self._lacks_lead():
            return np.zeros(len(source))
        if name == "duration" and self._lead and self._is_timed():
            return np.asarray(self[f"{self._lead}_lens"] / self.frame_rate(self._lead))
        values = source.metadata(name)
        if values is None:
            raise NoColumnError(f"{source.name} has no column {name!r} to filter or group by. {choices(name, self)}")
        return self._as_before(name, values)

    def _as_before(self, name: str, values: list[Any]) -> AnyArray:
        was_text = self.are_text.get(name)
        if was_text is False and all(value is None for value in values):
            return np.full(len(values), np.nan)
        column = _as_column(values)
        if column.dtype != object:
            self.are_text[name] = isinstance(column, _TextColumn)
            if was_text not in (None, self.are_text[name]):
                raise OptionError(
                    f"{name!r} is text or missing in one part of the stream, and numbers in another, so filters would "
                    "judge them differently. Read the shards with an index, or store it alike."
                )
        return column


class KeptTable(Mapping[str, AnyArray]):
    """The columns that all sources have, for the examples that are kept. They cannot be written to."""

    def __init__(self, tables: Sequence[IndexTable], masks: Sequence[Mask | None]) -> None:
        self._tables = tables
        self._masks = masks
        self._columns: dict[str, AnyArray] = {}

    def __iter__(self) -> Iterator[str]:
        first, *others = self._tables
        common = set(first).intersection(*others)
        return (name for name in first if name in common)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> AnyArray:
        if name not in self._columns:
            pairs = zip(self._tables, self._masks, strict=True)
            parts = [np.asarray(table[name])[slice(None) if mask is None else mask] for table, mask in pairs]
            if len({part.dtype.hasobject for part in parts}) > 1:  # Text in one source, and numbers in another.
                parts = [part.astype(object) for part in parts]
            column = np.concatenate(parts)
            column.flags.writeable = False
            self._columns[name] = column.view(_TextColumn) if column.dtype.hasobject else column
        return self._columns[name]


def combinations(table: Mapping[str, AnyArray], names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Each example's values in these columns, as text, so that lists and NaN can be compared too."""
    return zip(*(map(repr, table[name].tolist()) for name in names), strict=True)
