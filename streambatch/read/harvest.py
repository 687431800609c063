"""Gathers finished examples into a draft, and holds them to the plan and to the batch's form."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from streambatch.arrays import AnyArray
from streambatch.augment.example import Example
from streambatch.augment.transform import Transform
from streambatch.errors import OptionError
from streambatch.fields.derived import Derived
from streambatch.fields.infer import is_batch_entry
from streambatch.formats.refs import NO_FORM, Form
from streambatch.plan.rows import Axis
from streambatch.read.draft import Added, Draft
from streambatch.read.forms import is_sequence
from streambatch.read.setup import Setup


def plain(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


class Harvest:
    """For one batch. `carried` are the sequences that its examples hold, and `widths` those of their padded rows."""

    def __init__(
        self,
        setup: Setup,
        stored: Draft,
        carried: Sequence[Axis],
        outputs: Mapping[str, Form],
        widths: Mapping[str, int],
    ) -> None:
        self._corpus = setup.corpus
        self._forms = setup.forms
        self._is_trial = setup.is_trial
        self._stored = stored
        self._shown = [axis.name for axis in carried if not axis.hidden]
        self._outputs = outputs
        self._widths = widths
        self._hidden = {name for name, field in setup.corpus.fields.items() if field.hidden}
        self._arrays: dict[str, list[AnyArray]] = defaultdict(list)
        self._lens: dict[str, list[int]] = defaultdict(list)
        self._values: dict[str, list[Any]] = defaultdict(list)
        self._added: dict[str, Added] = {}

    def _take_sequence(self, example: Example, name: str, at: int) -> None:
        example[name] = np.asarray(plain(example[name]))
        frames = self._forms.sequence(name, self._outputs[name], example.frames(name), self._stored.keys[at])
        true = min(example.lens.get(name, len(frames)), len(frames))
        planned = self._stored.lens[name].item(at)
        if true > planned:
            raise OptionError(
                f"a transform grew {name!r} to {true} frames, beyond the planned {planned}, which could break a limit. "
                "Declare it: sb.Transform(function, lengths=...)."
            )
        # What a transform put past a row's end stays only where that is padding anyway.
        is_padded_behind = self._corpus.sequences[name].pad_side == "right"
        self._arrays[name].append(frames[: max(self._widths[name], example.room[name]) if is_padded_behind else true])
        self._lens[name].append(true)

    def _is_time_last(self, example: Example, array: AnyArray) -> bool:
        """Whether it has rows as long as a field that has time last."""
        for name in self._shown:
            if name in example.time_last and array.ndim == 2 and array.shape[1] == self._lens[name][-1]:
                is_square = len(array) == array.shape[1]
                return not is_square or array.shape[:1] == example[name].shape[:-1]
        return False

    def _take_added(self, example: Example, name: str, array: AnyArray, key: str) -> None:
        is_time_last = self._is_time_last(example, array)
        frames = self._forms.sequence(name, NO_FORM, array.T if is_time_last else array, key)
        self._added.setdefault(name, Added([], is_time_last)).arrays.append(frames)

    def _take_entries(self, example: Example, at: int) -> None:
        """Those that are no sequence fields."""
        key = self._stored.keys[at]
        stored = self._stored.values
        skipped = {*self._corpus.sequences, *self._hidden, *({"key"} - stored.keys())}
        entries = {name: plain(value) for name, value in example.items() if name not in skipped}
        sequences = frozenset(name for name, value in entries.items() if name not in stored and is_sequence(value))
        self._forms.names(frozenset(entries), sequences, key)
        for name, value in entries.items():
            if name not in stored and is_batch_entry(name, self._corpus.fields):
                raise OptionError(
                    f"A transform set {name!r}, which batches use themselves. Choose another name. "
                    "A sequence's length follows its array."
                )
            if name in sequences:
                self._take_added(example, name, value, key)
                continue
            is_unchanged = name in stored and value is stored[name][at]
            if name not in stored or name in self._corpus.entries:
                self._forms.value(name, value, self._corpus.entries.get(name), key, is_unchanged=is_unchanged)
            self._values[name].append(value)

    def take(self, example: Example, at: int, transforms: Sequence[Transform]) -> None:
        """The example of row `at`, which has been through these transforms."""
        try:
            for name in self._shown:
                self._take_sequence(example, name, at)
            self._take_entries(example, at)
        except OptionError as error:
            if not transforms:
                raise
            raise OptionError(f"{error} The transforms are {', '.join(map(repr, transforms))}.") from None

    def draft(self, left: Draft) -> Draft:
        """`left` is the stored draft without the rows that were rejected."""
        if left and not self._is_trial:
            for name, own in self._arrays.items():
                if isinstance(self._corpus.fields[name], Derived):
                    self._forms.batch(name, self._outputs[name], own, left.keys[0])
            for name, added in self._added.items():
                self._forms.batch(name, NO_FORM, added.arrays, left.keys[0])
        arrays = {name: own for name, own in left.arrays.items() if name not in self._hidden} | self._arrays
        lens = left.lens | {name: np.array(own) for name, own in self._lens.items()}
        return Draft(left.job, left.rows, left.keys, lens, dict(self._values), arrays, self._added)
