"""The file format of indexes and of the cache: named sections, each with columns and JSON data."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from streambatch.formats.arrow import arrow
from streambatch.storage.settings import replacing

INDEX_VERSION = 2  # Every earlier one stays readable.
CHECKSUM_BYTES = 8

_MAPPED_BYTES = 512 << 10
_HEAD = b"streambatch"
_ARROW_FAULTS = (pa.ArrowException, OSError, StopIteration, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True, eq=False)
class Section:
    columns: Mapping[str, Any]  # NumPy or Arrow arrays.
    meta: dict[str, Any] = field(default_factory=dict)


class Sections(NamedTuple):
    """What one file holds. A section may have several names."""

    named: dict[str, Section]
    meta: dict[str, Any]


def pack(sections: Sections) -> Iterator[Any]:
    """One Arrow IPC stream with a single row, in which each column is a list, and then its checksum."""
    first_names: dict[Section, str] = {}
    for name, section in sections.named.items():
        first_names.setdefault(section, name)
    described = []
    titles = []
    lists = []
    for section, name in first_names.items():
        for column, values in section.columns.items():
            described.append([name, column, values.dtype.str if isinstance(values, np.ndarray) else None])
            titles.append(f"{name}/{column}")
            lists.append(pa.LargeListArray.from_arrays(arrow(np.array([0, len(values)])), arrow(values)))
    head = {
        "version": INDEX_VERSION,
        **sections.meta,
        "names": {name: first_names[section] for name, section in sections.named.items()},
        "columns": described,
        "parts": {name: section.meta for section, name in first_names.items()},
    }
    batch = pa.RecordBatch.from_arrays(lists, titles, metadata={_HEAD: json.dumps(head)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    data = sink.getvalue()
    yield data
    yield xxhash.xxh3_64_digest(data)


def _unpacked(view: memoryview) -> Sections:
    batch = pa.ipc.open_stream(pa.py_buffer(view)).read_next_batch()
    meta = json.loads(batch.schema.metadata[_HEAD])
    if meta["version"] not in range(1, INDEX_VERSION + 1):
        raise ValueError(f"it has format version {meta['version']}, which needs a newer streambatch")
    batch.validate()
    columns: dict[str, dict[str, Any]] = {name: {} for name in meta["parts"]}
    for (name, column, dtype), listed in zip(meta.pop("columns"), batch.columns, strict=True):
        values = listed.values
        if dtype:
            values = np.frombuffer(values.buffers()[1] or b"", dtype, len(values))
        columns[name][column] = values
    distinct = {name: Section(columns[name], about) for name, about in meta.pop("parts").items()}
    named = {name: distinct[first] for name, first in meta.pop("names").items()}
    return Sections(named, meta)


def unpack(data: Any) -> Sections:
    """What `pack` wrote. Raises ValueError with the reason if it cannot be trusted."""
    view = memoryview(data).cast("B") if len(data) else memoryview(b"")
    body = view[:-CHECKSUM_BYTES]
    if xxhash.xxh3_64_digest(body) != view[-CHECKSUM_BYTES:]:
        raise ValueError("its checksum is wrong")
    try:
        return _unpacked(body)
    except _ARROW_FAULTS as error:
        raise ValueError(f"it is not laid out as an index: {error!r}") from None


def contents(path: Path) -> Any:
    """A file's bytes. Large ones are mapped, so all processes share them; they are only ever replaced, never cut."""
    if path.stat().st_size < _MAPPED_BYTES:
        return path.read_bytes()
    with pa.memory_map(str(path)) as mapped:  # Python's own mmap would hold a descriptor for as long as it lives.
        return mapped.read_buffer()


def read_cached(path: Path) -> Sections | None:
    """A file of the cache. None if it is missing or damaged, so that it is made again."""
    with contextlib.suppress(OSError, ValueError):
        return unpack(contents(path))
    return None


def write_sections(path: Path, sections: Sections) -> None:
    with replacing(path) as out:
        out.writelines(pack(sections))
