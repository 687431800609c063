"""Where the audio and the arrays of one manifest lie."""

import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from streambatch.errors import ExampleError
from streambatch.formats.records import json_rows
from streambatch.manifests.archives import tar_members
from streambatch.manifests.arks import IN_ARCHIVE
from streambatch.manifests.context import Context
from streambatch.manifests.decoders import piped, plain_decoder
from streambatch.manifests.kaldi.scripts import Script
from streambatch.manifests.lhotse.cuts import ROUNDING, Manifest, feature_frames
from streambatch.manifests.lhotse.pointers import POINTED_ARRAY, POINTED_AUDIO, POINTER, PointedTar
from streambatch.manifests.lhotse.shar import array_member
from streambatch.manifests.links.base import Broken, Link
from streambatch.manifests.links.cuts import Cut
from streambatch.manifests.links.frames import Frames, LhotseHdf, Lilcom
from streambatch.manifests.links.kaldi import KaldiMatrix
from streambatch.manifests.links.lhotse import half_up
from streambatch.manifests.links.stored import Stored
from streambatch.manifests.roots import Root

_HDF_STORAGE = ("numpy_hdf5", "lilcom_hdf5", "chunked_lilcom_hdf5")
_LOCAL_STORAGE = ("numpy_files", "lilcom_files", "lilcom_chunky", "kaldiio", POINTED_ARRAY, *_HDF_STORAGE)
_CHUNK_FRAMES = 500  # Of lilcom_chunky.
_KALDI_FLOAT = "<f4"
_SCANNED_ROWS = 2000
_IN_TAR = ".tar/"


def _tar_in(pointer: Any) -> str:
    return str(pointer).partition("?")[0]


def _array_path(array: Manifest) -> str:
    if array["storage_type"] == POINTED_ARRAY:
        return _tar_in(array.get("storage_key"))
    path = str(array.get("storage_path") or "")
    if str(array["storage_type"]).endswith("_files"):
        return f"{path}/{array.get('storage_key')}" if path else str(array.get("storage_key"))
    inside = IN_ARCHIVE.fullmatch(path) if array["storage_type"] == "kaldiio" else None
    return inside["path"] if inside else path


def _paths_in(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        if "storage_type" in data:
            yield _array_path(data)
        elif data.get("type") == "file":
            path = str(data.get("source"))
            yield path
            if _IN_TAR in path:
                yield f"{path.partition(_IN_TAR)[0]}.tar"
        elif data.get("type") == POINTED_AUDIO:
            yield _tar_in(data.get("source"))
        elif data.get("type") == "command" and (decoding := plain_decoder(str(data.get("source")))):
            yield decoding.path
        data = list(data.values())
    if isinstance(data, list):
        for inner in data:
            yield from _paths_in(inner)


def _unreadable(what: str, type: str, place: str) -> ExampleError:
    if type == "shar":
        return ExampleError(f"its {what} is in the tars of a Shar, which are not beside its cuts. Put them there.")
    if "://" in place:
        return ExampleError(f"its {what} is at {place}, and a manifest's URLs are never fetched. Download it.")
    return ExampleError(f"its {what} is stored as {type!r}, which is never loaded. Store it in local files.")


class Linker:
    """Its methods raise ExampleError for what must not or cannot be loaded."""

    def __init__(self, manifest: Path, context: Context) -> None:
        self._manifest = manifest
        self._context = context
        self._tars: dict[str, dict[str, Stored]] = {}
        self._pointed: dict[str, PointedTar] = {}
        self._scripts: dict[str, dict[str, Link]] = {}

    @functools.cached_property
    def root(self) -> Root:
        rows = itertools.islice(json_rows(self._context.disk.file(self._manifest)), _SCANNED_ROWS)
        return self._context.root_of(self._manifest, (path for _, row in rows for path in _paths_in(row)))

    def path(self, name: str) -> str:
        return name if os.path.isabs(name) else self.root.path(name)

    def _audio_file(self, path: str) -> Stored:
        """Lhotse lets a path go on inside a tar."""
        outer, is_inside, member = path.partition(_IN_TAR)
        tar = f"{outer}.tar"
        if not is_inside or not self._context.disk.is_file(tar):
            return Stored(path)
        if tar not in self._tars:
            self._tars[tar] = tar_members(self._context.disk.file(tar))
        if member not in self._tars[tar]:
            raise ExampleError(f"{member} is not in {tar}. Correct the path.")
        return self._tars[tar][member]

    def _pointed_member(self, text: str) -> tuple[str, Stored]:
        pointer = POINTER.fullmatch(text)
        if pointer is None:
            raise ExampleError(f"{text!r:.200} is no Shar pointer. Write the cuts again from the Shar.")
        tar = self.path(pointer["tar"])
        if tar not in self._pointed:
            if not self._context.disk.is_file(tar):
                raise ExampleError(f"{tar} does not exist. If paths start elsewhere, give --root or root=.")
            self._pointed[tar] = PointedTar(tar, tar_members(self._context.disk.file(tar)))
        return self._pointed[tar].member(pointer)

    def source(self, source: Manifest) -> Link:
        """All the audio of one of a recording's sources."""
        place = source["source"]
        if source.get("video"):
            self._context.report.notice("Of the recordings that have video, only the audio is read.")
        if isinstance(place, Link):  # A Shar has filled it in.
            return place
        if source["type"] == "command":
            printed = piped(place, self.root, self._context)
            if isinstance(printed.recording, Broken):
                raise ExampleError(printed.recording.why)
            return printed.recording if printed == Cut(printed.recording) else printed
        if source["type"] not in ("file", POINTED_AUDIO) or "://" in place:
            raise _unreadable("audio", source["type"], place)
        if source["type"] == POINTED_AUDIO:
            _, member = self._pointed_member(place)
            return replace(member, holds="audio")
        return self._audio_file(self.path(place))

    def _kaldi_matrix(self, path: str, array: Manifest) -> Link:
        if inside := IN_ARCHIVE.fullmatch(array["storage_path"]):
            return KaldiMatrix(path, int(inside["offset"]), inside["ranges"] or "", _KALDI_FLOAT)
        if not path.endswith(".scp") or not self._context.disk.is_file(path):
            return KaldiMatrix(path, dtype=_KALDI_FLOAT)
        if path not in self._scripts:
            script = Script(Path(path), self._context).of_type(_KALDI_FLOAT)
            self._scripts[path] = {key: script.link(line) for _, key, line in script.rows()}
        key = array["storage_key"]
        link = self._scripts[path].get(key) or Broken(f"{key!r} is not in {path}. Add it.")
        if isinstance(link, Broken):
            raise ExampleError(link.why)
        if link.kind != "array":
            raise ExampleError(f"its line in {path} names no matrix. Correct it.")
        return link

    def array(self, array: Manifest) -> Link:
        """All of an array, or of a matrix of features."""
        type = array["storage_type"]
        key = array["storage_key"]
        if isinstance(key, Link):  # A Shar has filled it in.
            return key
        name = _array_path(array)
        if "://" in name or type not in _LOCAL_STORAGE:
            raise _unreadable("array", type, name)
        if type == POINTED_ARRAY:
            return array_member(*self._pointed_member(key))
        path = self.path(name)
        if type == "kaldiio":
            return self._kaldi_matrix(path, array)
        if type in _HDF_STORAGE:
            return LhotseHdf(path, key)
        if type == "lilcom_chunky":
            offset, *sizes = map(int, key.split(","))
            return Lilcom(Stored(path, offset, sum(sizes), "array"), tuple(sizes))
        stored = Stored(path, holds="array")
        return Lilcom(stored) if type == "lilcom_files" else stored

    def features(self, cut: Manifest) -> Link:
        features = cut["features"]
        start = feature_frames(_seconds_into(features, cut), features)
        count = feature_frames(cut["duration"], features)
        return _narrowed(Frames(self.array(features), start, count, repeats_last=True))

    def temporal(self, array: Manifest, cut: Manifest) -> Link:
        start = half_up(_seconds_into(array, cut) / array["frame_shift"])
        count = half_up(cut["duration"] / array["frame_shift"])
        axis = array["temporal_dim"] % len(array["array"]["shape"])
        return _narrowed(Frames(self.array(array["array"]), start, count, axis))


def _seconds_into(array: Manifest, cut: Manifest) -> float:
    seconds = float(cut["start"] - array["start"])
    if seconds < -ROUNDING:
        raise ExampleError(f"it starts at {cut['start']} s, but its array only at {array['start']} s. Correct it.")
    return max(seconds, 0)


def _narrowed(frames: Frames) -> Frames:
    """Without the chunks that it does not need, since each cut of a long recording would list them all."""
    whole = frames.array
    if not isinstance(whole, Lilcom) or frames.axis:
        return frames
    first = frames.start // _CHUNK_FRAMES
    sizes = whole.sizes[first : (frames.start + frames.count) // _CHUNK_FRAMES + 1]
    if not sizes:
        return frames
    stored = replace(whole.stored, offset=whole.stored.offset + sum(whole.sizes[:first]), size=sum(sizes))
    return replace(frames, array=Lilcom(stored, sizes), start=frames.start - first * _CHUNK_FRAMES)
