"""Which recording an example's audio is from, and which part of it."""

from typing import NamedTuple

from streambatch.manifests.links.base import Link
from streambatch.manifests.links.cuts import Cut, Stacked, measured
from streambatch.manifests.links.lhotse import Excerpt, ThroughLhotse
from streambatch.manifests.links.stored import Stored
from streambatch.manifests.paths import stem


class Place(NamedTuple):
    """In seconds."""

    start: float = 0
    end: float | None = None  # None for that of the recording.
    channel: int | None = None  # Counted from 0, if it has only one of several.


def _inner(link: Link) -> Link | None:
    if isinstance(link, Cut):
        return link.recording
    if isinstance(link, Excerpt):
        return link.sources[0]
    return next(iter(link.parts), None) if isinstance(link, Stacked | ThroughLhotse) else None


def recording_names(link: Link) -> dict[str, str | None]:
    """Its id in the manifest, and its file's stem with that file. An archive's name is not that of its members."""
    names: dict[str, str | None] = {link.name: None} if isinstance(link, Cut | Excerpt) and link.name else {}
    if isinstance(link, Stored) and link.size is None:
        return {stem(link.path): link.path}
    inner = _inner(link)
    further = recording_names(inner) if inner else {}
    return names | {name: path for name, path in further.items() if name not in names}


def _own_place(link: Link) -> Place:
    if isinstance(link, Excerpt):
        return Place(link.start / link.rate, (link.start + link.count) / link.rate)
    if not isinstance(link, Cut):
        return Place()
    span = link.span
    rate = (link.rate or measured(link.recording).form.rate) if span.in_samples else 1
    channel = link.channels[0] if isinstance(link.channels, tuple) and len(link.channels) == 1 else None
    return Place(span.start / rate, None if span.stop is None else span.stop / rate, channel)


def place_of(link: Link) -> Place | None:
    """None if it is mixed or transformed. Raises ExampleError if that takes the rate of a file that is bad."""
    if isinstance(link, ThroughLhotse):
        return None
    inner = _inner(link)
    within = place_of(inner) if inner else Place()
    if within is None:
        return None
    own = _own_place(link)
    end = within.end if own.end is None else within.start + own.end
    return Place(within.start + own.start, end, own.channel if within.channel is None else within.channel)
