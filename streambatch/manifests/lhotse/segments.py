"""A cut's supervisions, with all times counted from its start."""

from typing import Any, NamedTuple

from streambatch.fields.supervisions import Segment, moved
from streambatch.manifests.lhotse.cuts import Manifest, audible
from streambatch.manifests.report import Report

UNPLACED = "unplaced_alignment"

_SPILL = 0.05  # Seconds by which aligned words may lie outside their supervision.


class _Extent(NamedTuple):
    start: float
    end: float

    def shifted(self, seconds: float) -> "_Extent":
        return _Extent(self.start + seconds, self.end + seconds)

    def lies_in(self, other: "_Extent") -> bool:
        return other.start - _SPILL <= self.start and self.end <= other.end + _SPILL

    def touches(self, other: "_Extent") -> bool:
        return self.start <= other.end and other.start <= self.end


def _shift(words: _Extent, supervision: Manifest, cut: Manifest, *, is_exported: bool) -> float | None:
    """Lhotse counts words from the recording's start. Saving a cut's audio apart loses that place, which gives None."""
    spoken = _Extent(supervision["start"], supervision["start"] + supervision["duration"])
    in_cut = words.shifted(-cut["start"])
    is_near = in_cut.touches(spoken) or in_cut.touches(_Extent(0, cut["duration"]))
    if in_cut.lies_in(spoken) or (is_near and not is_exported):
        return -float(cut["start"])
    return 0 if words.lies_in(spoken) else None


def _as_list(item: Any) -> list[Any]:
    """The symbol, start, duration and score. Before Lhotse 1.8 they were an object."""
    return list(item.values() if isinstance(item, dict) else item)


def _placed(supervision: Manifest, cut: Manifest, *, is_exported: bool) -> Segment:
    segment = dict(supervision)
    tiers = {name: list(map(_as_list, items)) for name, items in (segment.pop("alignment", None) or {}).items()}
    times = [(start, start + duration) for items in tiers.values() for _, start, duration, *_ in items]
    if not times:
        return supervision
    words = _Extent(min(start for start, _ in times), max(end for _, end in times))
    shift = _shift(words, supervision, cut, is_exported=is_exported)
    if shift is None:
        return {**segment, UNPLACED: tiers}
    for items in tiers.values():
        for item in items:
            item[1] = round(item[1] + shift, 8)
    return {**segment, "alignment": tiers}


def segments_of(cut: Manifest, report: Report, *, is_exported: bool) -> list[Segment]:
    """`is_exported` says that the cut's start has been reset, as in a Shar."""
    segments = []
    for track in audible(cut):
        placed = [_placed(own, track.cut, is_exported=is_exported) for own in track.cut.get("supervisions") or ()]
        segments += moved(placed, shift=track.offset)
    if any(UNPLACED in segment for segment in segments):
        report.notice(
            "Some alignments lie outside their supervisions, as when cuts are exported from longer recordings. "
            f"They keep their times, under the name {UNPLACED!r}. Make them count from the cut before exporting."
        )
    return segments
