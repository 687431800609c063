"""From a batch to the arguments of a model's `forward`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from streambatch.collate.arrays import IGNORE_INDEX
from streambatch.errors import OptionError
from streambatch.loading.loader import Loader
from streambatch.read.batch import Batch
from streambatch.toolkits.frames import frames_of, timing_of

Collater = Callable[[Batch], Mapping[str, Any]]


class ModelInputs(dict[str, Any]):
    """The arguments of a model's `forward`. What the model must not see is kept in attributes.

    Attributes:
        examples: The key of each example.
        starts: The first frame of each, which is 0 unless it is a chunk.
        repeated: Whether the batch only fills a step, and so must count for nothing.
    """

    examples: Sequence[str] = ()
    starts: Sequence[int] = ()
    repeated: bool = False


@dataclass(frozen=True, kw_only=True)
class Selector:
    """The collater where the user gives none: the entries that the model takes, and an attention mask."""

    names: frozenset[str] | None  # None keeps all.
    labels: Sequence[str]
    main_input: str | None
    makes_mask: bool

    def __call__(self, batch: Batch) -> dict[str, Any]:
        inputs = {name: value for name, value in batch.items() if self.names is None or name in self.names}
        if inputs.keys() <= set(self.labels):
            raise OptionError(
                f"The model takes none of the inputs in {list(batch)}. Name the fields as its arguments are named "
                f"({', '.join(sorted(self.names or ()))}), or give the Trainer a data_collator."
            )
        self._check_labels(batch, inputs)
        if self.makes_mask and "attention_mask" not in inputs and (name := self._masked(batch, inputs)):
            inputs["attention_mask"] = _attention_mask(batch, name)
        return inputs

    def _check_labels(self, batch: Batch, inputs: Mapping[str, Any]) -> None:
        for name in self.labels:
            lens = f"{name}_lens"
            if lens in batch and lens not in inputs and timing_of(batch, name).pad_value != IGNORE_INDEX:
                raise OptionError(
                    f"The model would learn the padding of {name!r}. Give that field pad_value={IGNORE_INDEX}."
                )

    def _masked(self, batch: Batch, inputs: Mapping[str, Any]) -> str | None:
        """The field that an attention mask is about."""
        sequences = [name for name in inputs if f"{name}_lens" in batch and name not in self.labels]
        if self.main_input:
            return self.main_input if self.main_input in sequences else None
        if len(sequences) > 1:
            raise OptionError(
                f"The model's attention_mask could be about any of {sequences}. "
                "Give the model a main_input_name, or the Trainer a data_collator."
            )
        return sequences[0] if sequences else None


def _attention_mask(batch: Batch, name: str) -> torch.Tensor:
    if f"{name}_cu_seqlens" in batch:
        raise OptionError(
            f"An attention_mask cannot keep the examples of the packed {name!r} apart. "
            "Give the Trainer a data_collator that passes the boundaries which the model takes."
        )
    frames = frames_of(batch, name)
    mask = torch.zeros((len(frames.pieces), frames.width), dtype=torch.int64)
    for piece in frames.pieces:
        mask[piece.row, piece.offset : piece.end] = 1
    return mask


@dataclass(frozen=True)
class Enveloping:
    """A `collate_fn` that keeps a batch's keys beside what `collater` makes of it."""

    collater: Collater

    def __call__(self, batch: Batch) -> Batch:
        keys = list(batch["keys"])
        starts = batch["starts"].tolist() if "starts" in batch else [0] * len(keys)
        repeated = bool(batch["repeated"].all())  # A batch is repeated whole, or not at all.
        inputs = self.collater(batch)
        if not isinstance(inputs, Mapping):
            raise OptionError(
                f"The data_collator returned {type(inputs).__name__}. Return a dict of the model's arguments."
            )
        # Only a Batch leaves a worker with no copy of its tensors.
        return Batch(inputs=dict(inputs), keys=keys, starts=starts, repeated=repeated)


class InputsLoader(Loader):
    """Gives `ModelInputs`. Its `collate_fn` must be an `Enveloping`."""

    def __iter__(self) -> Iterator[ModelInputs]:  # type: ignore[override]
        return map(_opened, super().__iter__())


def _opened(envelope: Batch) -> ModelInputs:
    inputs = ModelInputs(envelope["inputs"])
    inputs.examples = envelope["keys"]
    inputs.starts = envelope["starts"]
    inputs.repeated = envelope["repeated"]
    return inputs
