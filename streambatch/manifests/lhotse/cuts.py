"""Lhotse's cuts as JSON: their tracks, times and channels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

Manifest = dict[str, Any]  # One of Lhotse's JSON objects.

CUT_TYPES = ("MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut")
ROUNDING = 1e-3  # Seconds within which Lhotse takes two times for the same.


class Track(NamedTuple):
    """A cut that is not mixed, and where it starts in the one that holds it."""

    cut: Manifest
    offset: float


def is_mixed(cut: Manifest) -> bool:
    return "tracks" in cut


def is_padding(cut: Manifest) -> bool:
    return "feat_value" in cut  # Older versions give a track's cut no type.


def is_recording(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"id", "sources", "sampling_rate"}


def is_array(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"storage_type", "storage_key", "shape"}


def is_temporal(value: Any) -> bool:
    return isinstance(value, dict) and is_array(value.get("array"))


def is_payload(value: Any) -> bool:
    return is_recording(value) or is_array(value) or is_temporal(value)


def custom_of(manifest: Manifest) -> Manifest:
    return manifest.get("custom") or {}


def audible(cut: Manifest) -> Iterator[Track]:
    """A muted track only sets the level of the others, unless all are muted."""
    if not is_mixed(cut):
        yield Track(cut, 0)
        return
    for track in [track for track in cut["tracks"] if not track.get("mute")] or cut["tracks"]:
        for inner in audible(track["cut"]):
            yield Track(inner.cut, inner.offset + track.get("offset", 0))


def sounding(cut: Manifest) -> list[Track]:
    return [track for track in audible(cut) if not is_padding(track.cut)]


def duration_of(cut: Manifest) -> float:
    return float(round(max(track.offset + track.cut["duration"] for track in audible(cut)), 8))


def channel_set(channels: int | list[int]) -> set[int]:
    return set(channels) if isinstance(channels, list) else {channels}


def channels_of(recording: Manifest) -> list[int]:
    held = recording.get("channel_ids")
    return list(held or (channel for source in recording["sources"] for channel in source["channels"]))


def cut_from(recording: Manifest, start: float, duration: float, channels: int | list[int]) -> Manifest:
    return {
        "id": recording["id"],
        "start": start,
        "duration": duration,
        "channel": channels,
        "recording": recording,
    }


def whole_cut(recording: Manifest) -> Manifest:
    return cut_from(recording, 0, recording["duration"], channels_of(recording))


def custom_cut(cut: Manifest, name: str) -> Manifest:
    """The part of a custom recording that goes with a cut."""
    custom = custom_of(cut)
    recording = custom[name]
    channels = custom.get(f"{name}_channel_selector")
    if channels is None:
        channels = channels_of(recording)
    if custom.get(f"{name}_unaligned"):
        return cut_from(recording, 0, recording["duration"], channels)
    return cut_from(recording, cut["start"], cut["duration"], channels)


def frame_shift(features: Manifest) -> float:
    """The oldest manifests leave it to be worked out."""
    return float(features.get("frame_shift") or round(features["duration"] / features["num_frames"], 3))


def feature_frames(seconds: float, features: Manifest) -> int:
    rate = features["sampling_rate"]
    hop = round(frame_shift(features) * rate)
    return int((round(seconds * rate) + hop // 2) // hop)
