"""The lines of a `segments` file, as Kaldi's extract-segments reads them."""

from dataclasses import replace
from typing import NamedTuple

from streambatch.manifests.links.base import Broken, Link
from streambatch.manifests.links.cuts import Cut, Span

_TO_THE_END = -1  # As the end of a segment.
_MOST_SECONDS = 1e9


class SegmentLine(NamedTuple):
    recording: str
    span: Span
    channel: int | None  # Counted from 0, among those that the line in wav.scp gives.

    def of(self, recording: Link) -> Link:
        if isinstance(recording, Broken):
            return recording
        whole = recording if isinstance(recording, Cut) else Cut(recording)
        cut = replace(whole, span=self.span, name=self.recording)
        if self.channel is None:
            return cut
        if cut.channels is None:
            return replace(cut, channels=(self.channel,))
        if self.channel == 0:
            return cut
        return Broken(
            f"it asks for channel {self.channel}, counted from 0, but the command for {self.recording!r} gives only "
            "one. Correct the last column."
        )


def segment_in(line: str) -> SegmentLine | Broken:
    """From the rest of a line, after its key."""
    try:
        recording, first, last, *rest = line.split()
        start = float(first)
        end = float(last)
        if not abs(start) + abs(end) < _MOST_SECONDS:  # Nor is NaN.
            raise ValueError(line)
        if len(rest) > 1 or not all(map(str.isdecimal, rest)):
            raise ValueError(line)
    except ValueError:
        return Broken(
            "expected 'key recording start end', in seconds with a decimal point, and perhaps a channel counted from "
            f"0, but found {line!r}. Correct it."
        )
    span = Span(start, None if end == _TO_THE_END else end)
    return SegmentLine(recording, span, int(rest[0]) if rest else None)
