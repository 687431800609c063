"""fairseq's sequence-to-sequence batch, from its own samples or from a streambatch batch."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streambatch.collate.arrays import as_arrays, pad_like
from streambatch.errors import OptionError
from streambatch.fields.infer import sequence_names
from streambatch.read.batch import Batch

log = logging.getLogger("streambatch")


def _shifted(tokens: Tensor, lens: Tensor, pad: int, eos: int | None, *, left: bool = False) -> Tensor:
    """Each row with its last token moved to the front."""
    padded, length, rows = tokens.numpy(), lens.numpy(), np.arange(len(tokens))
    if not length.all():
        raise OptionError(
            f"Target {int(length.argmin())} is empty, so it has no eos to move. End every target with eos."
        )
    first = padded.shape[1] - length if left else 0 * length
    last, out = padded[rows, first + length - 1], np.full_like(padded, pad)
    if eos is not None and (last != eos).any():
        raise OptionError(
            f"A target ends with {last[last != eos][0]}, not eos={eos}, so the decoder would never learn to stop. "
            "Append eos to every target, or set eos to None to move each row's own last token."
        )
    inside = np.arange(1, padded.shape[1]) < (first + length)[:, None]
    np.copyto(out[:, 1:], padded[:, :-1], where=inside)
    out[rows, first] = last
    return torch.from_numpy(out)


def collate_tokens(
    values: Sequence[Any],
    pad_idx: int,
    eos_idx: int | None = None,
    left_pad: bool = False,
    move_eos_to_beginning: bool = False,
    pad_to_length: int | None = None,
    pad_to_multiple: int = 1,
    pad_to_bsz: int | None = None,
) -> Tensor:
    """Vectors as one padded matrix. `pad_to_length` and `pad_to_bsz` are least sizes."""
    side = "left" if left_pad else "right"
    batch, lens = pad_like(
        values, pad_idx, side, (1,), "a vector", pad_to=pad_to_length or 0, pad_multiple=pad_to_multiple
    )
    if move_eos_to_beginning:
        batch = _shifted(batch.cpu(), lens, pad_idx, eos_idx, left=left_pad).to(batch.device)
    extra = (pad_to_bsz or 0) - len(batch)
    return torch.nn.functional.pad(batch, (0, 0, 0, extra), value=pad_idx) if extra > 0 else batch


class Seq2SeqCollater:
    """Rows are sorted by source length, longest first, and ties keep their order.

    `collate` takes fairseq's samples. As a `collate_fn`, it takes the sequence fields at `feature_index` and
    `label_index` of a streambatch batch. `skipped` counts the samples that had no source.
    """

    def __init__(
        self,
        feature_index: int = 0,
        label_index: int = 1,
        pad_index: int = 1,
        eos_index: int | None = 2,
        move_eos_to_beginning: bool = True,
    ) -> None:
        self.feature_index, self.label_index, self.pad_index = feature_index, label_index, pad_index
        self.eos_index, self.move_eos_to_beginning = eos_index, move_eos_to_beginning
        self.skipped = 0

    def _batch(
        self, ids: Tensor, source: Tensor, source_lens: Tensor, target: Tensor | None, target_lens: Tensor | None
    ) -> Batch:
        inputs = {"src_tokens": source, "src_lengths": source_lens.long()}
        if target is not None and target_lens is not None:
            shift = self.move_eos_to_beginning
            inputs["prev_output_tokens"] = (
                _shifted(target, target_lens, self.pad_index, self.eos_index) if shift else target.clone()
            )
            target_lens = target_lens.long()
        tokens = int((source_lens if target_lens is None else target_lens).sum())
        return Batch(
            id=ids, ntokens=tokens, net_input=inputs, target=target, target_lengths=target_lens, nsentences=len(ids)
        )

    def collate(self, samples: Iterable[Mapping[str, Any]]) -> Batch:
        """The batch of `{"id": int, "data": [source, target]}` samples: empty if none has a source."""
        samples = list(samples)
        kept = [sample for sample in samples if sample["data"][self.feature_index] is not None]
        if len(kept) < len(samples):
            self.skipped += len(samples) - len(kept)
            log.warning("Skipping %d sample(s) with no source.", len(samples) - len(kept))
        if not kept:
            return Batch()
        kept.sort(key=lambda sample: -len(sample["data"][self.feature_index]))
        targets = [sample["data"][self.label_index] for sample in kept]
        bare = [sample["id"] for sample, target in zip(kept, targets, strict=True) if target is None]
        if 0 < len(bare) < len(kept):
            raise OptionError(f"Sample {bare[0]} has no target, but others have. Give all one, or none.")
        padded: tuple[Tensor | None, Tensor | None] = None, None
        if not bare:
            padded = pad_like(as_arrays(targets), self.pad_index, "right", (1,), "a vector of labels", dtype=np.int64)
        sources = pad_like((sample["data"][self.feature_index] for sample in kept), 0, "right", (), "")
        return self._batch(torch.tensor([sample["id"] for sample in kept]), *sources, *padded)

    def __call__(self, batch: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> Batch:
        if not isinstance(batch, Mapping):
            return self.collate(batch)
        ordered, order = Batch(batch).longest_first(sequence_names(batch)[self.feature_index])
        names = sequence_names(ordered)
        source, target, lens = names[self.feature_index], None, None
        if self.label_index < len(names):
            lens, target = ordered[f"{names[self.label_index]}_lens"], ordered[names[self.label_index]].long()
            target = target.masked_fill(torch.arange(target.shape[1]) >= lens[:, None], self.pad_index)
        out = self._batch(order, ordered[source], ordered[f"{source}_lens"], target, lens)
        return Batch(out, keys=ordered["keys"], repeated=ordered["repeated"])
