"""Clips of another corpus that a transform asks for ahead, so that they are fetched with the rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.foreign import open_partner, refuse_lost
from streambatch.corpus.partner import Partner
from streambatch.corpus.selection import Selection
from streambatch.corpus.source import Source
from streambatch.corpus.whole import read_span
from streambatch.errors import ExampleError, OptionError
from streambatch.fields.base import SequenceField
from streambatch.plan.integers import seed_of
from streambatch.storage.files import Locations

CLIP = "clip"  # The one field of a donor's corpus.
NEVER_SKIPPED = "The clips of a transform are never skipped, so leave it out with sb.Partner(shards, where=)."

_KEPT_BYTES = 128 << 20  # A corpus that decodes to no more than this is decoded once in each worker.

DonorLike = Locations | Source | Partner


def as_partner(given: DonorLike) -> Partner:
    partner = given if isinstance(given, Partner) else Partner(given)
    if not partner.is_foreign:
        raise OptionError("A transform's partner needs shards. They may be the dataset's own: sb.Partner(shards, ...).")
    return partner


def unprepared(transform: object) -> OptionError:
    return OptionError(
        f"{transform} fetches its clips with the rows, so it must be an item of `transforms`, or of an sb.OneOf there."
    )


@dataclass(frozen=True, kw_only=True)
class Lot:
    """Some rows of a window, before they are read. Each array has an item for each."""

    rows: Ints  # Their numbers in the window.
    ids: Ints  # They name each in random draws, and depend on seed, epoch and row alone.
    example: Ints
    frames: Mapping[str, Ints]  # For each sequence, the most that it has at any stage.
    room: Mapping[str, Ints]  # The same with the padding behind it, if some transform fills that.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Mask) -> "Lot":
        def taken(columns: Mapping[str, Ints]) -> dict[str, Ints]:
            return {name: column[which] for name, column in columns.items()}

        own = {"rows": self.rows[which], "ids": self.ids[which], "example": self.example[which]}
        return replace(self, frames=taken(self.frames), room=taken(self.room), **own)


class Donor:
    """A partner whose clips a transform takes. They count against no limit."""

    def __init__(self, partner: Partner, field: SequenceField, rows: Corpus, salt: int) -> None:
        """`rows` is the dataset's corpus, and `salt` sets these draws apart from those of other transforms."""
        refuse_lost(partner)
        if (partner.same or partner.different) and rows.is_stream:
            raise OptionError(f"{partner} needs an index. Read the shards without stream=True.")
        try:
            self.corpus = open_partner(partner, {CLIP: field}, rows.storage, Selection())
        except ExampleError as error:
            raise ExampleError(f"{error} {NEVER_SKIPPED}") from error
        (self.axis,) = self.corpus.axes(apart=False)
        self.frames: Ints = self.axis.frames(self.corpus.lengths(CLIP).astype(np.int64))
        if not self.frames.any():
            raise OptionError(f"{self.corpus.sources[0].name} holds no clips. Give shards with audio or features.")
        self.form = next(iter(self.corpus.outputs(CLIP)))
        self._choice = rows.choice(partner, self.corpus, self.frames > 0)
        self._salt = salt
        self._keeps_clips = int(self.frames[self._choice.candidates].sum()) * self.form.frame_bytes <= _KEPT_BYTES
        # Whole row groups would be held for all of a window, so those are read when a row needs them.
        self.is_fetched_ahead = not self._keeps_clips and not self.corpus.unranged_bytes
        self._kept: dict[int, Floats] = {}

    def seed(self, *what: object) -> int:
        return seed_of(self._salt, *what)

    def draw(self, lot: Lot, nth: int = 0) -> Ints:
        """A clip for each row."""
        return self._choice.draw(self.seed("clip", nth), lot.ids, lot.example)

    def _decoded(self, clip: int, start: int, size: int) -> Floats:
        (pick,) = self.corpus.picks(CLIP, np.array([clip]))
        return read_span(pick, start, size, verified=size == self.frames[clip])

    def span(self, clip: int, start: int, size: int) -> Floats:
        """Of a clip that is not fetched ahead. It must not be changed."""
        if not self._keeps_clips:
            return self._decoded(clip, start, size)
        if clip not in self._kept:
            self._kept[clip] = self._decoded(clip, 0, int(self.frames[clip]))
        return self._kept[clip][start : start + size]


class Wish(NamedTuple):
    """Spans of a donor's clips. A row that has several gets them in this order."""

    donor: Donor
    rows: Ints
    clip: Ints
    start: Ints
    size: Ints


ClipReader = Callable[[], Floats]  # It decodes only when it is called.
RowClips = Mapping[Donor, list[ClipReader]]  # What one row has wished for.
