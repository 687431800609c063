"""Links to what Lhotse makes of a cut. Lhotse only mixes and transforms: it is never told a path, URL or command."""

import dataclasses
import functools
import io
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray, Floats
from streambatch.errors import need
from streambatch.formats.refs import RAW, Form, Ref
from streambatch.manifests.links.base import Link, LinkKind, made_whole
from streambatch.manifests.links.cuts import ALL, Cut, Span, Stacked, decode, measured, samples_at
from streambatch.manifests.links.frames import raw_frames

LINKED = "linked"  # In place of the type of a source or a linker. Lhotse knows no such type, and so loads none.

_FLOAT = "<f4"


def half_up(count: float) -> int:
    """As Lhotse rounds samples and frames. The first rounding drops the error of a product of floats."""
    return math.floor(round(count, 8) + 0.5)


def _cut_of(source: Link, span: Span, rate: int) -> Cut:
    whole = source if isinstance(source, Cut) else Cut(source)
    return replace(whole, span=span, rate=rate)


def _samples(link: Link) -> Floats:
    """As (time, channels)."""
    audio = measured(link)
    return decode(audio, range(audio.length), None, None).samples.reshape(audio.length, -1)


@dataclass(frozen=True)
class Excerpt(Link):
    """`count` samples of a recording that may have several files. What they lack is filled as Lhotse fills it."""

    sources: tuple[Link, ...]
    start: int
    count: int
    rate: int
    slack: int = 0  # From the start, a count within this of the recording's means all of it.
    name: str = ""  # As a cut's.

    def _cuts(self, span: Span | None = None) -> list[Cut]:
        span = span or Span(self.start, self.start + self.count, in_samples=True)
        return [_cut_of(source, span, self.rate) for source in self.sources]

    def _unfilled(self) -> Link | None:
        """The same samples, if the files lack none."""
        cuts = self._cuts()
        totals = {samples_at(measured(cut.recording), self.rate) for cut in cuts}
        if not self.start and len(totals) == 1 and abs(min(totals) - self.count) <= self.slack:
            cuts = self._cuts(ALL)
        elif min(totals) < self.start + self.count:
            return None
        return cuts[0].reduced() if len(cuts) == 1 else Stacked(tuple(cut.reduced() for cut in cuts))

    def _filled(self) -> Floats:
        parts = list(map(_samples, self._cuts()))
        longest = max(map(len, parts))
        samples = np.column_stack([np.pad(part, ((0, longest - len(part)), (0, 0))) for part in parts])
        return np.pad(samples, ((0, self.count - longest), (0, 0)), "reflect")

    def open(self) -> Ref:
        if link := self._unfilled():
            return link.open()
        channels = sum(measured(cut).form.shape[0] for cut in self._cuts())
        return made_whole(self.count, Form(RAW, _FLOAT, (channels,), self.rate), self._filled)

    @property
    def files(self) -> Sequence[str]:
        return [path for source in self.sources for path in source.files]

    def reduced(self) -> Link:
        return self._unfilled() or self

    def written_bytes(self) -> int:
        return sum(cut.written_bytes() for cut in self._cuts())

    @property
    def is_size_rough(self) -> bool:
        return True

    def cluster(self) -> str | None:
        return self._cuts()[0].cluster()


def _inside(value: Any) -> Iterator[Any]:
    """Each of Lhotse's records in a value, at any depth."""
    if dataclasses.is_dataclass(value):
        yield value
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _inside(inner)


def _load_source(source: Link, rate: int, offset: float = 0, duration: float | None = None, **_: Any) -> Floats:
    """Stands in for `AudioSource.load_audio`."""
    start = half_up(offset * rate)
    end = None if duration is None else start + half_up(duration * rate)
    return np.ascontiguousarray(_samples(_cut_of(source, Span(start, end, in_samples=True), rate)).T)


def _fill_array(record: Any, link: Link) -> None:
    frames = raw_frames(link).contents()
    saved = io.BytesIO()
    np.save(saved, frames)
    record.storage_type = "memory_npy"
    record.storage_key = saved.getvalue()
    record.shape = frames.shape


@dataclass(frozen=True)
class ThroughLhotse(Link):
    """What Lhotse loads of a mixed, transformed or padding cut. Its size is known, so opening it decodes nothing."""

    cut: str  # As JSON. A source is the number of a part with its rate, and a storage key the number of a part.
    field: str  # "recording", "features", or the name of a custom value.
    parts: tuple[Link, ...]
    length: int
    frame: tuple[int, ...]  # An array that has parts takes its shape and type from them.
    rate: int = 0  # Only audio has one.

    def _cut(self) -> Any:
        cut = need("lhotse.cut.set", "lhotse").deserialize_cut(json.loads(self.cut))
        for record in _inside(cut):
            own = vars(record)
            if own.get("storage_type") == LINKED:
                _fill_array(record, self.parts[record.storage_key])
            elif own.get("type") == LINKED:
                number, rate = record.source
                record.load_audio = functools.partial(_load_source, self.parts[number], rate)
        return cut

    def _make(self) -> AnyArray:
        cut = self._cut()
        if self.field == "features":
            return np.asarray(cut.load_features())
        loaded = np.asarray(cut.load_audio() if self.field == "recording" else cut.load_custom(self.field))
        return loaded.T if self.rate else loaded

    def _form(self) -> Form:
        if self.rate or not self.parts:
            return Form(RAW, _FLOAT, self.frame, self.rate)
        return raw_frames(self.parts[0]).form

    def open(self) -> Ref:
        if self.rate:
            for part in self.parts:  # So that a file that is missing or not audio is found with the others.
                measured(part)
        return made_whole(self.length, self._form(), self._make)

    @property
    def files(self) -> Sequence[str]:
        return [path for part in self.parts for path in part.files]

    @property
    def kind(self) -> LinkKind:
        return "audio" if self.rate else "array"

    def written_bytes(self) -> int:
        return self.length * self._form().frame_bytes

    @property
    def is_size_rough(self) -> bool:
        return bool(self.rate)
