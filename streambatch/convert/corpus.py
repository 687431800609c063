"""Converts a corpus: lists its entries, deals them to shards, and writes each shard in a job of its own."""

import contextlib
import copy
import glob
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from streambatch.convert.destination import Destination
from streambatch.convert.entry import Broken, Context, Cut, Entry, forget_recordings
from streambatch.convert.formats import find_format
from streambatch.convert.jobs import run_jobs
from streambatch.convert.recode import Recoding
from streambatch.convert.spool import Spool, cluster
from streambatch.convert.write import SHARD_BYTES, shard_name
from streambatch.corpus.summary import Progress
from streambatch.errors import ExampleError, OptionError, ShardError, one_of, whole
from streambatch.formats.locations import expand
from streambatch.formats.memory import value_bytes
from streambatch.formats.writers import WRITERS, Notes
from streambatch.storage.settings import Storage, digest

_SHARD_ENTRIES = 25_000  # A few shards' entries are in memory at a time.
REPORT = "_skipped.txt"  # The underscore keeps Parquet readers from taking it for data.


@dataclass(frozen=True)
class Task:
    destination: Destination
    format: str
    recoding: Recoding
    notes: Notes
    skip_bad: bool


def _problem(entry: Entry, why: object) -> str:
    return f"{entry.where}: example {entry.key!r}: {why}"


def _examples(task: Task, entries: list[Entry], result: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for entry in entries:
        try:
            examples = task.recoding.examples(entry)
        except ExampleError as error:
            if not task.skip_bad:
                raise ExampleError(f"{_problem(entry, error)} To leave out bad examples, add --skip-bad.") from None
            result["skipped"].append(_problem(entry, error))
        else:
            result["examples"] += len(examples)
            yield from examples


def write_shard(task: Task, work: tuple[str, list[Entry]]) -> dict[str, Any]:
    """Writes one shard and its index, unless an earlier run did, and says what went into it."""
    name, entries = work
    if done := task.destination.read(f".{name}.sbdone"):
        return dict(done)
    result: dict[str, Any] = {"name": name, "entries": len(entries), "examples": 0, "skipped": []}

    def write(file: BinaryIO) -> None:
        WRITERS[task.format](file, _examples(task, entries, result), copy.deepcopy(task.notes))

    try:
        result["bytes"] = task.destination.write_shard(name, write)
    finally:
        forget_recordings()
    task.destination.write(f".{name}.sbdone", json.dumps(result).encode())
    return result


def _sources(sources: Sequence[str | os.PathLike[str]]) -> list[Path]:
    paths: list[Path] = []
    for pattern in (name for source in sources for name in expand(os.path.expanduser(source))):
        found = (
            [pattern]
            if os.path.exists(pattern)
            else sorted(glob.glob(pattern)) or sorted(glob.glob(f"{glob.escape(pattern)}.*"))
        )
        if not found:
            raise ShardError(f"{pattern} does not exist. Give a local corpus: a folder, a table, a manifest or shards.")
        paths += map(Path, found)
    return paths


def _checked(entries: Iterator[Entry], notes: Notes, *, skip_bad: bool) -> Iterator[Entry]:
    """Stops at an entry that is known to be bad before anything is written, and learns the types of the columns."""
    for entry in Progress(entries, "Listing", unit=" examples", delay=2, leave=False):
        for value in entry.values.values():
            inner = value.recording if isinstance(value, Cut) else value
            if isinstance(inner, Broken) and not skip_bad:
                raise ExampleError(f"{_problem(entry, inner.why)} To leave out bad examples, add --skip-bad.")
        notes.learn(entry.values)
        yield entry


def _growth(spool: Spool, recoding: Recoding) -> float:
    """Written bytes for each estimated one, measured on a few entries."""
    estimated = written = 0
    for size, entry in spool.sample(16):
        if written < 64 << 20 and (
            recoding != Recoding() or cluster(entry) or any(isinstance(v, Cut) for v in entry.values.values())
        ):
            with contextlib.suppress(ExampleError):
                written += sum(
                    value_bytes(value) + 256 for _, values in recoding.examples(entry) for value in values.values()
                )
                estimated += size
    forget_recordings()
    return written / estimated if estimated else 1


def convert(
    sources: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    source_format: str | None = None,
    format: str = "tar",
    root: str | os.PathLike[str] | None = None,
    dots: str = "auto",
    shard_bytes: int = SHARD_BYTES,
    seed: int | None = 0,
    recoding: Recoding = Recoding(),  # noqa: B008
    skip_bad: bool = False,
    allow_commands: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns a summary. With `seed=None` the order is kept. Run again after an interruption, it goes on."""
    one_of("--format", format, WRITERS)
    if root is not None and not os.path.isdir(root):
        raise OptionError(f"--root {root} is not a folder. Give the one that the corpus's relative paths start from.")
    paths = _sources(sources)
    context = Context(None if root is None else Path(root).absolute(), allow_commands, dots)
    notes = Notes()
    reader = find_format(paths, source_format)
    with contextlib.closing(Spool(_checked(reader.read(paths, context), notes, skip_bad=skip_bad), seed)) as spool:
        if not spool.count:
            raise ShardError(
                f"{paths[0]} holds no examples, read as {reader.__name__.rpartition('.')[2]!r}. Check the path, "
                "or name its format with --from."
            )
        notes.rates = context.rates | ({"features": 100} if recoding.fbank else {})
        count = math.ceil(spool.size * _growth(spool, recoding) / whole("--shard-size", shard_bytes))
        task, job = (
            Task(Destination(out, Storage(dict(storage_options or {}))), format, recoding, notes, skip_bad),
            digest(spool.fingerprint, format, count, seed, recoding),
        )
        with task.destination.claim(job) as finished:
            if finished:
                return dict(finished)
            work = (
                (shard_name(number, format), entries)
                for number, entries in enumerate(spool.shards(count, _SHARD_ENTRIES))
            )
            results = []
            with Progress(desc="Converting", total=spool.count, unit=" examples", delay=1, leave=False) as bar:
                for result in run_jobs(partial(write_shard, task), work, jobs=jobs, ray=ray):
                    results.append(result)
                    bar.update(result["entries"])
            skipped = [line for result in results for line in result["skipped"]]
            if skipped:
                task.destination.write(REPORT, "".join(f"{' '.join(line.splitlines())}\n" for line in skipped).encode())
            summary = {
                "source_format": reader.__name__.rpartition(".")[2],
                "examples": sum(result["examples"] for result in results),
                "bytes": sum(result["bytes"] for result in results),
                "shards": [result["name"] for result in results],
                "skipped": len(skipped),
                "notices": context.notices,
            }
            if not summary["examples"]:
                raise ExampleError(f"Every example is bad. The first is {skipped[0]}")
            task.destination.finish(job, summary)
    return summary
