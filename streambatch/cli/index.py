"""streambatch index"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from streambatch.cli.common import storage_of
from streambatch.convert.destination import upload
from streambatch.convert.jobs import run_jobs
from streambatch.index.catalog import Progress
from streambatch.index.shard_index import read_beside, write_index
from streambatch.shards.files import File
from streambatch.shards.locations import find_shards, index_location
from streambatch.shards.storage import Storage


def index_shard(storage: Storage, force: bool, file: File) -> tuple[bool, int, int]:
    """Whether an index was written, and the shard's examples and unreadable ones."""
    parts, location = {} if force else read_beside(file, storage, verify=True), index_location(file.location)
    written = not parts
    if written:
        with tempfile.TemporaryDirectory() as folder, storage.lock("beside", location):
            path = Path(folder, "index") if file.remote else Path(location)
            parts = write_index(file, storage, path).parts
            if file.remote:
                upload(path, location, storage)
    return (
        written,
        len(parts["base"]["key"]),
        len({row for part in parts.values() for row in part.meta.get("errors", ())}),
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    storage = storage_of(arguments)
    files = find_shards(arguments.shards, storage)
    results = run_jobs(partial(index_shard, storage, arguments.force), files, jobs=arguments.jobs, ray=arguments.ray)
    written, examples, bad = map(
        sum, zip(*Progress(results, "Indexing", len(files), unit="shard", delay=1, leave=False), strict=True)
    )
    return {"shards": len(files), "written": written, "examples": examples, "unreadable": bad}


def show(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Indexed {result['examples']:,} examples in {result['shards']:,} shard(s); wrote {result['written']:,} index "
        "file(s)."
    )
    if result["unreadable"]:
        yield f"{result['unreadable']:,} example(s) are unreadable. `streambatch check` lists them."
