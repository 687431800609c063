"""Timed text and speakers, which move with chunks, crops, speed changes and packing."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from streambatch.errors import ExampleError
from streambatch.fields.values import Value

Segment = dict[str, Any]

_TOLERANCE = 1e-6  # Seconds. Rounding must not leave a sliver of a neighbouring segment.


def _segment(stored: Any) -> Segment:
    segment = dict(stored) if isinstance(stored, Mapping) else {}
    start = segment.get("start")
    duration = segment.get("duration")
    end = segment.pop("end", None)
    if duration is None and isinstance(start, int | float) and isinstance(end, int | float):
        duration = end - start
    if not isinstance(start, int | float) or not isinstance(duration, int | float):
        raise ExampleError(f"the supervision {stored!r:.80} lacks a numeric start and duration. Add them.")
    return {**segment, "duration": duration}


class Supervisions(Value):
    """Gives for each row a list of dicts with `start` and `duration` in seconds, and whatever else is stored.

    Stored segments have `start` and either `duration` or `end`. One that a chunk cuts is clipped to the chunk, and
    marked with `"partial": True`. An `alignment` maps names to lists of `[symbol, start, duration, ...]`, as Lhotse has
    them. These count from the same point as their segment does, and are moved and clipped with it.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        optional: Whether an example may lack it, and then has no segments.
    """

    inputs = replace(Value.inputs, kinds=("json", "value"))
    timed = True

    def __init__(self, stored: str | None = None, *, optional: bool = True) -> None:
        super().__init__(stored, optional=optional)

    def decode(self, data: Any) -> list[Segment]:
        return [_segment(data)] if isinstance(data, Mapping) else list(map(_segment, data))

    def collate(self, values: list[Any]) -> Any:
        return [value or [] for value in values]


def _is_word(item: Any) -> bool:
    return isinstance(item, list) and len(item) > 2 and all(isinstance(time, int | float) for time in item[1:3])


def _with_words(segment: Segment, change: Callable[[list[Segment]], list[Segment]]) -> Segment:
    """Changes the times of a segment's alignment as `change` does those of segments. Other data of that name stays."""
    alignment = segment.get("alignment")
    if not isinstance(alignment, Mapping):
        return segment
    tiers = dict(alignment)
    for name, items in alignment.items():
        if isinstance(items, list) and all(map(_is_word, items)):
            words = change([{"start": item[1], "duration": item[2], "item": item} for item in items])
            tiers[name] = [[word["item"][0], word["start"], word["duration"], *word["item"][3:]] for word in words]
    return {**segment, "alignment": tiers}


def cropped(segments: list[Segment], start: float, end: float) -> list[Segment]:
    """The parts of `segments` inside [start, end), with times counted from `start`."""
    inside = []
    for segment in segments:
        low = max(segment["start"], start)
        high = min(segment["start"] + segment["duration"], end)
        is_point_inside = not segment["duration"] and start <= segment["start"] < end
        if high - low > _TOLERANCE or is_point_inside:
            part = {**segment, "start": low - start}
            if segment["duration"] - (high - low) > _TOLERANCE:
                part |= {"duration": high - low, "partial": True}
            inside.append(_with_words(part, lambda words: cropped(words, start, end)))
    return inside


def moved(segments: list[Segment], *, scale: float = 1, shift: float = 0) -> list[Segment]:
    timed = ({**s, "start": s["start"] * scale + shift, "duration": s["duration"] * scale} for s in segments)
    return [_with_words(segment, lambda words: moved(words, scale=scale, shift=shift)) for segment in timed]
