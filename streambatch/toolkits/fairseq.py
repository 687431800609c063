"""fairseq's sequence-to-sequence batch, from its own samples or from a streambatch batch."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from streambatch.collate.arrays import Item, Padded, as_arrays, pad_like
from streambatch.errors import OptionError
from streambatch.fields.infer import sequence_names
from streambatch.read.batch import Batch

log = logging.getLogger("streambatch")


class Sample(TypedDict):
    id: int
    data: Sequence[Any]  # The source and the target, as arrays or tensors. One that is missing is None.


def _last_to_front(tokens: Tensor, lens: Tensor, pad: int, eos: int | None, *, left: bool = False) -> Tensor:
    """Each row with its last token moved to the front. With `left`, that is where the padding is."""
    padded = tokens.numpy()
    length = lens.numpy()
    if not length.all():
        raise OptionError(
            f"Target {int(length.argmin())} is empty, so it has no eos to move. End every target with eos."
        )
    rows = np.arange(len(padded))
    width = padded.shape[1]
    start = width - length if left else np.zeros_like(length)
    stop = start + length
    last = padded[rows, stop - 1]
    if eos is not None and (last != eos).any():
        raise OptionError(
            f"A target ends with {last[last != eos][0]}, not eos={eos}, so the decoder would never learn to stop. "
            "Append eos to every target, or set eos to None to move each row's own last token."
        )
    shifted = np.full_like(padded, pad)
    np.copyto(shifted[:, 1:], padded[:, :-1], where=np.arange(1, width) < stop[:, None])
    shifted[rows, start] = last
    return torch.from_numpy(shifted)


def collate_tokens(
    values: Sequence[Item],
    pad_idx: int,
    eos_idx: int | None = None,
    left_pad: bool = False,
    move_eos_to_beginning: bool = False,
    pad_to_length: int | None = None,
    pad_to_multiple: int = 1,
    pad_to_bsz: int | None = None,
) -> Tensor:
    """Vectors as one padded matrix.

    Args:
        values: The vectors of tokens.
        pad_idx: The token to pad with.
        eos_idx: The token that must end each vector if it is moved. With None, any may.
        left_pad: Whether the padding comes first.
        move_eos_to_beginning: Whether each vector's last token is moved to its front, as a decoder's input has it.
        pad_to_length: The least width.
        pad_to_multiple: The width is rounded up to a multiple of this.
        pad_to_bsz: The least number of rows.
    """
    side = "left" if left_pad else "right"
    batch, lens = pad_like(
        values, pad_idx, side, axes={1: "a vector"}, pad_to=pad_to_length or 0, pad_multiple=pad_to_multiple
    )
    if move_eos_to_beginning:
        batch = _last_to_front(batch.cpu(), lens, pad_idx, eos_idx, left=left_pad).to(batch.device)
    extra_rows = (pad_to_bsz or 0) - len(batch)
    if extra_rows > 0:
        batch = torch.nn.functional.pad(batch, (0, 0, 0, extra_rows), value=pad_idx)
    return batch


class Seq2SeqCollater:
    """Rows are sorted by source length, longest first, and ties keep their order.

    `collate` takes fairseq's samples. As a `collate_fn`, it takes a streambatch batch. `skipped` counts the samples
    that had no source.

    Args:
        feature_index: The place of the source in a sample's `data`, or among a batch's sequence fields.
        label_index: The place of the target, likewise.
        pad_index: The token that targets are padded with.
        eos_index: The token that must end each target if it is moved. With None, any may.
        move_eos_to_beginning: Whether `prev_output_tokens` has each target's last token in front, or is a copy.
    """

    def __init__(
        self,
        feature_index: int = 0,
        label_index: int = 1,
        pad_index: int = 1,
        eos_index: int | None = 2,
        move_eos_to_beginning: bool = True,
    ) -> None:
        self.feature_index = feature_index
        self.label_index = label_index
        self.pad_index = pad_index
        self.eos_index = eos_index
        self.move_eos_to_beginning = move_eos_to_beginning
        self.skipped = 0

    def __call__(self, batch: Mapping[str, Any] | Iterable[Sample]) -> Batch:
        if not isinstance(batch, Mapping):
            return self.collate(batch)
        names = sequence_names(batch)
        source_name = names[self.feature_index]
        ordered, order = Batch(batch).longest_first(source_name)
        source = Padded(ordered[source_name], ordered[f"{source_name}_lens"])
        target = None
        if self.label_index < len(names):
            target = self._repadded(ordered, names[self.label_index])
        return Batch(self._batch(order, source, target), keys=ordered["keys"], repeated=ordered["repeated"])

    def collate(self, samples: Iterable[Sample]) -> Batch:
        """The batch of `{"id": int, "data": [source, target]}` samples: empty if none has a source."""
        given = list(samples)
        kept = [sample for sample in given if sample["data"][self.feature_index] is not None]
        if len(kept) < len(given):
            self.skipped += len(given) - len(kept)
            log.warning("Skipping %d sample(s) with no source.", len(given) - len(kept))
        if not kept:
            return Batch()
        kept.sort(key=lambda sample: -len(sample["data"][self.feature_index]))
        target = self._targets(kept)
        source = pad_like([sample["data"][self.feature_index] for sample in kept], 0)
        ids = torch.tensor([sample["id"] for sample in kept])
        return self._batch(ids, source, target)

    def _repadded(self, batch: Batch, name: str) -> Padded:
        tokens = batch[name].long()
        lens = batch[f"{name}_lens"]
        padding = torch.arange(tokens.shape[1]) >= lens[:, None]
        return Padded(tokens.masked_fill(padding, self.pad_index), lens)

    def _targets(self, samples: Sequence[Sample]) -> Padded | None:
        bare = [sample["id"] for sample in samples if sample["data"][self.label_index] is None]
        if len(bare) == len(samples):
            return None
        if bare:
            raise OptionError(f"Sample {bare[0]} has no target, but others have. Give all one, or none.")
        targets = as_arrays(sample["data"][self.label_index] for sample in samples)
        return pad_like(targets, self.pad_index, axes={1: "a vector of labels"}, dtype=np.int64)

    def _decoder_input(self, target: Padded) -> Tensor:
        if self.move_eos_to_beginning:
            return _last_to_front(target.batch, target.lens, self.pad_index, self.eos_index)
        return target.batch.clone()

    def _batch(self, ids: Tensor, source: Padded, target: Padded | None) -> Batch:
        inputs = {"src_tokens": source.batch, "src_lengths": source.lens.long()}
        tokens = int((target or source).lens.sum())
        batch = Batch(id=ids, ntokens=tokens, net_input=inputs, target=None, target_lengths=None, nsentences=len(ids))
        if target is not None:
            inputs["prev_output_tokens"] = self._decoder_input(target)
            batch["target"] = target.batch
            batch["target_lengths"] = target.lens.long()
        return batch
