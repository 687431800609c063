"""Converts a corpus: lists its entries, deals them to shards, and writes each shard in a job of its own."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from streambatch.convert.context import Context
from streambatch.convert.cuts import forget_recordings
from streambatch.convert.destination import Destination
from streambatch.convert.entry import Entry
from streambatch.convert.formats import find_format
from streambatch.convert.jobs import run_jobs
from streambatch.convert.paths import find_sources
from streambatch.convert.pending import Computed
from streambatch.convert.recode import Recoding
from streambatch.convert.spool import Spool
from streambatch.convert.writer import FORMATS, SHARD_BYTES, Format, Lot, Summary, Writer, Written, lots
from streambatch.errors import ExampleError, OptionError, ShardError, one_of, whole
from streambatch.formats.dicts import value_bytes
from streambatch.formats.writing import Notes
from streambatch.storage.files import Location
from streambatch.storage.progress import Progress
from streambatch.storage.settings import Storage, digest

_UNCHANGED = Recoding()
_SHARD_ENTRIES = 25_000  # A few shards' entries are in memory at a time.
_SAMPLED_ENTRIES = 16
_SAMPLED_BYTES = 64 << 20
_VALUE_BYTES = 256  # About what a shard adds to a value.
_FBANK_RATE = 100


def _checked(entries: Iterable[Entry], notes: Notes, *, skip_bad: bool) -> Iterator[Entry]:
    """Stops at an entry that is known to be bad before anything is written, and learns the types of the columns."""
    for entry in Progress(entries, "Listing", unit=" examples", delay=2, leave=False):
        for value in entry.values.values():
            if isinstance(value, ExampleError) and not skip_bad:
                raise entry.refusal(value)
        notes.learn(entry.values)
        yield entry


def _is_estimated_well(entry: Entry, recoding: Recoding) -> bool:
    rough = any(isinstance(value, Computed) and value.rough for value in entry.values.values())
    return recoding == _UNCHANGED and not rough and not entry.cluster()


def _growth(spool: Spool, recoding: Recoding) -> float:
    """Written bytes for each estimated one, measured on a few entries."""
    estimated = 0
    written = 0
    for size, entry in spool.sample(_SAMPLED_ENTRIES):
        if written >= _SAMPLED_BYTES or _is_estimated_well(entry, recoding):
            continue
        try:
            examples = recoding.examples(entry)
        except ExampleError:  # It is refused or skipped when its shard is written.
            continue
        estimated += size
        for _, values in examples:
            written += sum(value_bytes(value) + _VALUE_BYTES for value in values.values())
    forget_recordings()
    return written / estimated if estimated else 1


def _write_shard(writer: Writer, lot: Lot) -> Written:
    try:
        return writer.write_shard(lot)
    finally:
        forget_recordings()


def _with_progress(shards: Iterable[Written], entries: int) -> Iterator[Written]:
    with Progress(desc="Converting", total=entries, unit=" examples", delay=1, leave=False) as bar:
        for shard in shards:
            bar.update(shard.entries)
            yield shard


def _summary(source_format: str, notices: list[str], shards: list[Written]) -> Summary:
    examples = sum(shard.examples for shard in shards)
    skipped = [problem for shard in shards for problem in shard.skipped]
    if not examples:
        raise ExampleError(f"Every example is bad. The first is {skipped[0]}")
    return {
        "source_format": source_format,
        "examples": examples,
        "bytes": sum(shard.bytes for shard in shards),
        "shards": [shard.name for shard in shards],
        "skipped": len(skipped),
        "notices": notices,
    }


def convert(
    sources: Sequence[Location],
    out: Location,
    *,
    source_format: str | None = None,
    format: Format = "tar",
    root: Location | None = None,
    dots: str = "auto",
    shard_bytes: int = SHARD_BYTES,
    seed: int | None = 0,
    recoding: Recoding = _UNCHANGED,
    skip_bad: bool = False,
    allow_commands: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Summary:
    """What `streambatch convert` does. With `seed=None` the order is kept. Run again after a stop, it goes on."""
    one_of("--format", format, FORMATS)
    shard_bytes = whole("--shard-size", shard_bytes)
    if root is not None and not os.path.isdir(root):
        raise OptionError(f"--root {root} is not a folder. Give the one that the corpus's relative paths start from.")
    paths = find_sources(sources)
    context = Context(None if root is None else Path(root).absolute(), allow_commands, dots)
    reader = find_format(paths, source_format)
    notes = Notes()
    entries = _checked(reader.read(paths, context), notes, skip_bad=skip_bad)
    with Spool(entries, seed) as spool:
        if not spool.count:
            raise ShardError(
                f"{paths[0]} holds no examples, read as {reader.name!r}. "
                "Check the path, or name its format with --from."
            )
        notes.rates |= context.rates
        if recoding.fbank:
            notes.rates["features"] = _FBANK_RATE
        parts = math.ceil(spool.size * _growth(spool, recoding) / shard_bytes)
        writer = Writer(
            Destination(out, Storage(dict(storage_options or {}))),
            format,
            notes,
            examples_of=recoding.examples,
            skip_bad=skip_bad,
            job=digest(spool.fingerprint, format, parts, seed, recoding),
        )
        work = (Lot(lot.number, list(lot.entries)) for lot in lots(spool.placed(parts, _SHARD_ENTRIES)))
        written = run_jobs(partial(_write_shard, writer), work, jobs=jobs, ray=ray)
        return writer.write(_with_progress(written, spool.count), partial(_summary, reader.name, context.notices))
