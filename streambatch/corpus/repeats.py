"""How often each example comes in a pass."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from streambatch.arrays import Floats
from streambatch.corpus.table import combinations
from streambatch.errors import OptionError
from streambatch.plan.asking import column_from

Repeat = Callable[[Mapping[str, np.ndarray]], np.ndarray | float] | np.ndarray | Sequence[float] | float

_MOST_REPEATS = 1_000_000


@dataclass(frozen=True)
class _Balanced:
    columns: tuple[str, ...]
    power: float

    def __call__(self, table: Mapping[str, np.ndarray]) -> Floats:
        values = list(combinations(table, self.columns))
        counts = Counter(values)
        largest = max(counts.values(), default=1)
        shares = {value: (count / largest) ** self.power for value, count in counts.items()}
        scale = len(values) / (math.fsum(shares.values()) or 1)
        repeats = {value: scale * shares[value] / count for value, count in counts.items()}
        return np.array([repeats[value] for value in values])


def balanced(column: str | Sequence[str], power: float = 0) -> Callable[[Mapping[str, np.ndarray]], Floats]:
    """A `repeat` that gives each value of a column a share of count ** power, and keeps the size of a pass.

    Args:
        column: One of the index table, or several whose combinations count.
        power: 0 gives all values the same share, and 1 leaves the shares as they are.
    """
    columns = (column,) if isinstance(column, str) else tuple(column)
    if not columns or not all(isinstance(name, str) for name in columns):
        raise OptionError(f"sb.balanced takes the name of a column, such as 'speaker', not {column!r}.")
    if not isinstance(power, numbers.Real) or not 0 <= float(power) < math.inf:
        raise OptionError(f"The power of sb.balanced must be a number of at least 0, not {power!r}.")
    return _Balanced(columns, float(power))


def repeats_of(repeat: Repeat, table: Mapping[str, np.ndarray], count: int) -> Floats:
    """For each of the `count` examples that are kept."""
    given = column_from("repeat=", repeat, table, "and gives one")
    if given.dtype.kind not in "biuf" or given.shape not in ((), (count,)):
        raise OptionError(
            f"repeat= must give one number for each of the {count} kept examples, not {given.dtype} of shape "
            f"{given.shape}. Write, for example, repeat=lambda table: table['duration'] / 10."
        )
    repeats = np.broadcast_to(given, count).astype(np.float64)
    is_usable = (repeats >= 0) & (repeats <= _MOST_REPEATS)
    if not is_usable.all():
        at = int(is_usable.argmin())
        raise OptionError(
            f"repeat= gives {repeats[at]} for the example {str(table['key'][at])!r}. Give numbers from 0 to "
            f"{_MOST_REPEATS:,}."
        )
    return repeats
