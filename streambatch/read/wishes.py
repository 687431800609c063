"""Reads the clips that transforms have wished for, through the window's buffer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.augment.clips import CLIP, Donor, Wish
from streambatch.errors import Error, ExampleError
from streambatch.plan.integers import stable_order
from streambatch.read.decoding import Decoder
from streambatch.read.failures import Failures, RowError
from streambatch.read.party import Party
from streambatch.read.spans import spans_of
from streambatch.storage.buffer import Buffer, Need


class Granted:
    """One donor's clips for a window, in the order of the rows. `turn` has each row's."""

    def __init__(self, wishes: Sequence[Wish], turn: Ints) -> None:
        self.donor = wishes[0].donor
        rows, clip, start, size = (np.concatenate(column) for column in list(zip(*wishes, strict=True))[1:])
        order = stable_order(rows)
        self._edges = np.searchsorted(rows[order], np.arange(len(turn) + 1)).tolist()
        self._clip = clip[order]
        self._start = start[order]
        self._size = size[order]
        self.needs: list[Need] = []
        self._decoder: Decoder | None = None
        if not self.donor.keeps_clips:
            party = Party(self.donor.corpus, self._clip, [CLIP])
            where = (party.place, turn[rows[order]], self._start, self._size)
            self._spans = spans_of(party.values[CLIP], self.donor.axis, *where, reach=0, waveform=False)
            self.needs = Decoder.needs(self._spans)

    def read_from(self, buffer: Buffer) -> None:
        """The buffer serves its `needs`."""
        if not self.donor.keeps_clips:
            self._decoder = Decoder(self._spans, buffer, buffer.ranges(self.needs))

    def _frames(self, at: int) -> Floats:
        if self._decoder is None:
            start = self._start.item(at)
            return self.donor.kept(self._clip.item(at))[start : start + self._size.item(at)]
        try:
            (frames,) = self._decoder.arrays(np.array([at]), self.donor.form, Failures(skip=False))
        except RowError as failure:
            raise failure.error from None
        assert frames is not None
        return frames

    def _read(self, at: int) -> Floats:
        try:
            return self._frames(at)
        except ExampleError as error:  # The example that was to get this clip is sound, so it must not be skipped.
            raise Error(f"its clip, {self.donor.corpus.describe(self._clip.item(at))}: {error}") from error

    def of_row(self, row: int) -> list[Callable[[], Floats]]:
        return [partial(self._read, at) for at in range(self._edges[row], self._edges[row + 1])]


def granted(wishes: Iterable[Wish], turn: Ints) -> list[Granted]:
    by_donor: dict[Donor, list[Wish]] = defaultdict(list)
    for wish in wishes:
        if len(wish.rows):
            by_donor[wish.donor].append(wish)
    return [Granted(own, turn) for own in by_donor.values()]
