"""Reads the clips that transforms have wished for, through the window's buffer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.augment.clips import CLIP, NEVER_SKIPPED, ClipReader, Donor, Wish
from streambatch.errors import Error, ExampleError
from streambatch.plan.integers import stable_order
from streambatch.read.decoding import Decoder
from streambatch.read.failures import Failures, RowError
from streambatch.read.party import Party
from streambatch.read.spans import Spans, spans_of
from streambatch.storage.buffer import Buffer


class Granted:
    """One donor's clips for a window, in the order of the rows. `turn` has each row's."""

    def __init__(self, wishes: Sequence[Wish], turn: Ints) -> None:
        self.donor = wishes[0].donor
        rows = np.concatenate([wish.rows for wish in wishes])
        order = stable_order(rows)
        self._edges = np.searchsorted(rows[order], np.arange(len(turn) + 1)).tolist()
        self._clip = np.concatenate([wish.clip for wish in wishes])[order]
        self._start = np.concatenate([wish.start for wish in wishes])[order]
        self._size = np.concatenate([wish.size for wish in wishes])[order]
        self._spans = self._fetched(turn[rows[order]]) if self.donor.is_fetched_ahead else None
        self.needs = [] if self._spans is None else Decoder.needs(self._spans)

    def _fetched(self, turn: Ints) -> Spans:
        party = Party(self.donor.corpus, self._clip, [CLIP])
        values = party.values[CLIP]
        return spans_of(values, self.donor.axis, party.place, turn, self._start, self._size, reach=0, waveform=False)

    def _on_demand(self, at: int) -> Floats:
        return self.donor.span(self._clip.item(at), self._start.item(at), self._size.item(at))

    def _decoded(self, decoder: Decoder, at: int) -> Floats:
        try:
            (frames,) = decoder.arrays(np.array([at]), self.donor.form, Failures(skip=False))
        except RowError as failure:
            raise failure.error from None
        assert frames is not None
        return frames

    def _read(self, frames: Callable[[int], Floats], at: int) -> Floats:
        try:
            return frames(at)
        except ExampleError as error:  # The example that was to get this clip is sound, so it must not be skipped.
            raise Error(
                f"its clip, {self.donor.corpus.describe(self._clip.item(at))}: {error} {NEVER_SKIPPED}"
            ) from error

    def _of_row(self, frames: Callable[[int], Floats], row: int) -> list[ClipReader]:
        return [partial(self._read, frames, at) for at in range(self._edges[row], self._edges[row + 1])]

    def readers(self, buffer: Buffer) -> Callable[[int], list[ClipReader]]:
        """From a row to its clips. The buffer serves the `needs`."""
        if self._spans is None:
            return partial(self._of_row, self._on_demand)
        decoder = Decoder(self._spans, buffer, buffer.ranges(self.needs))
        return partial(self._of_row, partial(self._decoded, decoder))


def granted(wishes: Iterable[Wish], turn: Ints) -> list[Granted]:
    by_donor: dict[Donor, list[Wish]] = defaultdict(list)
    for wish in wishes:
        if len(wish.rows):
            by_donor[wish.donor].append(wish)
    return [Granted(own, turn) for own in by_donor.values()]
