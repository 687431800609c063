"""Converts a corpus: lists its entries, deals them to shards, and writes each shard in a job of its own."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from streambatch.convert.dealing import Dealer
from streambatch.convert.destination import Destination
from streambatch.convert.from_shards import entries_of
from streambatch.convert.jobs import run_jobs
from streambatch.convert.keeping import Keeping
from streambatch.convert.recode import Recoding
from streambatch.convert.writer import FORMATS, SHARD_BYTES, Format, Lot, Summary, Writer, Written, lots
from streambatch.corpus.opening import Found
from streambatch.corpus.shards import StoredShards
from streambatch.errors import ExampleError, OptionError, one_of, whole
from streambatch.formats.dicts import value_bytes
from streambatch.formats.writing import Keyed, Notes
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import Payload
from streambatch.manifests.links.cuts import forget_recordings
from streambatch.manifests.options import Intake
from streambatch.manifests.reading import Listed, find_entries
from streambatch.storage.files import Location
from streambatch.storage.progress import Progress
from streambatch.storage.settings import Storage, digest

_DETECTED = Intake()
_UNCHANGED = Recoding()
_EVERYTHING = Keeping()
_SHARD_ENTRIES = 25_000  # A few shards' entries are in memory at a time.
_SAMPLED_ENTRIES = 16
_SAMPLED_BYTES = 64 << 20
_VALUE_BYTES = 256  # About what a shard adds to a value.
_FBANK_RATE = 100


@dataclass(frozen=True)
class _Making:
    """What becomes of each entry."""

    recoding: Recoding
    keeping: Keeping
    timed: tuple[str, ...] = ()  # The arrays that have a frame rate.

    def examples(self, entry: Entry) -> list[Keyed]:
        made = self.recoding.examples(entry, self.timed)
        return [(key, self.keeping.kept(values)) for key, values in made]

    def is_estimated_well(self, entry: Entry) -> bool:
        links = [value for value in entry.values.values() if isinstance(value, Payload)]
        is_rough = any(link.is_size_rough or link.cluster() for link in links)
        return self.recoding == _UNCHANGED and not self.keeping.dtypes and not is_rough


def _growth(listed: Listed, making: _Making) -> float:
    """Written bytes for each estimated one, measured on a few entries."""
    estimated = 0
    written = 0
    for size, entry in listed.sample(_SAMPLED_ENTRIES):
        try:
            if written >= _SAMPLED_BYTES or making.is_estimated_well(entry):
                continue
            examples = making.examples(entry)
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


def _summary(source_format: str, notices: list[str], shards: list[Written], *, in_order: bool) -> Summary:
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
        "in_order": in_order,
    }


def _entries(sources: Sequence[Location], intake: Intake, dots: str) -> tuple[Context, str, Iterator[Entry]]:
    """With the name of their format."""
    storage = Storage(root=intake.root)
    found = Found(sources, intake, storage)
    if found.is_in_place:
        context = Context(found.paths, intake)
        return context, *find_entries(context)
    files = found.shard_files()
    if remote := next((file for file in files if file.remote), None):
        raise OptionError(f"{remote.name} is not local, as a corpus to convert must be. Download it.")
    context = Context([Path(files[0].name)], replace(intake, split=None))
    return context, "shards", entries_of(StoredShards(files, storage, dots), context)


def _notes(listed: Listed, making: _Making) -> Notes:
    notes = listed.schema.notes
    fields = list(listed.schema.names.values())
    arrays = listed.schema.arrays
    if making.recoding.fbank:
        arrays.append("features")
        notes.rates["features"] = _FBANK_RATE
        fields.append("features")
    making.keeping.check(fields, arrays)
    keeps = making.keeping.keeps
    rates = {name: rate for name, rate in notes.rates.items() if name in fields and keeps(name)}
    return Notes(
        rates=rates | dict(making.keeping.rates),
        types={name: own for name, own in notes.types.items() if keeps(name)},
        optional=set(filter(keeps, notes.optional)),
        arrays=making.keeping.kept(notes.arrays),
    )


def convert(
    sources: Sequence[Location],
    out: Location,
    *,
    intake: Intake = _DETECTED,
    format: Format = "tar",
    dots: str = "auto",
    shard_bytes: int = SHARD_BYTES,
    seed: int | None = 0,
    recoding: Recoding = _UNCHANGED,
    keeping: Keeping = _EVERYTHING,
    skip_bad: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Summary:
    """What `streambatch convert` does. With `seed=None` the order is kept. Run again after a stop, it goes on."""
    one_of("--format", format, FORMATS)
    shard_bytes = whole("--shard-size", shard_bytes)
    context, source_format, entries = _entries(sources, intake, dots)
    making = _Making(recoding, keeping)
    dealer = Dealer(seed, skip_bad=skip_bad)
    entries = keeping.loaded(entries, context, inputs=["audio"] if recoding.fbank else [])
    with Listed(context, source_format, entries, dealer.standing) as listed:
        notes = _notes(listed, making)
        making = replace(making, timed=tuple(notes.rates))
        parts = math.ceil(dealer.size * _growth(listed, making) / shard_bytes)
        writer = Writer(
            Destination(out, Storage(dict(storage_options or {}))),
            format,
            notes,
            examples_of=making.examples,
            skip_bad=skip_bad,
            job=digest(dealer.fingerprint, format, parts, seed, making, listed.schema.names),
        )
        work = (Lot(lot.number, list(lot.entries)) for lot in lots(dealer.placed(listed, parts, _SHARD_ENTRIES)))
        written = run_jobs(partial(_write_shard, writer), work, jobs=jobs, ray=ray)
        notices = listed.report.notices if keeping.only else [*listed.report.notices, *listed.report.lacks]
        in_order = seed is None and source_format != "shards"  # Shards may have been shuffled before.
        summarise = partial(_summary, source_format, notices, in_order=in_order)
        return writer.write(_with_progress(written, len(listed)), summarise)
