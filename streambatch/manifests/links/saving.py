"""Links as text, for the cache. A whole file is its absolute path, and any other link is JSON."""

import json
from typing import Any

from streambatch.manifests.links.base import Broken, Link
from streambatch.manifests.links.cuts import Cut, Span, Stacked
from streambatch.manifests.links.frames import Frames, LhotseHdf, Lilcom
from streambatch.manifests.links.hdf import HdfFrames
from streambatch.manifests.links.kaldi import KaldiMatrix
from streambatch.manifests.links.lhotse import Excerpt, ThroughLhotse
from streambatch.manifests.links.stored import RawFrames, Stored
from streambatch.manifests.links.zipped import Zipped

_SAVED = (
    Broken,
    Cut,
    Excerpt,
    Frames,
    HdfFrames,
    KaldiMatrix,
    LhotseHdf,
    Lilcom,
    RawFrames,
    Span,
    Stacked,
    Stored,
    ThroughLhotse,
    Zipped,
)
_BY_NAME: dict[str, type] = {kind.__name__: kind for kind in _SAVED}


def _as_object(record: Any) -> dict[str, list[Any]]:
    name = type(record).__name__
    assert name in _BY_NAME
    return {name: list(vars(record).values())}


def _from_object(saved: dict[str, list[Any]]) -> Any:
    ((name, values),) = saved.items()
    return _BY_NAME[name](*(tuple(value) if isinstance(value, list) else value for value in values))


_ENCODER = json.JSONEncoder(default=_as_object, separators=(",", ":"))
_DECODER = json.JSONDecoder(object_hook=_from_object)


def save_link(link: Link) -> str:
    is_whole_file = isinstance(link, Stored) and link.size is None and not link.offset
    if is_whole_file and link.files[0].isprintable():  # Bytes that are not UTF-8 need JSON's escapes.
        return link.files[0]
    return _ENCODER.encode(link)


def load_link(text: str) -> Link:
    if text.startswith("/"):
        return Stored(text)
    link: Link = _DECODER.decode(text)
    return link
