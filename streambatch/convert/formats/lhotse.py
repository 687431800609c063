"""Lhotse cuts, recordings with supervisions, and Shar. Plain cuts need no Lhotse; it is loaded for the others."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.convert.archives import tar_members
from streambatch.convert.decoders import piped
from streambatch.convert.entry import Broken, Context, Cut, Entry, FileBytes, Later, Pending, local, name_of, named_in
from streambatch.convert.spool import Lookup
from streambatch.errors import OptionError, ShardError, need
from streambatch.formats.memory import plain_value
from streambatch.formats.textfiles import json_rows
from streambatch.formats.waves import Wave

RANK = 30

Manifest = dict[str, Any]

_PLAIN_STORAGE = ("numpy_files", "numpy_hdf5", "lilcom_files", "lilcom_chunky", "lilcom_hdf5", "chunked_lilcom_hdf5")


def _kind(path: Path) -> str | None:
    if not name_of(path).endswith((".json", ".jsonl")) or not path.is_file():
        return None
    first = next(json_rows(local(path)), ("", {}))[1]
    if str(first.get("type", "")).endswith("Cut"):
        return "cuts"
    return (
        "recordings"
        if "sources" in first and "sampling_rate" in first
        else "supervisions"
        if {"recording_id", "start"} <= first.keys()
        else None
    )


def _manifests(paths: Sequence[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in paths:
        inside = named_in(path, ".*(cuts|recordings|supervisions).*") if path.is_dir() else [path]
        for own in inside:
            if kind := _kind(own):
                found.setdefault(kind, []).append(own)
    return found


def detect(paths: Sequence[Path]) -> bool:
    return bool(_manifests(paths[:1]))


def _unsafe(manifest: Any, path: Path, context: Context) -> Pending | None:
    """Makes the paths in a manifest absolute. Gives a Broken if one is missing, or if Lhotse would run or fetch it."""
    if isinstance(manifest, dict):
        name = (
            "storage_path"
            if "storage_path" in manifest
            else "source"
            if {"source", "type"} <= manifest.keys()
            else None
        )
        if name and manifest.get("type") != "file" and manifest.get("storage_type") not in _PLAIN_STORAGE:
            return None if context.allow_commands else context.command(str(manifest[name]), path)
        if name:
            wanted = str(manifest[name])
            inner = f"/{manifest['storage_key']}" if manifest.get("storage_type", "").endswith("_files") else ""
            found = context.file(wanted + inner, path)
            if not isinstance(found, FileBytes):
                return found
            manifest[name] = found.path.removesuffix(inner)
        manifest = list(manifest.values())
    return (
        next(filter(None, (_unsafe(inner, path, context) for inner in manifest)), None)
        if isinstance(manifest, list)
        else None
    )


def _through_lhotse(text: str, what: str) -> Any:
    cut = need("lhotse.cut.set", "lhotse").deserialize_cut(json.loads(text))
    if what == "audio":
        samples = cut.load_audio()
        return Wave(samples[0] if len(samples) == 1 else samples.T, cut.sampling_rate)
    return np.asarray(cut.load_features() if what == "features" else cut.load_custom(what))


def _lilcom(stored: Pending) -> Any:
    return need("lilcom", "lhotse").decompress(stored.load()).astype(np.float32)


def _parts(cut: Manifest) -> Iterator[tuple[Manifest, float]]:
    """The plain cuts in a cut, each with its offset."""
    if "tracks" not in cut:
        yield cut, 0
    for track in cut.get("tracks", ()):
        yield from ((inner, offset + track.get("offset", 0)) for inner, offset in _parts(track["cut"]))


def _labels(cut: Manifest) -> dict[str, Any]:
    segments = [
        {
            name: value
            for name, value in {**own, "start": own["start"] + offset}.items()
            if name not in ("recording_id", "channel")
        }
        for part, offset in _parts(cut)
        for own in part.get("supervisions", ())
    ]
    texts, speakers = [own["text"] for own in segments if own.get("text")], {own.get("speaker") for own in segments}
    values = {
        "text": " ".join(texts) if texts else None,
        "speaker": speakers.pop() if len(speakers) == 1 else None,
        "supervisions": segments or None,
    }
    return values | {
        name: plain_value(value) for name, value in (cut.get("custom") or {}).items() if not _is_stored(value)
    }


def _is_stored(value: Any) -> bool:
    return isinstance(value, dict) and bool({"storage_type", "sources", "array"} & value.keys())


def _audio(cut: Manifest, seconds: float, path: Path, context: Context) -> Pending:
    recording, sources = cut.get("recording") or {}, (cut.get("recording") or {}).get("sources", ())
    if len(sources) == 1 and sources[0]["type"] in ("file", "command") and not recording.get("transforms"):
        source = sources[0]
        whole = (
            piped(source["source"], path, context)
            if source["type"] == "command"
            else Cut(context.file(source["source"], path))
        )
        picked = tuple(source["channels"].index(channel) for channel in np.ravel(cut["channel"]).tolist())
        rate = recording["sampling_rate"]
        start = round(cut["start"] * rate)
        if whole.channels is None or len(source["channels"]) == 1:
            return Cut(
                whole.recording, start, start + round(seconds * rate), True, whole.channels or picked, whole.rate
            )
    return _later(cut, "audio", int(seconds * 20_000), path, context)


def _later(cut: Manifest, what: str, size: int, path: Path, context: Context) -> Pending:
    def needed(manifest: Any) -> Any:  # Audio that is gone must not block features, nor the other way round.
        if isinstance(manifest, list):
            return [needed(inner) for inner in manifest]
        unused = {"audio": ("features", "custom"), "features": ("recording", "custom")}.get(
            what, ("features", "recording")
        )
        return (
            {n: needed(v) for n, v in manifest.items() if n not in unused} if isinstance(manifest, dict) else manifest
        )

    own = needed(cut)
    return _unsafe(own, path, context) or Later(_through_lhotse, (json.dumps(own), what), size)


def _shar(cut: Manifest, path: Path) -> dict[str, Any]:
    """Shar keeps each field of cuts.N.jsonl.gz in a tar <field>.N.tar beside it."""
    values = {}
    stored = [name for name in ("recording", "features") if name in cut] + [
        n for n, v in (cut.get("custom") or {}).items() if _is_stored(v)
    ]
    for name in stored:
        tar = path.absolute().with_name(f"{name}.{path.name.split('.')[1]}.tar")
        if tar.exists():  # A field that was not exported is still described in the cut.
            held = tar_members(str(tar))
            suffix = next(
                (s for s in ("flac", "wav", "opus", "mp3", "ogg", "npy", "llc") if f"{cut['id']}.{s}" in held), None
            )
            found = (
                held[f"{cut['id']}.{suffix}"]
                if suffix
                else None
                if f"{cut['id']}.nodata" in held
                else Broken(f"it is not in {tar}. Export the Shar again.")
            )
            values["audio" if name == "recording" else name] = (
                Later(_lilcom, (found,), found.size() * 3) if found and suffix == "llc" else found
            )
    return values


def _cut_entry(where: str, cut: Manifest, path: Path, context: Context) -> Entry:
    parts = [part for part, _ in _parts(cut)]
    seconds = max(part["duration"] + offset for part, offset in _parts(cut))
    values = _shar(cut, path) if re.fullmatch(r"cuts\.\d+\.jsonl(\.gz)?", path.name) else {}
    real = [part for part in parts if part.get("type") != "PaddingCut"]
    features = real[0].get("features") if real else None
    if not values:
        if all(part.get("recording") for part in real):
            values["audio"] = _audio(cut, seconds, path, context)
        if features and all(part.get("features") for part in real):
            values["features"] = _later(
                cut, "features", int(seconds / features["frame_shift"] * features["num_features"] * 4), path, context
            )
        values |= {
            name: _later(cut, name, 1000, path, context)
            for name, value in (cut.get("custom") or {}).items()
            if _is_stored(value) and "sources" not in value
        }
    if features:
        context.rates["features"] = 1 / features["frame_shift"]
    return Entry(cut["id"], where, values | _labels(cut))


def _as_cuts(manifests: dict[str, list[Path]]) -> Iterator[tuple[str, Manifest, Path]]:
    """One cut for each supervision, or if there are none, for each recording."""

    def rows(kind: str) -> Iterator[tuple[str, Manifest, Path]]:
        return ((where, row, path) for path in manifests[kind] for where, row in json_rows(local(path)))

    def cut(about: Manifest, recording: Manifest, segments: list[Manifest]) -> Manifest:
        channels = about.get("channel", [channel for source in recording["sources"] for channel in source["channels"]])
        kind, channel = ("MonoCut", int(np.ravel(channels)[0])) if np.size(channels) == 1 else ("MultiCut", channels)
        return {
            "id": about["id"],
            "start": about.get("start", 0),
            "duration": about["duration"],
            "channel": channel,
            "recording": recording,
            "supervisions": segments,
            "type": kind,
        }

    if "cuts" in manifests:
        yield from rows("cuts")
    elif "supervisions" not in manifests:
        yield from ((where, cut(recording, recording, []), path) for where, recording, path in rows("recordings"))
    else:
        with contextlib.closing(
            Lookup((where, row["id"], json.dumps(row)) for where, row, _ in rows("recordings"))
        ) as recordings:
            for where, segment, _ in rows("supervisions"):
                if (recording := recordings.get(segment["recording_id"])) is None:
                    raise ShardError(
                        f"{where}: the recording {segment['recording_id']!r} is not in {manifests['recordings'][0]}. "
                        "Add it."
                    )
                yield (
                    where,
                    cut({"channel": 0, **segment}, json.loads(recording), [{**segment, "start": 0}]),
                    manifests["recordings"][0],
                )


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    manifests = _manifests(paths)
    for given, other in (("recordings", "supervisions"), ("supervisions", "recordings")):
        if list(manifests) == [given] and all(
            twins := [p.with_name(p.name.replace(given, other)) for p in manifests[given]]
        ):
            manifests |= {other: twins} if all(_kind(twin) == other for twin in twins) else {}
    if "cuts" not in manifests and "recordings" not in manifests:
        raise OptionError(
            f"{paths[0]} holds no cuts or recordings. Give the recordings manifest beside the supervisions."
        )
    for where, cut, path in _as_cuts(manifests):
        try:
            yield _cut_entry(where, cut, path, context)
        except (LookupError, TypeError, ValueError) as error:
            yield Entry(
                str(cut.get("id", where)),
                where,
                {"audio": Broken(f"it is not a whole Lhotse cut ({error!r}). Write the manifest again.")},
            )
