"""streambatch check"""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from streambatch.cli.common import storage_of
from streambatch.convert.jobs import run_jobs
from streambatch.errors import ExampleError, ShardError
from streambatch.fields.infer import infer_fields
from streambatch.index.catalog import Progress
from streambatch.index.cells import whole_values
from streambatch.index.corpus import Found, complaint, found_keys
from streambatch.index.shard_index import open_index
from streambatch.shards.files import File
from streambatch.shards.locations import find_shards
from streambatch.shards.storage import Storage


def check_part(storage: Storage, work: tuple[File, int, int]) -> tuple[int, list[dict[str, Any]]]:
    """Decodes one of several equal parts of a shard. Gives its number of examples, and the problems."""
    (file, part, parts), problems, rows = work, list[dict[str, Any]](), np.zeros(0, np.int64)
    try:
        fields = infer_fields([open_index(file, storage).base])
        indexed = open_index(file, storage, fields.values())
        rows = np.array_split(np.arange(len(indexed)), parts)[part]
        keys = found_keys(indexed, None, rows, rows) if len(rows) else []
        for name, field in fields.items() if len(rows) else ():
            for at, value in enumerate(whole_values(Found(indexed, field, np.arange(len(rows)), rows))):
                why = (
                    str(value)
                    if isinstance(value, ExampleError)
                    else complaint(indexed, field, int(rows[at]))
                    if value is None
                    else None
                )
                if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value).any():
                    why = "it holds NaN. Compute it again."
                if why:
                    problems.append({"shard": file.name, "key": keys[at], "field": name, "problem": why})
    except ShardError as error:
        problems += [{"shard": file.name, "key": None, "field": None, "problem": str(error)}][
            : not part or len(rows) > 0
        ]
    return len(rows), problems


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    storage = storage_of(arguments)
    files = find_shards(arguments.shards, storage)
    share = -(-(arguments.jobs or os.cpu_count() or 1) // len(files))  # Few large shards still keep every core busy.
    work = [
        (file, part, parts)
        for file in files
        for parts in [min(share, file.size // (16 << 20) + 1)]
        for part in range(parts)
    ]
    results = list(
        Progress(
            run_jobs(partial(check_part, storage), work, jobs=arguments.jobs),
            "Checking",
            len(work),
            delay=1,
            leave=False,
        )
    )
    return {
        "shards": len(files),
        "examples": sum(count for count, _ in results),
        "problems": [one for _, found in results for one in found],
    }


def show(result: dict[str, Any]) -> Iterator[str]:
    for one in result["problems"]:
        yield (
            one["problem"]
            if one["key"] is None
            else f"{one['shard']}: example {one['key']!r}, field {one['field']!r}: {one['problem']}"
        )
    found = f"{len(result['problems']):,} problem(s)" if result["problems"] else "all are sound"
    yield f"Checked {result['examples']:,} examples in {result['shards']:,} shard(s): {found}."
