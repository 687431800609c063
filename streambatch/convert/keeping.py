"""Which fields a conversion keeps, at which frame rates and in which types."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streambatch.errors import ExampleError, OptionError, choices, positive
from streambatch.fields.array import parse_dtype
from streambatch.fields.casting import cast
from streambatch.formats.writing import Values
from streambatch.manifests.entry import Entry

EVERY_FIELD = ""  # In place of a name: every array of the type's own kind, be that floats or whole numbers.


@dataclass(frozen=True, kw_only=True)
class Keeping:
    only: tuple[str, ...] = ()  # With none, all are kept.
    rates: Mapping[str, float] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for rate in self.rates.values():
            positive("--field-rate", rate)
        for dtype in self.dtypes.values():
            parse_dtype(dtype)

    def chosen(self, entries: Iterable[Entry], renames: Mapping[str, str | None]) -> Iterator[Entry]:
        """Before they are checked, so that a field which is left out may be bad. `renames` are still to come."""
        if not self.only:
            yield from entries
            return
        kept = {renames.get(name) or name for name in self.only}
        names: dict[str, None] = {}
        for entry in entries:
            names |= dict.fromkeys(entry.values)
            yield entry._replace(values={name: value for name, value in entry.values.items() if name in kept})
        _refuse_unknown("--only", kept, names)

    def check(self, fields: Collection[str]) -> None:
        _refuse_unknown("--only", self.only, fields)
        _refuse_unknown("--field-rate", self.rates, fields)
        _refuse_unknown("--dtype", self.dtypes.keys() - {EVERY_FIELD}, fields)

    def dtype_of(self, name: str, stored: np.dtype[Any]) -> np.dtype[Any] | None:
        if name in self.dtypes:
            return parse_dtype(self.dtypes[name])
        general = parse_dtype(self.dtypes.get(EVERY_FIELD))
        if general is None or stored.kind not in "fiu":
            return None
        return general if (general.kind == "f") == (stored.kind == "f") else None

    def narrowed(self, values: Values) -> Values:
        if not self.dtypes:
            return values
        own = dict(values)
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                try:
                    own[name] = cast(value, self.dtype_of(name, value.dtype))
                except ExampleError as error:
                    raise ExampleError(f"{name!r}: {error}") from None
        return own


def _refuse_unknown(option: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise OptionError(f"{option} names {name!r}, which this corpus lacks. {choices(name, known)}")
