"""Links to what Lhotse's `load_audio`, `load_features` and `load_custom` give for a cut.

Each function raises ExampleError if the value is known to be bad.
"""

from dataclasses import replace

from streambatch.errors import ExampleError
from streambatch.manifests.lhotse.cuts import (
    ROUNDING,
    Manifest,
    Track,
    channel_set,
    channels_of,
    custom_cut,
    custom_of,
    duration_of,
    feature_frames,
    is_array,
    is_mixed,
    is_padding,
    is_recording,
    sounding,
)
from streambatch.manifests.lhotse.linker import Linker
from streambatch.manifests.lhotse.mixing import through_lhotse
from streambatch.manifests.links.base import Link
from streambatch.manifests.links.cuts import Cut
from streambatch.manifests.links.lhotse import Excerpt, half_up

_ROUNDED_DIGITS = 4  # A duration with more of them counts samples exactly.


def _picked(source: Manifest, wanted: set[int], linker: Linker) -> Link:
    whole = linker.source(source)
    picks = tuple(number for number, channel in enumerate(source["channels"]) if channel in wanted)
    if len(picks) == len(source["channels"]):
        return whole
    if isinstance(whole, Cut) and whole.channels is None:
        return replace(whole, channels=picks)
    return Cut(whole, channels=picks)


def _excerpt(cut: Manifest, linker: Linker) -> Link:
    """A cut's channels are a set, and come in the order of the recording's sources."""
    recording = cut["recording"]
    wanted = channel_set(cut["channel"])
    held = {channel for source in recording["sources"] for channel in source["channels"]}
    if not wanted or not wanted <= held:
        raise ExampleError(f"it takes the channels {sorted(wanted)}, but its recording has {sorted(held)}. Correct it.")
    sources = [_picked(source, wanted, linker) for source in recording["sources"] if wanted & set(source["channels"])]
    rate = int(recording["sampling_rate"])
    duration = cut["duration"]
    slack = int(ROUNDING * rate) if round(duration, _ROUNDED_DIGITS) == duration else 0
    # A Shar keeps the id, but only the cut's part of the recording.
    is_whole = all(source["type"] in ("file", "command") for source in recording["sources"])
    name = str(recording["id"]) if is_whole else ""
    return Excerpt(tuple(sources), half_up(cut["start"] * rate), half_up(duration * rate), rate, slack, name)


def _channel_count(cuts: list[Manifest]) -> int:
    return max((len(channel_set(cut["channel"])) for cut in cuts), default=1)


def audio_of(cut: Manifest, linker: Linker) -> Link:
    if not is_mixed(cut) and not is_padding(cut) and not cut["recording"].get("transforms"):
        return _excerpt(cut, linker)
    heard = [track.cut for track in sounding(cut)]
    rate = int((heard[0]["recording"] if heard else cut)["sampling_rate"])
    shape = (half_up(duration_of(cut) * rate), _channel_count(heard))
    return through_lhotse(cut, "recording", linker, shape, rate)


def features_of(cut: Manifest, linker: Linker) -> Link:
    if is_padding(cut):
        return through_lhotse(cut, "features", linker, (cut["num_frames"], cut["num_features"]))
    if not is_mixed(cut):
        return linker.features(cut)
    frames = feature_frames(duration_of(cut), sounding(cut)[0].cut["features"])
    return through_lhotse(cut, "features", linker, (frames,))


def _mixed_recording(cut: Manifest, name: str, holders: list[Track], linker: Linker) -> Link:
    recording = custom_of(holders[0].cut)[name]
    rate = int(recording["sampling_rate"])
    seconds = duration_of(cut)
    channels = _channel_count([custom_cut(track.cut, name) for track in holders])
    if len(holders) == 1:  # Lhotse then pads all of the recording, whatever part the track takes.
        seconds = max(seconds, holders[0].offset + recording["duration"])
        channels = len(channels_of(recording))
    return through_lhotse(cut, name, linker, (half_up(seconds * rate), channels), rate)


def custom_payload(cut: Manifest, name: str, holders: list[Track], linker: Linker) -> Link:
    """`holders` are the tracks that have it. Only a recording may be in several."""
    value = custom_of(holders[0].cut)[name]
    if is_array(value):
        return linker.array(value)
    if is_mixed(cut) and is_recording(value):
        return _mixed_recording(cut, name, holders, linker)
    if is_mixed(cut):
        return through_lhotse(cut, name, linker, (half_up(duration_of(cut) / value["frame_shift"]),))
    if is_recording(value):
        return audio_of(custom_cut(cut, name), linker)
    return linker.temporal(value, cut)
