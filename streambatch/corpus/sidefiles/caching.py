"""Turns side files into Parquet shards, once on each machine."""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash

from streambatch.corpus.cache import cached_name
from streambatch.corpus.shards import StoredShards
from streambatch.corpus.sidefiles.kinds import side_entries
from streambatch.corpus.sidefiles.recordings import for_all_examples
from streambatch.corpus.sidefiles.request import Request, Spelling
from streambatch.corpus.sidefiles.timed import TIMED
from streambatch.errors import OptionError, ShardError
from streambatch.formats.dicts import value_bytes
from streambatch.formats.kinds import MEDIA_KINDS, suffix_kind
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.parquet.writer import write_parquet
from streambatch.formats.shard import OwnFile
from streambatch.formats.writing import Keyed, Notes, column_values
from streambatch.manifests.entry import Entry
from streambatch.manifests.schema import Schema, SchemaLearner
from streambatch.manifests.spool import Spool
from streambatch.manifests.tables.cells import names_clip
from streambatch.storage.files import LocalFile
from streambatch.storage.settings import Storage, replacing

log = logging.getLogger("streambatch")

_VERSION = 2  # Raise it when a side file comes to be read otherwise.
_PART_BYTES = 128 << 20  # Of the values in memory.
_ABOUT = "about.json"  # It is written last.


class _SideFile(OwnFile):
    format = ParquetShard


@dataclass(frozen=True, kw_only=True)
class _About:
    parts: int
    has_key: bool
    notices: list[str]


def _with_keys(kind: str, request: Request) -> Iterator[Entry]:
    """A key that is a clip's path may stand for its name."""
    entries = side_entries(kind, request)
    first = next(entries, None)
    if first is None:
        return
    spell: Spelling = str
    if names_clip(first.key):
        spell = request.main.spelling_of(entry.key for entry in side_entries(kind, request))
    yield first._replace(key=spell(first.key))
    yield from (entry._replace(key=spell(entry.key)) for entry in entries)


def _mark(entry: Entry) -> int:
    values = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in entry.values.items()}
    return xxhash.xxh3_64_intdigest(json.dumps(values, sort_keys=True).encode())


def _distinct(kind: str, request: Request) -> Iterator[Entry]:
    """A distributed sampler pads with examples that another rank has too, so a row may come again as it was."""
    marks: dict[str, int] = {}
    for entry in _with_keys(kind, request):
        mark = _mark(entry)
        if entry.key not in marks:
            marks[entry.key] = mark
            yield entry
        elif marks[entry.key] != mark:
            first = next(other for other in _with_keys(kind, request) if other.key == entry.key)
            raise OptionError(
                f"{entry.where}: the key {entry.key!r} comes twice, and has other values at {first.where}, so the "
                "join is ambiguous. Keep one of them, or name a column of distinct keys with key=."
            )


def _written_name(name: str) -> str:
    """The writer takes a name such as `wav` for a suffix, and calls the column after what comes before a suffix."""
    return f"{name}.txt" if suffix_kind(name) in MEDIA_KINDS else name


def _notes(schema: Schema) -> Notes:
    """By the names of the columns. Those that a corpus is served under need only suit tar too."""
    names = {served: next(iter(column_values({_written_name(name): None}))) for name, served in schema.names.items()}
    types = {names[name]: kind for name, kind in schema.notes.types.items()}
    arrays = {names[name]: empty for name, empty in schema.notes.arrays.items()}
    return Notes(types=types, arrays=arrays)


def _parts(spool: Spool, schema: Schema) -> Iterator[list[Keyed]]:
    part: list[Keyed] = []
    size = 0
    for _, entry in spool:
        typed = schema.values(entry.values)
        values = {_written_name(name): typed.get(schema.names[name]) for name in entry.values}
        part.append((entry.key, values))
        size += sum(map(value_bytes, typed.values()))
        if size > _PART_BYTES:
            yield part
            part = []
            size = 0
    if part:
        yield part


def _folder(kind: str, request: Request, storage: Storage, main: str | None) -> Path:
    files = [file.identity for file in request.files]
    return storage.path("joins", cached_name([_VERSION, kind, files, request.name, request.key, request.intake, main]))


def _write(kind: str, request: Request, storage: Storage, main: str) -> Path:
    entries = _distinct(kind, request)
    if kind in TIMED:
        entries = for_all_examples(entries, request.name or TIMED[kind].field, request)
    learner = SchemaLearner()
    with Spool(map(learner.learn, entries)) as spool:
        if not spool.count:
            raise ShardError(f"{request.title} has no rows to join. Check that it was written to the end.")
        folder = _folder(kind, request, storage, main if request.needs_main else None)
        folder.mkdir(exist_ok=True)
        schema = learner.schema({})
        notes = _notes(schema)
        count = 0
        for part in _parts(spool, schema):
            with replacing(folder / f"{count}.parquet") as out:
                write_parquet(out, part, notes)
            count += 1
    about = _About(parts=count, has_key=request.has_key, notices=request.report.notices)
    with replacing(folder / _ABOUT) as out:
        out.write(json.dumps(asdict(about)).encode())
    return folder


class SideShards(StoredShards):
    def __init__(self, kind: str, request: Request, storage: Storage, main: str) -> None:
        """`main` is the identity of the source that is joined to."""
        folders = [_folder(kind, request, storage, own) for own in (None, main)]
        with storage.lock("join", folders[0].name):
            made = (folder for folder in folders if (folder / _ABOUT).exists())
            folder = next(made, None) or _write(kind, request, storage, main)
        about = _About(**json.loads((folder / _ABOUT).read_bytes()))
        parts = (LocalFile.at(str(folder / f"{number}.parquet")) for number in range(about.parts))
        super().__init__([_SideFile(part, request.title) for part in parts], storage)
        self.name = request.title
        self.format = kind
        self.has_key = about.has_key
        for notice in about.notices:
            log.warning("%s", notice)
