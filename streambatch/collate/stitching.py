"""Gathers a model's outputs on chunks into whole examples."""

import logging
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast, get_args

import numpy as np
import torch

from streambatch.arrays import AnyArray
from streambatch.collate.overlaps import Chunk, Placement, first_gap, joined, placement_of
from streambatch.collate.subsampling import Context, Evidence, Rounding, Widths
from streambatch.errors import Error, OptionError, one_of, whole
from streambatch.read.chunks import ChunkLayout

log = logging.getLogger("streambatch")

Outputs = TypeVar("Outputs", torch.Tensor, AnyArray)
Align = Literal["exact", "nearest"]
OnIncomplete = Literal["raise", "skip"]

_ENTRIES = ("keys", "starts", "repeated", "whole_lengths", "chunk_layout")
_MOST_WAITING = 256  # Complete examples, for a batch that settles the subsampling.
_NAMED = 10


@dataclass
class _Example:
    key: str
    whole: int
    count: int  # Of its chunks.
    is_numpy: bool
    chunks: dict[int, Chunk] = field(default_factory=dict)  # Those that have come, by number.

    def in_order(self) -> list[Chunk]:
        """So that the sums do not depend on how the chunks came."""
        return [self.chunks[number] for number in range(self.count)]

    def __str__(self) -> str:
        return f"{self.key!r} ({len(self.chunks)} of {self.count} chunks)"


def _unpacked(pair: object) -> tuple[Mapping[str, Any], torch.Tensor | AnyArray]:
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], Mapping):
        raise OptionError("sb.stitch takes pairs. Write sb.stitch((batch, model(batch)) for batch in loader).")
    batch, outputs = pair
    if lacking := [name for name in _ENTRIES if name not in batch]:
        raise OptionError(
            f"sb.stitch needs {lacking[0]!r} in each batch. Pass batches as a dataset with chunking= gives them, "
            "with no RandomCrop, packing or collate_fn, and with the chunked field itself among the fields."
        )
    is_array = isinstance(outputs, np.ndarray) and outputs.dtype.kind in "biufc"
    if not is_array and not isinstance(outputs, torch.Tensor):
        raise OptionError(f"The outputs are a {type(outputs).__name__}. Give one tensor or NumPy array of numbers.")
    return batch, outputs


def _time_second(outputs: torch.Tensor | AnyArray, rows: int, time_axis: int) -> torch.Tensor:
    row_axes = outputs.ndim - 1
    if not -row_axes <= time_axis < row_axes or len(outputs) != rows:
        raise OptionError(
            f"A batch of {rows} rows has outputs of shape {tuple(outputs.shape)}. Give one row for each, with "
            f"its frames along time_axis={time_axis}."
        )
    if isinstance(outputs, np.ndarray):
        outputs = torch.from_numpy(outputs.copy())  # torch takes no reversed or read-only array.
    return outputs.detach().movedim(time_axis % row_axes + 1, 1)


class _Stitcher:
    def __init__(self, evidence: Evidence, time_axis: int, align: Align, fill: float | None) -> None:
        self._evidence = evidence
        self._time_axis = time_axis
        self._align = align
        self._fill = fill
        self._open: dict[tuple[str, int, int, int], _Example] = {}
        self._waiting: list[_Example] = []  # Complete, but the possible subsamplings disagree about them.

    def _entered(self, example: _Example, chunk: Chunk) -> _Example | None:
        """The example, if this is the last chunk that it lacked."""
        layout = chunk.layout
        if layout.length != layout.size:
            raise OptionError(
                f"A transform made {layout.length} frames of a chunk of {example.key!r} that had {layout.size}, so "
                "its outputs have no place in the example. Leave out Speed and other changes of length."
            )
        name = example.key, layout.example, example.whole, example.count
        example = self._open.setdefault(name, example)
        if layout.number in example.chunks:
            raise OptionError(f"A chunk of {example} came twice. Give sb.stitch each batch of one pass once.")
        example.chunks[layout.number] = chunk
        return self._open.pop(name) if len(example.chunks) == example.count else None

    def add(self, batch: Mapping[str, Any], outputs: torch.Tensor | AnyArray) -> list[_Example]:
        """The examples that are worth trying now."""
        rows = _time_second(outputs, len(batch["keys"]), self._time_axis)
        layouts = list(map(ChunkLayout._make, batch["chunk_layout"].tolist()))
        due = []
        for widths in {Widths(own.width, own.left + own.right, rows.shape[1]) for own in layouts}:
            if self._evidence.narrow(widths):
                due += self._waiting
                self._waiting = []
        columns = (batch[name].tolist() for name in ("starts", "whole_lengths", "repeated"))
        for key, start, length, repeated, layout, row in zip(batch["keys"], *columns, layouts, rows, strict=True):
            if repeated:
                continue
            example = _Example(key, length, layout.chunks, isinstance(outputs, np.ndarray))
            # A view would keep the whole batch alive, and a model may write to its outputs again.
            if complete := self._entered(example, Chunk(start, layout, row.clone())):
                due.append(complete)
        return due

    def _placement(self, example: _Example) -> Placement | None:
        """None unless all possible subsamplings agree on it."""
        chunks = example.in_order()
        placements = (placement_of(chunks, example.whole, way) for way in self._evidence.possible)
        first = next(placements, None)
        return first if all(other == first for other in placements) else None

    def _check(self, example: _Example, placement: Placement) -> None:
        if self._align == "exact" and not all(place.is_on_grid for place in placement.places):
            raise OptionError(
                f"A chunk of {example.key!r} starts between two output frames, which are "
                f"{self._evidence.possible[0].ratio} inputs apart. Make the step and the left context multiples of "
                "that, with no variance, tail='shift' or left padding. Or pass align='nearest'."
            )
        if self._fill is None and (gap := first_gap(placement)) is not None:
            raise OptionError(
                f"No chunk of {example.key!r} has an output for frame {gap} of {placement.length}. Let the chunks "
                "overlap more, with no min_size or tail='drop'. Or pass fill= a value for such frames."
            )

    def finished(self, example: _Example) -> torch.Tensor | AnyArray | None:
        """Its whole output, or None if that has to wait."""
        placement = self._placement(example)
        if placement is None:
            self._waiting.append(example)
            if len(self._waiting) > _MOST_WAITING:
                raise self._evidence.doubt(example.key)
            return None
        self._check(example, placement)
        out = joined(example.key, example.in_order(), placement, self._fill or 0).movedim(0, self._time_axis)
        return out.numpy() if example.is_numpy else out

    def end(self, on_incomplete: OnIncomplete) -> None:
        if self._waiting:
            raise self._evidence.doubt(self._waiting[0].key)
        left = list(self._open.values())
        if left and on_incomplete == "raise":
            raise Error(
                f"{len(left)} example(s) lack chunks, such as {', '.join(map(str, left[:_NAMED]))}. Those went to "
                "another rank, came before a resume, or were left out. On several ranks give the dataset "
                "tail='examples', and see its counts(). on_incomplete='skip' logs such examples instead."
            )
        for example in left:
            log.warning("Skipping %s, which cannot be stitched whole.", example)


def _stitched(
    pairs: Iterable[object], stitcher: _Stitcher, on_incomplete: OnIncomplete
) -> Iterator[tuple[str, torch.Tensor | AnyArray]]:
    for pair in pairs:
        due = stitcher.add(*_unpacked(pair))
        for example in due:
            if (out := stitcher.finished(example)) is not None:
                yield example.key, out
    stitcher.end(on_incomplete)


def stitch(
    pairs: Iterable[tuple[Mapping[str, object], Outputs]],
    *,
    ratio: int | None = None,
    rounding: Rounding | int | None = None,
    context: Context | None = None,
    time_axis: int = 0,
    align: Align = "exact",
    fill: float | None = None,
    on_incomplete: OnIncomplete = "raise",
) -> Iterator[tuple[str, Outputs]]:
    """Each example's key and whole output, as soon as all its chunks have come. Overlaps are averaged.

    `ratio`, `rounding` and `context` are found from the widths of the batches if those settle them.

    Args:
        pairs: Chunked batches, each with a tensor or array that has a padded row of frames for each of its rows.
        ratio: The frames of the first chunked field for each output frame.
        rounding: Whether n frames give n / ratio outputs rounded "down" or "up". A number b means (n + b) // ratio.
        context: Whether the outputs for a chunk's context are "kept" in its row, or the model has "removed" them.
        time_axis: Where a row has its time: 1 for outputs of (B, C, T). The whole output has it there too.
        align: A chunk that starts between two output frames is refused if "exact", or moved to the "nearest".
        fill: The value of frames that lie in no chunk. Without it they are refused.
        on_incomplete: For examples that lack chunks at the end: "raise" an error, or log and "skip" them.
    """
    one_of("align", align, get_args(Align))
    one_of("on_incomplete", on_incomplete, get_args(OnIncomplete))
    if fill is not None and not isinstance(fill, numbers.Real):
        raise OptionError(f"fill must be a number, not {fill!r}.")
    time_axis = whole("time_axis", time_axis, -64)
    stitcher = _Stitcher(Evidence(ratio, rounding, context), time_axis, align, fill)
    return cast(Iterator[tuple[str, Outputs]], _stitched(pairs, stitcher, on_incomplete))
