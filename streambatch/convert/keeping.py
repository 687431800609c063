"""Which fields a conversion keeps, at which frame rates and in which types."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streambatch.errors import ExampleError, OptionError, choices, positive
from streambatch.fields.array import parse_dtype
from streambatch.fields.casting import cast
from streambatch.formats.writing import Values
from streambatch.manifests.context import Context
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

    def loaded(self, entries: Iterable[Entry], context: Context, inputs: Collection[str]) -> Iterator[Entry]:
        """Without the values that are neither kept nor `inputs` of what is, which may therefore be bad."""
        wanted = set(map(_roughly, [*self.only, *inputs]))

        @functools.cache
        def is_wanted(listed: str) -> bool:
            names = [new for new, old in context.renames.items() if old == listed] or [listed]
            return _roughly(names[0]) in wanted

        for entry in entries:
            if self.only:
                entry.values.update({name: None for name in entry.values if not is_wanted(name)})
            yield entry

    def keeps(self, name: str) -> bool:
        return not self.only or name in self.only

    def check(self, fields: Collection[str], arrays: Collection[str]) -> None:
        _refuse_unknown("--only", self.only, fields)
        for option, names in (("--field-rate", self.rates), ("--dtype", self.dtypes.keys() - {EVERY_FIELD})):
            _refuse_unknown(option, names, fields)
            for name in names:
                if name not in arrays:
                    raise OptionError(f"{option} is for arrays, and {name!r} is none. For audio, use --codec.")

    def dtype_of(self, name: str, stored: np.dtype[Any]) -> np.dtype[Any] | None:
        if name in self.dtypes:
            return parse_dtype(self.dtypes[name])
        general = parse_dtype(self.dtypes.get(EVERY_FIELD))
        if general is None or stored.kind not in "fiu":
            return None
        return general if (general.kind == "f") == (stored.kind == "f") else None

    def kept(self, values: Values) -> dict[str, Any]:
        """Those that are kept and not missing, in their types."""
        own = {name: value for name, value in values.items() if value is not None and self.keeps(name)}
        for name, value in own.items():
            if self.dtypes and isinstance(value, np.ndarray):
                try:
                    own[name] = cast(value, self.dtype_of(name, value.dtype))
                except ExampleError as error:
                    raise ExampleError(f"{name!r}: {error}") from None
        return own


def _roughly(name: str) -> str:
    """Equal for a name as it is listed and as it is served, which is only known once all are listed."""
    return re.sub(r"[\W_]", "", name)


def _refuse_unknown(option: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise OptionError(f"{option} names {name!r}, which this corpus lacks. {choices(name, known)}")
