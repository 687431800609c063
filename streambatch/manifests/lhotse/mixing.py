"""Prepares a cut that only Lhotse can load: one that is mixed, transformed or padding."""

import json
from typing import Any

from streambatch.errors import ExampleError
from streambatch.manifests.lhotse.cuts import (
    Manifest,
    custom_of,
    frame_shift,
    is_mixed,
    is_padding,
    is_recording,
)
from streambatch.manifests.lhotse.linker import Linker
from streambatch.manifests.links.base import Link
from streambatch.manifests.links.lhotse import LINKED, ThroughLhotse

_OF_FEATURES = ("type", "num_frames", "num_features", "sampling_rate")


def _stored_rate(recording: Manifest) -> int:
    """Before its transforms."""
    for transform in recording.get("transforms") or ():
        if rate := transform["kwargs"].get("source_sampling_rate"):
            return int(rate)
    return int(recording["sampling_rate"])


class _Stripping:
    """Builds the least cut that gives one field. Each place of data becomes the number of a link in `parts`."""

    def __init__(self, field: str, linker: Linker, parts: list[Link]) -> None:
        self._field = field
        self._linker = linker
        self.parts = parts

    def _number(self, link: Link) -> int:
        self.parts.append(link)
        return len(self.parts) - 1

    def _stored(self, link: Link) -> Manifest:
        return {"storage_type": LINKED, "storage_path": "", "storage_key": self._number(link)}

    def _transform(self, transform: Manifest) -> Manifest:
        response = transform["kwargs"].get("rir")
        if response is None:
            return transform
        stripping = _Stripping("recording", self._linker, self.parts)
        own = self._recording(response) if is_recording(response) else stripping.cut(response)
        return {"name": transform["name"], "kwargs": {**transform["kwargs"], "rir": own}}

    def _source(self, source: Manifest, rate: int) -> Manifest:
        number = self._number(self._linker.source(source))
        return {"type": LINKED, "channels": source["channels"], "source": [number, rate]}

    def _recording(self, recording: Manifest) -> Manifest:
        rate = _stored_rate(recording)
        return {
            **recording,
            "id": "",
            "sources": [self._source(source, rate) for source in recording["sources"]],
            "transforms": list(map(self._transform, recording.get("transforms") or ())),
        }

    def _features(self, cut: Manifest) -> Manifest:
        features = cut["features"]
        times = {"start": cut["start"], "duration": cut["duration"], "frame_shift": frame_shift(features)}
        return {name: features[name] for name in _OF_FEATURES} | times | self._stored(self._linker.features(cut))

    def _custom(self, cut: Manifest) -> Manifest:
        name = self._field
        custom = custom_of(cut)
        value = custom[name]
        if is_recording(value):
            options = (f"{name}_channel_selector", f"{name}_unaligned")
            return {name: self._recording(value)} | {option: custom[option] for option in options if option in custom}
        array = {**self._stored(self._linker.temporal(value, cut)), "shape": []}
        return {name: {"array": array, "temporal_dim": 0, "frame_shift": value["frame_shift"], "start": cut["start"]}}

    def _value(self, cut: Manifest) -> Manifest:
        if self._field not in ("recording", "features"):
            return {"custom": self._custom(cut)} if self._field in custom_of(cut) else {}
        if not cut.get(self._field):
            raise ExampleError(f"its track {cut['id']!r} has no {self._field}. Mix it again.")
        return {self._field: self._features(cut) if self._field == "features" else self._recording(cut["recording"])}

    def _track(self, track: Manifest) -> Manifest:
        cut = self.cut(track["cut"])
        return {**track, "cut": cut, "type": cut["type"]}

    def _mixed(self, cut: Manifest) -> Manifest:
        own: dict[str, Any] = {"id": "", "type": "MixedCut", "tracks": list(map(self._track, cut["tracks"]))}
        if "snr_reference" in cut:
            own["snr_reference"] = self._track(cut["snr_reference"])
        if cut.get("transforms") and self._field == "recording":
            own["transforms"] = list(map(self._transform, cut["transforms"]))
        return own

    def cut(self, cut: Manifest) -> Manifest:
        if is_mixed(cut):
            return self._mixed(cut)
        if is_padding(cut):
            return {**{name: value for name, value in cut.items() if name != "video"}, "id": "", "type": "PaddingCut"}
        own = {name: cut[name] for name in ("start", "duration", "channel")}
        type = "MultiCut" if isinstance(cut["channel"], list) else "MonoCut"
        return {"id": "", "type": type, **own, **self._value(cut)}


def through_lhotse(cut: Manifest, field: str, linker: Linker, shape: tuple[int, ...], rate: int = 0) -> Link:
    """`shape` is what it will load with, time first. Only audio has a `rate`."""
    stripping = _Stripping(field, linker, [])
    text = json.dumps(stripping.cut(cut), separators=(",", ":"))
    return ThroughLhotse(text, field, tuple(stripping.parts), shape[0], shape[1:], rate)
