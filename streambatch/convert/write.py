"""Writes examples that are given as dicts."""

from collections.abc import Iterable, Iterator, Mapping

from streambatch.convert.destination import Destination
from streambatch.convert.writer import FORMATS, SHARD_BYTES, Format, Placed, Summary, Writer, Written, lots
from streambatch.errors import OptionError, one_of, positive, whole
from streambatch.formats.dicts import split_key, value_bytes
from streambatch.formats.writing import Notes
from streambatch.manifests.entry import Entry
from streambatch.manifests.lookup import Lookup
from streambatch.storage.files import Location
from streambatch.storage.settings import Storage

SHARD_EXAMPLES = 100_000

_MEMBER_BYTES = {"tar": 1024, "parquet": 0}  # What a format adds to each value.


def _entries(examples: Iterable[Mapping[str, object]], seen: Lookup) -> Iterator[Entry]:
    for number, example in enumerate(examples):
        key, values = split_key(example)
        entry = Entry(key or str(number), f"Example {number}", values)
        seen.add(entry.where, entry.key)
        yield entry


def _filling(entries: Iterable[Entry], format: Format, most_bytes: int, most_entries: int) -> Iterator[Placed]:
    """Fills one part after the other, since nobody knows how many entries will come."""
    part = 0
    size = 0
    count = 0
    for entry in entries:
        own = sum(value_bytes(value) + _MEMBER_BYTES[format] for value in entry.values.values())
        if count and (size + own > most_bytes or count == most_entries):
            part += 1
            size = 0
            count = 0
        size += own
        count += 1
        yield Placed(part, entry)


def _summary(shards: list[Written]) -> Summary:
    if not shards:
        raise OptionError("There are no examples to write. If they come from a generator, it may be used up.")
    return {"shards": [shard.name for shard in shards]}


def write(
    examples: Iterable[Mapping[str, object]],
    out: Location,
    *,
    format: Format = "tar",
    shard_bytes: int = SHARD_BYTES,
    shard_examples: int = SHARD_EXAMPLES,
    rates: Mapping[str, float] | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> list[str]:
    """Writes indexed shards, with the examples in the order given, and returns the shards' paths.

    Args:
        examples: Dicts, each with a `key` (else they are numbered). A value is encoded audio or other bytes, a Path to
            them, a (samples, rate) pair, an array, text, a number or JSON data.
        out: A folder or the URL of one in an object store. It must hold no finished shards.
        format: The kind of shard.
        shard_bytes: A shard ends before it would pass about this size.
        shard_examples: A shard ends after this many examples.
        rates: The frames a second of array fields, by name.
        storage_options: For a URL: `timeout`, `retries`, and what its fsspec file system takes.
    """
    one_of("format", format, FORMATS)
    shard_bytes = whole("shard_bytes", shard_bytes)
    shard_examples = whole("shard_examples", shard_examples)
    notes = Notes()
    for name, rate in (rates or {}).items():
        notes.rates[name.removesuffix(".npy")] = positive("A rate", rate)
    destination = Destination(out, Storage(dict(storage_options or {})))
    writer = Writer(destination, format, notes)
    with Lookup() as seen:
        placed = _filling(_entries(examples, seen), format, shard_bytes, shard_examples)
        summary = writer.write(map(writer.write_shard, lots(placed)), _summary)
    return [destination.location_of(name) for name in summary["shards"]]
