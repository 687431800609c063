"""From groups, temperatures and schedules to one weight for each source."""

import contextlib
import math
import numbers
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from streambatch.errors import OptionError

Weight = float | Callable[[int], float]

_DIGITS = 9  # Powers may differ in their last bits between machines.
_LEAST_PART = 1e-100  # Amounts are divided by it.
_LISTED_EPOCHS = 10_000


def checked_weight(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise OptionError(f"{what} must be a number of at least 0, or a function of the epoch, not {value!r}.")
    return float(value)


class _Listed:
    """The values of a schedule that cannot be pickled, as a lambda cannot, for a spawned worker."""

    def __init__(self, schedule: Callable[[int], float]) -> None:
        self._values = []
        with contextlib.suppress(Exception):  # It need not have a value for epochs that never come.
            for epoch in range(_LISTED_EPOCHS):
                self._values.append(schedule(epoch))

    def __call__(self, epoch: int) -> float:
        if epoch >= len(self._values):
            raise LookupError(f"a lambda gave workers {len(self._values):,} epochs, so use a named function")
        return self._values[epoch]


@dataclass(frozen=True, kw_only=True)
class WeightTree:
    """A source, or a group of them."""

    weight: Weight | None = None
    source: int | None = None
    members: tuple["WeightTree", ...] = ()
    temperature: float | None = None

    def __post_init__(self) -> None:
        weighted = [member.weight is not None for member in self.members]
        if any(weighted) and not all(weighted):
            raise OptionError("Some Sources have a weight and some have none. Give all of them one, or none.")
        if any(weighted) and self.temperature is not None:
            raise OptionError("A temperature shares out by size, so the group's members can have no weights.")

    def __getstate__(self) -> dict[str, Any]:
        if callable(self.weight):
            try:
                pickle.dumps(self.weight)
            except (pickle.PicklingError, AttributeError):
                return {**vars(self), "weight": _Listed(self.weight)}
        return vars(self)

    def _all(self) -> Iterator["WeightTree"]:
        yield self
        for member in self.members:
            yield from member._all()

    @property
    def is_mix(self) -> bool:
        return any(own.weight is not None or own.temperature is not None for own in self._all())

    @property
    def is_scheduled(self) -> bool:
        return any(callable(own.weight) for own in self._all())

    @property
    def sources(self) -> list[int]:
        """All but those whose weight is 0 for good."""
        if self.weight == 0:
            return []
        if self.source is not None:
            return [self.source]
        return [source for member in self.members for source in member.sources]

    def size(self, sizes: Sequence[float]) -> float:
        return math.fsum(sizes[source] for source in self.sources)

    def _weight_at(self, epoch: int) -> float:
        if not callable(self.weight):
            return checked_weight("weight", self.weight)
        try:
            value = self.weight(epoch)
        except Exception as error:
            raise OptionError(f"The weight {self.weight!r} failed for epoch {epoch}: {error!r}.") from error
        return checked_weight(f"The weight of epoch {epoch}", value)

    def _parts(self, epoch: int, sizes: Sequence[float]) -> dict[int, float]:
        """They add up to 1, or there are none if all are 0."""
        if self.source is not None:
            return {self.source: 1.0}
        inner = [member._parts(epoch, sizes) for member in self.members]
        if self.members[0].weight is not None:
            weights = [member._weight_at(epoch) for member in self.members]
        else:
            weights = [member.size(sizes) for member in self.members]
        largest = max(weights) or 1
        weights = [(weight / largest) ** (1 / (self.temperature or 1)) for weight in weights]
        pairs = [(weight, parts) for weight, parts in zip(weights, inner, strict=True) if weight and parts]
        total = math.fsum(weight for weight, _ in pairs)
        return {source: part * weight / total for weight, parts in pairs for source, part in parts.items()}

    def weights(self, epoch: int, sizes: Sequence[float]) -> list[float]:
        """For each source. They add up to 1."""
        parts = self._parts(epoch, sizes)
        if not parts:
            raise OptionError(f"In epoch {epoch}, every Source has weight 0 or no rows. Give one a weight above 0.")
        rounded = {source: float(f"{max(part, _LEAST_PART):.{_DIGITS}g}") for source, part in parts.items()}
        return [rounded.get(source, 0.0) for source in range(len(sizes))]
