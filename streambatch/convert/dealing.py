"""Deals a corpus's entries to shards of about equal size, in a seeded random order."""

import hashlib
from collections.abc import Iterable, Iterator

import xxhash

from streambatch.convert.writer import Placed
from streambatch.errors import ExampleError
from streambatch.formats.dicts import value_bytes
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import Link, Payload
from streambatch.manifests.spool import Sized, Standing
from streambatch.storage.files import stamp_of

_HEADER_BYTES = 768  # A tar header and half a block of padding.
_OBJECT_BYTES = 48  # What a small value takes in memory, but not in a shard.


class Dealer:
    """With no seed, entries keep the order in which they came."""

    def __init__(self, seed: int | None, *, skip_bad: bool) -> None:
        self.size = 0
        self._seed = seed
        self._skip_bad = skip_bad
        self._hasher = hashlib.blake2b()

    @property
    def fingerprint(self) -> str:
        return self._hasher.hexdigest()[:32]

    def _rank(self, text: str) -> int:
        if self._seed is None:
            return 0
        encoded = text.encode(errors="replace")
        return xxhash.xxh3_64_intdigest(encoded, self._seed % 2**64) >> 1  # SQLite's integers are signed.

    def standing(self, entry: Entry) -> Standing:
        """Stops at an entry that is plainly bad, before anything is written."""
        size = _HEADER_BYTES  # The small values share one member.
        cluster = None
        for value in entry.values.values():
            if not isinstance(value, Payload):
                size += value_bytes(value) - _OBJECT_BYTES
                continue
            try:
                size += value.written_bytes() + _HEADER_BYTES
                cluster = cluster or value.cluster()
            except ExampleError as error:
                if not self._skip_bad:
                    raise entry.refusal(error) from None
        name = entry.longer_key or entry.key
        stamp = stamp_of(path for value in entry.values.values() if isinstance(value, Link) for path in value.files)
        self._hasher.update(f"{name}\0{size}\0{stamp}\0{entry.values!r}\n".encode(errors="replace"))
        self.size += size
        return Standing(self._rank(cluster or name), self._rank(name), size)

    def placed(self, entries: Iterable[Sized], parts: int, most: int) -> Iterator[Placed]:
        """The entries in about so many `parts` of equal size. One with more than `most` entries is divided."""
        passed = 0
        even_part = None
        part = 0
        count = 0
        for size, entry in entries:
            own = (2 * passed + size) * parts // (2 * self.size)  # The part that holds the entry's middle.
            if own != even_part or count == most:
                even_part = own
                part += 1
                count = 0
            passed += size
            count += 1
            yield Placed(part, entry)
