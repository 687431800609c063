"""Timed text and speakers, which move with chunks, crops, speed changes and packing."""

from collections.abc import Mapping
from typing import Any

from streambatch.errors import ExampleError
from streambatch.fields.values import Value

Segment = dict[str, Any]

_TOLERANCE = 1e-6  # Seconds. Rounding must not leave a sliver of a neighbouring segment.


class Supervisions(Value):
    """Gives for each row a list of dicts with `start` and `duration` in seconds, and whatever else is stored.

    Stored segments have `start` and either `duration` or `end`. One that a chunk cuts is clipped to the chunk, and
    marked with `"partial": True`.
    """

    reads = ("json", "value")
    timed = True

    def __init__(self, stored: str | None = None, *, optional: bool = True) -> None:
        super().__init__(stored, optional=optional)

    def decode(self, data: Any) -> list[Segment]:
        segments = []
        for stored in [data] if isinstance(data, Mapping) else data:
            segment = dict(stored) if isinstance(stored, Mapping) else {}
            start, duration, end = segment.get("start"), segment.get("duration"), segment.pop("end", None)
            if not isinstance(start, int | float) or not isinstance(end if duration is None else duration, int | float):
                raise ExampleError(f"the supervision {stored!r:.80} lacks a numeric start and duration. Add them.")
            segments.append({**segment, "duration": end - start if duration is None else duration})
        return segments

    def collate(self, values: list[Any]) -> Any:
        return [value or [] for value in values]


def cropped(segments: list[Segment], start: float, end: float) -> list[Segment]:
    """The parts of `segments` inside [start, end), with times counted from `start`."""
    inside = []
    for segment in segments:
        low, high = max(segment["start"], start), min(segment["start"] + segment["duration"], end)
        if high - low > _TOLERANCE or (not segment["duration"] and start <= segment["start"] < end):
            cut = {"duration": high - low, "partial": True} if segment["duration"] - (high - low) > _TOLERANCE else {}
            inside.append({**segment, "start": low - start, **cut})
    return inside


def moved(segments: list[Segment], *, scale: float = 1, shift: float = 0) -> list[Segment]:
    return [{**s, "start": s["start"] * scale + shift, "duration": s["duration"] * scale} for s in segments]
