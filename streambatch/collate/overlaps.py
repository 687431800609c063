"""Places the outputs of one example's chunks, and averages them where they overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from streambatch.collate.subsampling import Subsampling
from streambatch.errors import OptionError
from streambatch.plan.integers import ceil_div
from streambatch.read.chunks import ChunkLayout


class Chunk(NamedTuple):
    start: int  # In the example, with the context.
    layout: ChunkLayout
    outputs: torch.Tensor  # Its padded row, with time first.


class Place(NamedTuple):
    """Where the outputs of one chunk go."""

    frames: range  # Of the whole output.
    shift: int  # The frame of the whole at which the padded row starts.
    own: range  # The frames of the row that are no padding.
    is_on_grid: bool


class Placement(NamedTuple):
    length: int
    places: list[Place]


def _place(chunk: Chunk, way: Subsampling, length: int) -> Place:
    layout = chunk.layout
    ratio = way.ratio
    low = chunk.start + layout.left
    high = chunk.start + layout.size - layout.right
    first, size = (low, high - low) if way.context == "removed" else (chunk.start, layout.size)
    origin = first - layout.offset
    shift = (origin + ratio // 2) // ratio
    own = range(ceil_div(layout.offset, ratio), way.frames(layout.offset + size))
    is_on_grid = origin % ratio == low % ratio == 0
    stop = min(max(ceil_div(high, ratio), way.frames(high)), length)
    if is_on_grid:  # Any other gives every frame that it touches, so that moving it opens no gap.
        stop = min(stop, shift + own.stop)
    frames = range(low // ratio, stop)
    if not frames or not own:
        return Place(range(0), 0, range(0), is_on_grid)
    return Place(frames, shift, own, is_on_grid)


def placement_of(chunks: Sequence[Chunk], whole: int, way: Subsampling) -> Placement:
    """For an example of `whole` input frames."""
    length = way.frames(whole)
    return Placement(length, [_place(chunk, way, length) for chunk in chunks])


def first_gap(placement: Placement) -> int | None:
    """The first frame for which no chunk has an output."""
    reached = 0
    for frames in sorted((place.frames for place in placement.places), key=lambda frames: frames.start):
        if frames.start > reached:
            break
        reached = max(reached, frames.stop)
    return reached if reached < placement.length else None


def _taken(chunk: Chunk, place: Place) -> torch.Tensor:
    low = place.frames.start - place.shift
    high = place.frames.stop - place.shift
    if place.is_on_grid:
        return chunk.outputs[low:high]
    nearest = torch.arange(low, high, device=chunk.outputs.device)
    return chunk.outputs[nearest.clamp(place.own.start, place.own.stop - 1)]


def _averaged(parts: list[tuple[slice, torch.Tensor]], out: torch.Tensor) -> None:
    wide = torch.promote_types(out.dtype, torch.float32)  # A sum of half floats could overflow.
    sums = torch.zeros_like(out, dtype=wide)
    counts = torch.zeros(len(out), *[1] * (out.ndim - 1), device=out.device)
    for frames, values in parts:
        sums[frames] += values
        counts[frames] += 1
    out.copy_(torch.where(counts > 0, sums / counts, out))


def _copied(parts: list[tuple[slice, torch.Tensor]], out: torch.Tensor, key: str) -> None:
    for frames, values in parts:
        out[frames] = values
    if not all(out[frames].equal(values) for frames, values in parts):
        raise OptionError(
            f"The chunks of {key!r} have other {out.dtype} outputs where they overlap, and labels have no average. "
            "Stitch the scores, and take their argmax afterwards."
        )


def joined(key: str, chunks: Sequence[Chunk], placement: Placement, fill: float) -> torch.Tensor:
    """The whole output, with time first. Frames that no chunk has get `fill`."""
    forms = {(chunk.outputs.dtype, tuple(chunk.outputs.shape[1:]), chunk.outputs.device) for chunk in chunks}
    if len(forms) > 1:
        raise OptionError(
            f"The outputs of {key!r} differ in type, frame shape or device: {sorted(map(str, forms))}. "
            "Make them alike, and check time_axis=."
        )
    first = chunks[0].outputs
    are_scores = first.is_floating_point() or first.is_complex()
    if not are_scores and fill % 1:
        raise OptionError(f"fill={fill} does not fit outputs of {first.dtype}. Give a whole number.")
    out = first.new_full((placement.length, *first.shape[1:]), fill)
    pairs = zip(chunks, placement.places, strict=True)
    parts = [(slice(place.frames.start, place.frames.stop), _taken(chunk, place)) for chunk, place in pairs]
    if are_scores:
        _averaged(parts, out)
    else:
        _copied(parts, out, key)
    return out
