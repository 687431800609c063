"""Writes examples that are given as dicts."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from streambatch.convert.destination import Destination
from streambatch.convert.spool import Lookup
from streambatch.errors import OptionError, one_of, positive, whole
from streambatch.formats.memory import split_key, value_bytes
from streambatch.formats.writers import WRITERS, Notes
from streambatch.storage.settings import Storage

SHARD_BYTES = 200 << 20
SHARD_EXAMPLES = 100_000


def shard_name(number: int, format: str) -> str:
    return f"{number:05d}.{format}"


def write(
    examples: Iterable[Mapping[str, Any]],
    out: str | os.PathLike[str],
    *,
    format: str = "tar",
    shard_bytes: int = SHARD_BYTES,
    shard_examples: int = SHARD_EXAMPLES,
    rates: Mapping[str, float] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Writes indexed shards into the folder `out`, in the order given, and returns their paths.

    An example is a dict with a `key` (else it is numbered). Its values are encoded audio or other bytes, a Path to
    them, a (samples, rate) pair, arrays, text, numbers or JSON data. `rates` notes the frames a second of arrays.
    """
    one_of("format", format, WRITERS)
    shard_bytes, shard_examples = whole("shard_bytes", shard_bytes), whole("shard_examples", shard_examples)
    notes = Notes({name.removesuffix(".npy"): positive("A rate", rate) for name, rate in (rates or {}).items()})
    destination, names = Destination(out, Storage(dict(storage_options or {}))), list[str]()
    with contextlib.closing(Lookup(())) as seen, destination.claim(None):
        size = count = shard = 0

        def keyed() -> Iterator[tuple[int, tuple[str, dict[str, Any]]]]:
            nonlocal size, count, shard
            for number, example in enumerate(examples):
                found, values = split_key(example)
                key, own = (
                    found or str(number),
                    sum(map(value_bytes, values.values())) + (1024 * len(values) if format == "tar" else 0),
                )
                seen.add(f"Example {number}", key, "")
                if count and (size + own > shard_bytes or count == shard_examples):
                    size, count, shard = 0, 0, shard + 1
                size, count = size + own, count + 1
                yield shard, (key, values)

        for number, group in itertools.groupby(keyed(), lambda pair: pair[0]):
            names.append(shard_name(number, format))
            destination.write_shard(names[-1], lambda file: WRITERS[format](file, (pair for _, pair in group), notes))  # noqa: B023
        if not names:
            raise OptionError("There are no examples to write. If they come from a generator, it may be used up.")
        destination.finish(None, {"shards": names})
    return [f"{destination.location}/{name}" for name in names]
