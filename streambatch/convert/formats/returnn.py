"""RETURNN's HDF datasets and OggZip archives."""

import ast
import functools
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.convert.archives import zip_members
from streambatch.convert.entry import Broken, Context, Entry, Later, each, local, stem
from streambatch.errors import ExampleError, ShardError, need
from streambatch.formats.shard import parse_text, suffix_kind

RANK = 15


def detect(paths: Sequence[Path]) -> bool:
    return paths[0].is_file() and local(paths[0]).blob().read(0, 4) in (b"\x89HDF", b"PK\x03\x04")


@functools.lru_cache(32)
def _dataset(path: str, version: str, name: str, process: int) -> Any:  # noqa: ARG001 (HDF5 handles do not survive a fork)
    return need("h5py", "returnn").File(path, "r", locking=False)[name]


def _frames(path: str, version: str, name: str, start: int, count: int) -> Any:
    frames = _dataset(path, version, name, os.getpid())[start : start + count]
    if len(frames) < count:
        raise ExampleError(f"{name} ends before the lengths in seqLengths do. Write the file again.")
    return frames


def _hdf(path: Path) -> Iterator[Entry]:
    version = local(path).version
    try:
        with need("h5py", "returnn").File(path, "r", locking=False) as file:
            targets = sorted(file.get("targets/data", ()))
            # seqLengths has a column for the inputs, then one for each target in name order.
            streams = [("features", "inputs"), *((name, f"targets/data/{name}") for name in targets)]
            lengths, tags = file["seqLengths"][:].astype(np.int64), file["seqTags"][:]
            lengths = lengths.reshape(len(lengths), -1)
            held = [
                (at, name, inner, file[inner].nbytes // max(len(file[inner]), 1))
                for at, (name, inner) in enumerate(streams)
                if inner in file
            ]
    except (OSError, KeyError) as error:
        raise ShardError(
            f"{path} is damaged or no RETURNN HDF dataset ({error}). Write it again with hdf_dump."
        ) from error
    starts = np.cumsum(lengths, axis=0) - lengths
    for number, tag in enumerate(tags):
        spans = zip(starts[number].tolist(), lengths[number].tolist(), strict=True)
        values = {
            name: Later(_frames, (str(path), version, inner, start, count), count * size)
            for (at, name, inner, size), (start, count) in zip(held, list(spans)[held[0][0] :], strict=False)
        }
        yield Entry(tag.decode() if isinstance(tag, bytes) else str(tag), f"{path}: sequence {number}", values)


def _oggzip(path: Path) -> Iterator[Entry]:
    try:
        held = zip_members(str(path))
        listings = [
            name
            for name in held
            if "/" not in name and name.endswith(".txt") and held[name].load().lstrip().startswith(b"[")
        ]
        # The index is a Python literal, which literal_eval reads without running anything.
        rows = ast.literal_eval(parse_text(held[listings[0]].load())) if listings else None
    except (zipfile.BadZipFile, ExampleError, ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise ShardError(
            f"{path} is damaged, or its index is no plain Python list ({error}). Write it again."
        ) from error
    if rows is None:  # A plain zip of clips or arrays, as fairseq makes.
        for name, value in sorted(held.items()):
            if suffix_kind(name) in ("audio", "array") and not stem(name).startswith("."):
                yield Entry(
                    stem(name),
                    f"{path}: {name}",
                    {"audio" if suffix_kind(name) == "audio" else "features": value},
                    os.path.splitext(name)[0],
                )
        return
    for number, row in enumerate(rows):
        name = f"{listings[0][:-4]}/{row.get('file')}"
        audio = (
            {"audio": held.get(name) or Broken(f"{path} has no member {name!r}. Write it again.")}
            if "file" in row
            else {}
        )
        rest = {own: value for own, value in row.items() if own not in ("file", "seq_name", "speaker_name")}
        yield Entry(
            row.get("seq_name") or row.get("file") or str(number),
            f"{path}: entry {number + 1}",
            {**audio, **rest, "speaker": row.get("speaker_name")},
        )


def _read(path: Path, context: Context) -> Iterator[Entry]:  # noqa: ARG001
    return (_hdf if local(path).blob().read(0, 4) == b"\x89HDF" else _oggzip)(path.absolute())


read = each(_read)
