"""Lhotse cuts, recordings with supervisions, and Shar. Plain cuts need no Lhotse; it is loaded for the others."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from streambatch.arrays import AnyArray, Floats
from streambatch.convert.pending import Computed, Pending, load, size_of
from streambatch.convert.recode import labels_of
from streambatch.errors import ExampleError, OptionError, ShardError, need
from streambatch.formats.dicts import plain_value
from streambatch.formats.refs import Ref
from streambatch.formats.textfiles import json_rows
from streambatch.formats.waves import Wave
from streambatch.manifests.archives import tar_members
from streambatch.manifests.context import Context
from streambatch.manifests.decoders import piped
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.cuts import Cut
from streambatch.manifests.lookup import Lookup
from streambatch.manifests.paths import local, name_of, named_in

RANK = 30

Manifest = dict[str, Any]  # One of Lhotse's JSON objects.
_Kind = Literal["cuts", "recordings", "supervisions"]

_TWIN: dict[_Kind, _Kind] = {"recordings": "supervisions", "supervisions": "recordings"}
_PLAIN_STORAGE = ("numpy_files", "numpy_hdf5", "lilcom_files", "lilcom_chunky", "lilcom_hdf5", "chunked_lilcom_hdf5")
_SHAR_CUTS = re.compile(r"cuts\.(?P<number>\d+)\.jsonl(\.gz)?")
_SHAR_SUFFIXES = ("flac", "wav", "opus", "mp3", "ogg", "npy", "llc")

# Guesses at what a value will take in a shard.
_AUDIO_BYTES_A_SECOND = 20_000
_CUSTOM_BYTES = 1000
_LILCOM_RATIO = 3


class _Row(NamedTuple):
    where: str
    manifest: Manifest
    path: Path  # The file that its relative paths go by.


class _Track(NamedTuple):
    """A plain cut inside a mixed one."""

    cut: Manifest
    offset: float


def _kind(path: Path) -> _Kind | None:
    if not name_of(path).endswith((".json", ".jsonl")) or not path.is_file():
        return None
    _, first = next(json_rows(local(path)), ("", {}))
    if str(first.get("type", "")).endswith("Cut"):
        return "cuts"
    if "sources" in first and "sampling_rate" in first:
        return "recordings"
    if "recording_id" in first and "start" in first:
        return "supervisions"
    return None


def _files(paths: Sequence[Path]) -> dict[_Kind, list[Path]]:
    files: dict[_Kind, list[Path]] = {}
    for path in paths:
        candidates = named_in(path, ".*(cuts|recordings|supervisions).*") if path.is_dir() else [path]
        for candidate in candidates:
            if kind := _kind(candidate):
                files.setdefault(kind, []).append(candidate)
    return files


def _with_twins(files: dict[_Kind, list[Path]]) -> dict[_Kind, list[Path]]:
    """Adds the supervisions that lie beside recordings given alone, or the other way round."""
    for given, other in _TWIN.items():
        if list(files) == [given]:
            twins = [path.with_name(path.name.replace(given, other)) for path in files[given]]
            if all(_kind(twin) == other for twin in twins):
                return {**files, other: twins}
    return files


def detect(paths: Sequence[Path]) -> bool:
    return bool(_files(paths[:1]))


def _path_name(manifest: Manifest) -> str | None:
    """The item of a manifest that says where data lies."""
    if "storage_path" in manifest:
        return "storage_path"
    if "source" in manifest and "type" in manifest:
        return "source"
    return None


def _resolve_paths(data: Any, path: Path, context: Context) -> None:
    """Makes the paths in a manifest absolute. Raises ExampleError if one is missing, or would be run or fetched."""
    if isinstance(data, list):
        for inner in data:
            _resolve_paths(inner, path, context)
    if not isinstance(data, dict):
        return
    if name := _path_name(data):
        wanted = str(data[name])
        if data.get("type") != "file" and data.get("storage_type") not in _PLAIN_STORAGE:
            command = context.command(wanted)
            if isinstance(command, ExampleError):
                raise command
            return
        in_folder = f"/{data['storage_key']}" if data.get("storage_type", "").endswith("_files") else ""
        found = context.find(wanted + in_folder, path)
        if found is None:
            raise context.missing(wanted + in_folder, path)
        data[name] = found.removesuffix(in_folder)
    _resolve_paths(list(data.values()), path, context)


def _without(data: Any, names: Sequence[str]) -> Any:
    """A copy of JSON data that has these names at no depth."""
    if isinstance(data, list):
        return [_without(inner, names) for inner in data]
    if isinstance(data, dict):
        return {name: _without(inner, names) for name, inner in data.items() if name not in names}
    return data


def _load_with_lhotse(text: str, field: str) -> Wave | AnyArray:
    cut = need("lhotse.cut.set", "lhotse").deserialize_cut(json.loads(text))
    if field == "audio":
        samples = cut.load_audio()
        return Wave(samples[0] if len(samples) == 1 else samples.T, cut.sampling_rate)
    if field == "features":
        return np.asarray(cut.load_features())
    return np.asarray(cut.load_custom(field))


def _through_lhotse(row: _Row, field: str, size: int, context: Context) -> Pending:
    # Audio that is gone must not block features, nor the other way round.
    needed = {"audio": "recording", "features": "features"}.get(field, "custom")
    cut = _without(row.manifest, [name for name in ("recording", "features", "custom") if name != needed])
    try:
        _resolve_paths(cut, row.path, context)
    except ExampleError as error:
        return error
    return Computed(_load_with_lhotse, (json.dumps(cut), field), size, source=row.where)


def _tracks(cut: Manifest) -> Iterator[_Track]:
    if "tracks" not in cut:
        yield _Track(cut, 0)
        return
    for track in cut["tracks"]:
        for inner in _tracks(track["cut"]):
            yield _Track(inner.cut, inner.offset + track.get("offset", 0))


def _custom(cut: Manifest) -> Manifest:
    return cut.get("custom") or {}


def _is_stored(value: Any) -> bool:
    """Whether a custom value describes data that lies elsewhere."""
    return isinstance(value, dict) and any(name in value for name in ("storage_type", "sources", "array"))


def _labels(cut: Manifest) -> dict[str, Any]:
    segments = []
    for track in _tracks(cut):
        for supervision in track.cut.get("supervisions", ()):
            segment = {name: value for name, value in supervision.items() if name not in ("recording_id", "channel")}
            segment["start"] += track.offset
            segments.append(segment)
    values = labels_of(segments)
    values["text"] = values["text"] or None
    values["supervisions"] = segments or None
    for name, value in _custom(cut).items():
        if not _is_stored(value):
            values[name] = plain_value(value)
    return values


def _plain_cut(row: _Row, seconds: float, context: Context) -> Cut | None:
    """The audio of a cut that is a part of one file or of one command's output."""
    cut = row.manifest
    recording = cut.get("recording") or {}
    sources = recording.get("sources", ())
    if len(sources) != 1 or sources[0]["type"] not in ("file", "command") or recording.get("transforms"):
        return None
    source = sources[0]
    if source["type"] == "command":
        whole = piped(source["source"], row.path, context)
    else:
        whole = Cut(context.file(source["source"], row.path))
    picked = tuple(source["channels"].index(channel) for channel in np.ravel(cut["channel"]).tolist())
    if whole.channels is not None and len(source["channels"]) != 1:
        return None
    rate = recording["sampling_rate"]
    start = round(cut["start"] * rate)
    end = start + round(seconds * rate)
    return whole._replace(start=start, end=end, in_samples=True, channels=whole.channels or picked)


def _audio(row: _Row, seconds: float, context: Context) -> Pending:
    if cut := _plain_cut(row, seconds, context):
        return cut.pending()
    return _through_lhotse(row, "audio", int(seconds * _AUDIO_BYTES_A_SECOND), context)


def _decompress_lilcom(stored: Ref) -> Floats:
    return np.asarray(need("lilcom", "lhotse").decompress(load(stored)), np.float32)


def _shar_value(tar: Path, cut_id: str) -> Pending | None:
    members = tar_members(str(tar))
    for suffix in _SHAR_SUFFIXES:
        member = members.get(f"{cut_id}.{suffix}")
        if member is not None and suffix == "llc":
            return Computed(_decompress_lilcom, (member,), size_of(member) * _LILCOM_RATIO, source=str(tar))
        if member is not None:
            return member
    if f"{cut_id}.nodata" in members:
        return None
    return ExampleError(f"it is not in {tar}. Export the Shar again.")


def _shar_values(row: _Row) -> dict[str, Pending | None]:
    """Shar keeps each field of cuts.N.jsonl.gz in a tar <field>.N.tar beside it."""
    shar = _SHAR_CUTS.fullmatch(row.path.name)
    if not shar:
        return {}
    cut = row.manifest
    names: list[str] = [name for name in ("recording", "features") if name in cut]
    names += [name for name, value in _custom(cut).items() if _is_stored(value)]
    values = {}
    for name in names:
        tar = row.path.absolute().with_name(f"{name}.{shar['number']}.tar")
        if tar.exists():  # A field that was not exported is still described in the cut.
            values["audio" if name == "recording" else name] = _shar_value(tar, cut["id"])
    return values


def _described_values(row: _Row, sounding: Sequence[Manifest], context: Context) -> dict[str, Pending]:
    """The heavy values of a cut that says itself where they lie."""
    seconds = max(track.cut["duration"] + track.offset for track in _tracks(row.manifest))
    values = {}
    if all(cut.get("recording") for cut in sounding):
        values["audio"] = _audio(row, seconds, context)
    if sounding and all(cut.get("features") for cut in sounding):
        features = sounding[0]["features"]
        frames = seconds / features["frame_shift"]
        values["features"] = _through_lhotse(row, "features", int(frames * features["num_features"] * 4), context)
    for name, value in _custom(row.manifest).items():
        if _is_stored(value) and "sources" not in value:
            values[name] = _through_lhotse(row, name, _CUSTOM_BYTES, context)
    return values


def _entry(row: _Row, context: Context) -> Entry:
    cut = row.manifest
    try:
        sounding = [track.cut for track in _tracks(cut) if track.cut.get("type") != "PaddingCut"]
        heavy = _shar_values(row) or _described_values(row, sounding, context)
        if sounding and sounding[0].get("features"):
            context.rates["features"] = 1 / sounding[0]["features"]["frame_shift"]
        return Entry(cut["id"], row.where, {**heavy, **_labels(cut)})
    except (LookupError, TypeError, ValueError) as error:
        fault = ExampleError(f"it is not a whole Lhotse cut ({error!r}). Write the manifest again.")
        return Entry(str(cut.get("id", row.where)), row.where, {"audio": fault})


def _rows(paths: Sequence[Path]) -> Iterator[_Row]:
    for path in paths:
        for where, manifest in json_rows(local(path)):
            yield _Row(where, manifest, path)


def _cut_of(span: Manifest, channels: Any, recording: Manifest, supervisions: list[Manifest]) -> Manifest:
    """The cut that has the id and the times of `span`."""
    is_mono = np.size(channels) == 1
    return {
        "id": span["id"],
        "start": span.get("start", 0),
        "duration": span["duration"],
        "channel": int(np.ravel(channels)[0]) if is_mono else channels,
        "recording": recording,
        "supervisions": supervisions,
        "type": "MonoCut" if is_mono else "MultiCut",
    }


def _recording_cuts(recordings: Sequence[Path]) -> Iterator[_Row]:
    for where, recording, path in _rows(recordings):
        channels = [channel for source in recording["sources"] for channel in source["channels"]]
        yield _Row(where, _cut_of(recording, channels, recording, []), path)


def _supervision_cuts(recordings: Sequence[Path], supervisions: Sequence[Path]) -> Iterator[_Row]:
    texts = ((row.where, row.manifest["id"], json.dumps(row.manifest)) for row in _rows(recordings))
    with Lookup(texts) as by_id:
        for where, supervision, _ in _rows(supervisions):
            wanted = supervision["recording_id"]
            recording = by_id.get(wanted)
            if recording is None:
                raise ShardError(f"{where}: the recording {wanted!r} is not in {recordings[0]}. Add it.")
            channels = supervision.get("channel", 0)
            cut = _cut_of(supervision, channels, json.loads(recording), [{**supervision, "start": 0}])
            yield _Row(where, cut, recordings[0])


def _cuts(files: Mapping[_Kind, Sequence[Path]]) -> Iterator[_Row]:
    """The cuts that are given, else one for each supervision, else one for each recording."""
    if "cuts" in files:
        return _rows(files["cuts"])
    if "supervisions" in files:
        return _supervision_cuts(files["recordings"], files["supervisions"])
    return _recording_cuts(files["recordings"])


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    files = _with_twins(_files(paths))
    if "cuts" not in files and "recordings" not in files:
        raise OptionError(
            f"{paths[0]} holds no cuts or recordings. Give the recordings manifest beside the supervisions."
        )
    for row in _cuts(files):
        yield _entry(row, context)
