"""RETURNN's HDF datasets and OggZip archives."""

import ast
import functools
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streambatch.convert.pending import Computed, load
from streambatch.errors import ExampleError, ShardError, need
from streambatch.formats.kinds import suffix_kind
from streambatch.formats.small import parse_text
from streambatch.manifests.archives import zip_members
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.paths import head, local, stem, without_suffix

RANK = 15

_HDF = b"\x89HDF"
_ZIP = b"PK\x03\x04"
_FIELD_OF_KIND = {"audio": "audio", "array": "features"}


def detect(paths: Sequence[Path]) -> bool:
    return paths[0].is_file() and head(paths[0], 4) in (_HDF, _ZIP)


class _Stream(NamedTuple):
    """The frames of one field for all sequences of an HDF file, end to end."""

    field: str
    dataset: str
    column: int  # In seqLengths.
    frame_bytes: int


def _open_hdf(path: str | Path) -> Any:
    return need("h5py", "returnn").File(path, "r", locking=False)


@functools.lru_cache(32)
def _dataset(path: str, version: str, name: str, process: int) -> Any:  # noqa: ARG001 (HDF5 handles do not survive a fork)
    return _open_hdf(path)[name]


def _frames(path: str, version: str, name: str, start: int, count: int) -> Any:
    frames = _dataset(path, version, name, os.getpid())[start : start + count]
    if len(frames) < count:
        raise ExampleError(f"{name} ends before the lengths in seqLengths do. Write the file again.")
    return frames


def _streams(file: Any) -> list[_Stream]:
    # seqLengths has a column for the inputs, then one for each target in name order.
    datasets = [("features", "inputs")]
    datasets += [(target, f"targets/data/{target}") for target in sorted(file.get("targets/data", ()))]
    streams = []
    for column, (field, name) in enumerate(datasets):
        if name in file:
            frame_bytes = file[name].nbytes // max(len(file[name]), 1)
            streams.append(_Stream(field, name, column, frame_bytes))
    if not streams:
        raise KeyError("inputs")
    return streams


def _hdf_entries(path: Path) -> Iterator[Entry]:
    version = local(path).version
    try:
        with _open_hdf(path) as file:
            lengths = file["seqLengths"][:].astype(np.int64)
            tags = file["seqTags"][:]
            streams = _streams(file)
    except (OSError, KeyError) as error:
        raise ShardError(
            f"{path} is damaged or no RETURNN HDF dataset ({error}). Write it again with hdf_dump."
        ) from error
    lengths = lengths.reshape(len(lengths), -1)
    starts = np.cumsum(lengths, axis=0) - lengths
    streams = [stream for stream in streams if stream.column < lengths.shape[1]]
    for number, tag in enumerate(tags):
        values = {}
        for stream in streams:
            start = int(starts[number, stream.column])
            count = int(lengths[number, stream.column])
            arguments = (str(path), version, stream.dataset, start, count)
            values[stream.field] = Computed(_frames, arguments, count * stream.frame_bytes, source=str(path))
        key = tag.decode() if isinstance(tag, bytes) else str(tag)
        yield Entry(key, f"{path}: sequence {number}", values)


class _Listing(NamedTuple):
    """The index of an OggZip."""

    folder: str  # Of the clips, in the zip.
    rows: list[dict[str, Any]]


def _listing(members: Mapping[str, Computed]) -> _Listing | None:
    for name, member in members.items():
        if "/" in name or not name.endswith(".txt"):
            continue
        data = load(member)
        if data.lstrip().startswith(b"["):
            # The index is a Python literal, which literal_eval reads without running anything.
            return _Listing(name.removesuffix(".txt"), ast.literal_eval(parse_text(data)))
    return None


def _listed_entries(path: Path, members: Mapping[str, Computed], listing: _Listing) -> Iterator[Entry]:
    for number, row in enumerate(listing.rows):
        values: dict[str, Any] = {}
        if "file" in row:
            name = f"{listing.folder}/{row['file']}"
            values["audio"] = members.get(name) or ExampleError(f"{path} has no member {name!r}. Write it again.")
        values |= {name: value for name, value in row.items() if name not in ("file", "seq_name", "speaker_name")}
        values["speaker"] = row.get("speaker_name")
        key = row.get("seq_name") or row.get("file") or str(number)
        yield Entry(key, f"{path}: entry {number + 1}", values)


def _unlisted_entries(path: Path, members: Mapping[str, Computed]) -> Iterator[Entry]:
    """A plain zip of clips or arrays, as fairseq makes."""
    for name in sorted(members):
        field = _FIELD_OF_KIND.get(suffix_kind(name))
        if field and not stem(name).startswith("."):
            yield Entry(stem(name), f"{path}: {name}", {field: members[name]}, longer_key=without_suffix(name))


def _zip_entries(path: Path) -> Iterator[Entry]:
    try:
        members = zip_members(str(path))
        listing = _listing(members)
    except (zipfile.BadZipFile, ExampleError, ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise ShardError(
            f"{path} is damaged, or its index is no plain Python list ({error}). Write it again."
        ) from error
    if listing is None:
        return _unlisted_entries(path, members)
    return _listed_entries(path, members, listing)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:  # noqa: ARG001
    for path in paths:
        if head(path, 4) == _HDF:
            yield from _hdf_entries(path.absolute())
        else:
            yield from _zip_entries(path.absolute())
