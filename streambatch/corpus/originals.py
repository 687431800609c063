"""Verifies the tar members that small values were copied from.

Text and metadata are served from the index. A sealed shard is known by its ends, so only this notices an edit in place.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.cells import Found
from streambatch.formats.tar.shard import member_column
from streambatch.plan.integers import run_edges, stable_order
from streambatch.storage.buffer import Buffer
from streambatch.storage.checksums import NO_CHECKSUM, is_intact
from streambatch.storage.files import File, Ranges


class _Members:
    """One kind of member, for each example of a window."""

    def __init__(self, count: int) -> None:
        self.file, self.offset, self.size = np.zeros((3, count), np.int64)
        self.checksum = np.full(count, NO_CHECKSUM, np.uint64)


class Originals:
    """Where the members behind a window's small values lie, and their checksums. It shares a buffer as Cells do."""

    def __init__(self, found: Iterable[Found], count: int, *, verify_remote: bool) -> None:
        self._members: dict[tuple[str, ...], _Members] = {}  # Many fields may lie in one member.
        self._sources: list[Ranges] = []
        numbers: dict[File, int] = {}
        for own in found:
            base = own.indexed.base
            names = tuple(own.part.meta.get("members", ()))
            if not own.indexed.verifies or not any(f"{name}:checksum" in base.columns for name in names):
                continue
            file = own.indexed.shard.data(base)
            if file.remote and not verify_remote:
                continue
            if names not in self._members:
                self._members[names] = _Members(count)
            members = self._members[names]
            members.file[own.places] = numbers.setdefault(file, len(numbers))
            members.offset[own.places] = member_column(base, names, "offset")[own.rows]
            members.size[own.places] = member_column(base, names, "size")[own.rows]
            members.checksum[own.places] = member_column(base, names, "checksum")[own.rows]
        self.files = list(numbers)

    def want(self, buffer: Buffer, which: Ints, turn: Ints) -> None:
        for members in self._members.values():
            rows = np.flatnonzero(members.checksum[which] != NO_CHECKSUM)
            rows = rows[stable_order(members.file[which[rows]])]
            for low, high in pairwise(run_edges(members.file[which[rows]]).tolist()):
                own = which[rows[low:high]]
                start = members.offset[own]
                buffer.want(self.files[members.file[own[0]]], start, start + members.size[own], turn[rows[low:high]])

    def connect(self, buffer: Buffer) -> None:
        self._sources = list(map(buffer.source, self.files))

    def damaged(self, which: Ints) -> Iterator[int]:
        """The places in `which` of the examples with a member that is not as it was written."""
        for members in self._members.values():
            columns = (members.file, members.offset, members.size, members.checksum)
            rows = zip(*(column[which].tolist() for column in columns), strict=True)
            for place, (file, offset, size, checksum) in enumerate(rows):
                if checksum != NO_CHECKSUM and not is_intact(checksum, self._sources[file].read(offset, size)):
                    yield place
