"""streambatch index"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from streambatch.cli.common import found_of, storage_of
from streambatch.convert.destination import upload
from streambatch.convert.jobs import run_jobs
from streambatch.corpus.beside import Beside, indexed_rule, write_beside
from streambatch.corpus.cache import forget
from streambatch.corpus.indexfile import IndexFile
from streambatch.corpus.indexing import open_index, write_index
from streambatch.corpus.naming import naming_of
from streambatch.corpus.parts import PART_RULE
from streambatch.corpus.sections import INDEX_VERSION
from streambatch.fields.infer import infer_fields
from streambatch.formats.locations import index_location
from streambatch.formats.member_names import NameRule
from streambatch.storage.files import File
from streambatch.storage.progress import Progress
from streambatch.storage.settings import Storage


class Written(NamedTuple):
    """What one shard adds to the result."""

    written: bool
    examples: int
    unreadable: int


def _counted(index: IndexFile, *, written: bool) -> Written:
    unreadable = {row for refs in index.all_refs() for row in refs.errors}
    return Written(written, len(index.listing), len(unreadable))


def index_shard(storage: Storage, rule: NameRule, force: bool, file: File) -> Written:
    """Writes an index, unless there is one that needs no further check on any machine."""
    beside = None if force else Beside.of(file, storage)
    sound = None
    if beside:
        beside.verify(rule, storage)
        if beside.version == INDEX_VERSION and beside.serves(rule, storage):
            sound = beside
        rule = beside.rule_under(rule)
    elif force and rule.dots == "auto":
        rule = indexed_rule(file, storage) or rule
    if sound and (sound.is_untouched or sound.shard.sealed):
        return _counted(sound.index, written=False)
    location = index_location(file.location)
    with tempfile.TemporaryDirectory() as folder, storage.lock("beside", location):
        path = Path(folder, "index") if file.remote else Path(location)
        if sound:  # Only the time or ETag is new.
            index = sound.index
            write_beside(file, storage, index, path)
        else:
            index = write_index(file, storage, rule, path)
        if file.remote:
            upload(path, location, storage)
    return _counted(index, written=True)


def index_part(storage: Storage, file: File) -> Written:
    """A manifest's indexes lie in the cache."""
    fields = list(infer_fields([open_index(file, storage, PART_RULE).shard.listing]).values())
    index = open_index(file, storage, PART_RULE, fields)
    return Written(False, len(index), len({row for refs in index.refs.values() for row in refs.errors}))


def _jobs(arguments: argparse.Namespace) -> tuple[Callable[[File], Written], Sequence[File]]:
    storage = storage_of(arguments)
    found = found_of(arguments)
    if found.is_in_place:
        if arguments.force:
            found.forget()
        return partial(index_part, storage), found.open().files
    files = found.shard_files(one_split=False)
    if arguments.force:
        forget(files, storage)
    rule = naming_of(files, storage, arguments.dots, keep_splits=not arguments.force).rule
    return partial(index_shard, storage, rule, arguments.force), files


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    job, files = _jobs(arguments)
    results = run_jobs(job, files, jobs=arguments.jobs, ray=arguments.ray)
    counts = list(Progress(results, "Indexing", len(files), unit="shard", delay=1, leave=False))
    return {
        "shards": len(files),
        "written": sum(count.written for count in counts),
        "examples": sum(count.examples for count in counts),
        "unreadable": sum(count.unreadable for count in counts),
    }


def show(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Indexed {result['examples']:,} examples in {result['shards']:,} shard(s); wrote {result['written']:,} index "
        "file(s)."
    )
    if result["unreadable"]:
        yield f"{result['unreadable']:,} example(s) are unreadable. `streambatch check` lists them."
