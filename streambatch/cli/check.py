"""streambatch check"""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.cli.common import found_of, storage_of
from streambatch.convert.jobs import run_jobs
from streambatch.corpus.beside import Beside
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.indexing import open_index
from streambatch.corpus.naming import naming_of
from streambatch.corpus.parts import PART_RULE
from streambatch.corpus.values import Pick
from streambatch.corpus.whole import whole_values
from streambatch.errors import ExampleError, ShardError
from streambatch.fields.base import Field
from streambatch.fields.infer import infer_fields
from streambatch.formats.member_names import NameRule
from streambatch.storage.cores import usable_cores
from streambatch.storage.files import File
from streambatch.storage.progress import Progress
from streambatch.storage.settings import Storage

_PORTION_BYTES = 16 << 20


class Portion(NamedTuple):
    """One of several equal parts of a shard."""

    file: File
    number: int
    among: int


def _fault(value: Any, pick: Pick, row: int) -> str | None:
    if isinstance(value, ExampleError):
        return str(value)
    if value is None:
        return pick.index.complaint(pick.field, row)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value).any():
        return "it holds NaN. Compute it again."
    return None


def _example_problems(indexed: ShardIndex, fields: dict[str, Field], rows: Ints) -> Iterator[dict[str, Any]]:
    keys = [str(row) if key is None else key for row, key in zip(rows.tolist(), indexed.keys(rows), strict=True)]
    for name, field in fields.items():
        pick = Pick.of(indexed, field, rows)
        for row, key, value in zip(rows.tolist(), keys, whole_values(pick), strict=True):
            if why := _fault(value, pick, row):
                yield {"shard": indexed.shard.file.name, "key": key, "field": name, "problem": why}


def _check_rest(indexed: ShardIndex, storage: Storage, rule: NameRule) -> None:
    """The bytes that reading the values does not touch: headers, columns that the index copied, and all else."""
    file = indexed.shard.file
    indexed.shard.verify_structure()
    beside = Beside.of(file, storage)
    if beside and beside.serves(rule, storage):
        beside.verify_whole()


def check_portion(storage: Storage, rule: NameRule, portion: Portion) -> tuple[int, list[dict[str, Any]]]:
    """Decodes and verifies a portion. Gives its number of examples, and the problems."""
    file = portion.file
    problems: list[dict[str, Any]] = []
    rows = np.zeros(0, np.int64)
    try:
        fields = infer_fields([open_index(file, storage, rule).shard.listing])
        indexed = open_index(file, storage, rule, list(fields.values()))
        rows = np.array_split(np.arange(len(indexed)), portion.among)[portion.number]
        if len(rows):
            problems.extend(_example_problems(indexed, fields, rows))
        if portion.number == 0:
            _check_rest(indexed, storage, rule)
    except ShardError as error:
        if portion.number == 0 or len(rows):  # A shard that does not open is reported once.
            problems.append({"shard": file.name, "key": None, "field": None, "problem": str(error)})
    return len(rows), problems


def _rule(files: list[File], storage: Storage, dots: str) -> NameRule:
    try:
        return naming_of(files, storage, dots).rule
    except ShardError:  # It comes again in that shard's turn, and the others are still checked.
        return NameRule(dots)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    storage = storage_of(arguments)
    found = found_of(arguments)
    files = list(found.open().files) if found.is_in_place else found.shard_files(one_split=False)
    share = math.ceil((arguments.jobs or usable_cores()) / len(files))  # Few large shards still keep every core busy.
    work = []
    for file in files:
        count = share if found.is_in_place else min(share, file.size // _PORTION_BYTES + 1)
        work += [Portion(file, number, count) for number in range(count)]
    rule = PART_RULE if found.is_in_place else _rule(files, storage, arguments.dots)
    job = partial(check_portion, storage, rule)
    results = list(Progress(run_jobs(job, work, jobs=arguments.jobs), "Checking", len(work), delay=1, leave=False))
    return {
        "shards": len(files),
        "examples": sum(count for count, _ in results),
        "problems": [one for _, own in results for one in own],
    }


def show(result: dict[str, Any]) -> Iterator[str]:
    for one in result["problems"]:
        if one["key"] is None:
            yield one["problem"]
        else:
            yield f"{one['shard']}: example {one['key']!r}, field {one['field']!r}: {one['problem']}"
    found = f"{len(result['problems']):,} problem(s)" if result["problems"] else "all are sound"
    yield f"Checked {result['examples']:,} examples in {result['shards']:,} shard(s): {found}."
