"""The outputs of evaluation steps, and how those of all ranks are joined."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.trainer_utils import PredictionOutput

from streambatch.arrays import AnyArray, Ints
from streambatch.collate.arrays import IGNORE_INDEX
from streambatch.errors import OptionError


class Predictions(PredictionOutput):  # type: ignore[misc]
    """The Trainer's `predictions`, `label_ids` and `metrics`.

    Attributes:
        keys: The example of each row.
        starts: The first frame of each row, which is 0 unless it is a chunk.
    """

    keys: list[str]
    starts: list[int]


def mapped(function: Callable[..., Any], *trees: Any) -> Any:
    """Calls `function` on the leaves that lie at one place in like nests of tuples, lists and dicts."""
    first = trees[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {name: mapped(function, *(tree[name] for tree in trees)) for name in first}
    if isinstance(first, tuple | list):
        branches = [mapped(function, *alike) for alike in zip(*trees, strict=True)]
        return branches if isinstance(first, list) else tuple(branches)
    return function(*trees)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


@dataclass(frozen=True, kw_only=True)
class Result:
    """What one batch gave, in NumPy arrays."""

    keys: Sequence[str]
    starts: Sequence[int]
    loss_sum: float | None  # None if the batch has no loss.
    loss_count: float
    rows: dict[str, Any]  # The arguments of EvalPrediction, each with a row for each example.

    def check(self) -> None:
        """Rows that are not examples could be neither counted nor named."""
        for name, tree in self.rows.items():
            for array in _leaves(tree):
                if array.shape[:1] != (len(self.keys),):
                    raise OptionError(
                        f"A batch of {len(self.keys)} examples gave {name} of shape {array.shape}, but each example "
                        "needs a row. Evaluate without packing, and name any other outputs in ignore_keys."
                    )


def _stacked(arrays: Sequence[AnyArray], places: Sequence[Ints]) -> AnyArray:
    shapes = np.array([array.shape for array in arrays])
    shape = (shapes[:, 0].sum(), *shapes[:, 1:].max(axis=0))
    out = np.empty(shape, np.result_type(*{array.dtype for array in arrays}))
    if (shapes[:, 1:] != shape[1:]).any():
        out[...] = np.array(IGNORE_INDEX).astype(out.dtype)  # As the Trainer pads, whatever the type.
    for array, rows in zip(arrays, places, strict=True):
        place: tuple[Any, ...] = (rows, *map(slice, array.shape[1:]))
        out[place] = array
    return out


@dataclass(frozen=True)
class Gathered:
    """The rows of several results."""

    keys: list[str]
    starts: list[int]
    rows: dict[str, Any]


def _names(results: Sequence[Result]) -> list[tuple[str, int]]:
    return [name for result in results for name in zip(result.keys, result.starts, strict=True)]


def listed(results: Sequence[Result]) -> Gathered:
    """With a list of batches in place of each array."""
    names = _names(results)
    first = results[0].rows
    rows = {name: None if first[name] is None else [result.rows[name] for result in results] for name in first}
    return Gathered([key for key, _ in names], [start for _, start in names], rows)


def concatenated(results: Sequence[Result], stored: Sequence[str] = ()) -> Gathered:
    """In the order of the `stored` keys, or with none, as the rows came."""
    names = _names(results)
    order = list(range(len(names)))
    if stored:
        numbers = {key: number for number, key in enumerate(stored)}
        order.sort(key=lambda row: (numbers[names[row][0]], names[row][1]))
    edges = np.cumsum([len(result.keys) for result in results])
    places = np.split(np.argsort(order), edges[:-1])
    rows = mapped(lambda *arrays: _stacked(arrays, places), *(result.rows for result in results))
    return Gathered([names[row][0] for row in order], [names[row][1] for row in order], rows)
