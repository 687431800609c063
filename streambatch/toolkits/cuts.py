"""A batch's examples as Lhotse's cuts, as far as recipes read those. It needs no Lhotse."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from streambatch.errors import OptionError
from streambatch.fields.supervisions import Segment, moved
from streambatch.toolkits.frames import BatchField, Piece, timing_of

_LABELS = ("text", "speaker", "language", "gender")
_OF_SUPERVISIONS = ("id", "recording_id", "start", "duration", "channel", "alignment", "custom", *_LABELS)


class AlignmentItem(NamedTuple):
    """A word or phone, with times in seconds."""

    symbol: str
    start: float
    duration: float
    score: float | None = None

    @property
    def end(self) -> float:
        """In seconds."""
        return round(self.start + self.duration, 8)


class Supervision(dict[str, Any]):
    """A segment whose entries are attributes too, as in Lhotse. One of Lhotse's own that it lacks is None."""

    @property
    def end(self) -> float:
        """Seconds from the start of its cut."""
        return float(round(self.start + self.duration, 8))

    @property
    def alignment(self) -> dict[str, list[AlignmentItem]] | None:
        """Its words or phones, by name. Their times count from the start of the cut."""
        tiers = self.get("alignment")
        if tiers is None:
            return None
        return {name: [AlignmentItem(*item[:4]) for item in items] for name, items in tiers.items()}

    @property
    def custom(self) -> dict[str, Any]:
        """All entries that Lhotse has no name for."""
        others = {name: value for name, value in self.items() if name not in _OF_SUPERVISIONS}
        return {**(self.get("custom") or {}), **others}

    def __getattr__(self, name: str) -> Any:
        if name in ("start", "duration") and name not in self:
            raise OptionError(f"A supervision's {name} needs the lead's frame rate. Give its field a `rate`.")
        if name in _OF_SUPERVISIONS:
            return self.get(name)
        return _custom(self, name)


class Cut(dict[str, Any]):
    """An example's `key`, texts and values. They are attributes too, beside those that Lhotse's cuts have.

    Attributes:
        id: The example's key, which all its chunks share.
        supervisions: With times that count from the start of this cut.
        num_samples, sampling_rate: None unless the lead is audio.
        num_frames, frame_shift: None unless the lead is features.
    """

    id: str
    supervisions: list[Supervision]
    num_samples: int | None
    num_frames: int | None
    sampling_rate: int | None
    frame_shift: float | None
    _span: tuple[float, float] | None  # The start and the duration, if the lead has a rate.

    def _times(self) -> tuple[float, float]:
        if self._span is None:
            raise OptionError(f"The times of the cut {self.id!r} need the lead's frame rate. Give its field a `rate`.")
        return self._span

    @property
    def start(self) -> float:
        """Seconds from the start of the example, which only a chunk has."""
        return self._times()[0]

    @property
    def duration(self) -> float:
        """Seconds that the lead lasts in this batch."""
        return self._times()[1]

    @property
    def end(self) -> float:
        """Seconds from the start of the example."""
        return round(self.start + self.duration, 8)

    @property
    def custom(self) -> dict[str, Any]:
        """Its texts and values."""
        return {name: value for name, value in self.items() if name not in ("key", "supervisions")}

    def has_custom(self, name: str) -> bool:
        """Whether it has a text or value of this name."""
        return self.custom.get(name) is not None

    def __getattr__(self, name: str) -> Any:
        return _custom(self, name)


def _custom(owner: Cut | Supervision, name: str) -> Any:
    custom = owner.custom
    if name not in custom:
        raise AttributeError(f"This {type(owner).__name__} has no {name!r}. It has the batch's fields: {list(custom)}.")
    return custom[name]


def _by_example(by_row: list[list[Segment]], lead: BatchField) -> list[list[Segment]]:
    """A packed row holds the segments of all its examples."""
    found: list[list[Segment]] = [[] for _ in lead.pieces]
    for row, segments in enumerate(by_row):
        examples = [at for at, piece in enumerate(lead.pieces) if piece.row == row]
        for segment in segments:
            owner = examples[0]
            for later in examples[1:]:
                if lead.pieces[later].offset <= segment["start"] * lead.known_rate() + 0.5:
                    owner = later
            found[owner].append(segment)
    return found


def _check_agreement(key: str, text: str, segments: list[Segment], *, is_whole: bool) -> None:
    """A join or a transform may have changed either one, and nothing tells which."""
    whole = " ".join(text.split())
    parts = [" ".join(segment["text"].split()) for segment in segments if segment.get("text")]
    agrees = " ".join(parts) == whole if is_whole else all(part in whole for part in parts)
    if not agrees:
        raise OptionError(
            f"Example {key!r} has the text {whole!r:.80}, but its supervisions say {parts!r:.80}. "
            "Give the dataset `fields` with only the one that you want, 'text' or 'supervisions'."
        )


def segments_of(batch: Mapping[str, Any], lead: BatchField, *, checked: bool = True) -> list[list[Segment]]:
    """Each example's segments, timed from the start of its row. One with no times stands for the whole example."""
    count = len(lead.pieces)
    labels = {name: batch[name] for name in _LABELS if isinstance(batch.get(name), list)}
    untimed = [{name: column[example] for name, column in labels.items()} for example in range(count)]
    if "supervisions" not in batch:
        return [[segment] if labels else [] for segment in untimed]
    is_whole = "starts" not in batch
    found = _by_example(batch["supervisions"], lead)
    for key, segments, own in zip(batch["keys"], found, untimed, strict=True):
        if not own.get("text"):
            continue
        if not segments and is_whole:  # As when plain transcripts are mixed with cuts.
            segments.append(own)
        elif checked:
            _check_agreement(key, own["text"], segments, is_whole=is_whole)
    return found


def _entries(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each example: its key, and its texts and values."""
    count = len(batch["keys"])
    columns = {"key": batch["keys"]}
    for name, value in batch.items():
        if isinstance(value, list) and len(value) == count and name not in ("keys", "supervisions"):
            columns[name] = value
        elif getattr(value, "shape", ()) == (count,):
            columns[name] = value.tolist()
    return [{name: column[example] for name, column in columns.items()} for example in range(count)]


def _supervision(key: str, number: int, segment: Segment, piece: Piece, rate: float | None) -> Supervision:
    if rate and "start" in segment:
        (segment,) = moved([segment], shift=-piece.offset / rate)
    elif rate:
        segment = {"start": 0.0, "duration": piece.length / rate, **segment}
    return Supervision({"id": f"{key}-{number}", "recording_id": key, "channel": 0, **segment})


def _cut(entries: dict[str, Any], segments: list[Segment], piece: Piece, start: int, lead: BatchField) -> Cut:
    rate = lead.rate
    cut = Cut(entries)
    cut.id = entries["key"]
    cut.supervisions = [_supervision(cut.id, number, segment, piece, rate) for number, segment in enumerate(segments)]
    cut.num_samples = piece.length if lead.is_waveform else None
    cut.num_frames = None if lead.is_waveform else piece.length
    cut.sampling_rate = round(rate) if rate and lead.is_waveform else None
    cut.frame_shift = 1 / rate if rate and not lead.is_waveform else None
    cut._span = (start / rate, piece.length / rate) if rate else None
    return cut


def cuts_of(batch: Mapping[str, Any], lead: BatchField) -> list[Cut]:
    """One for each example. Each has both its text and its supervisions, so these need not agree."""
    is_chunked = "starts" in batch and timing_of(batch, lead.name).has_starts
    starts = batch["starts"].tolist() if is_chunked else [0] * len(lead.pieces)
    parts = zip(_entries(batch), segments_of(batch, lead, checked=False), lead.pieces, starts, strict=True)
    cuts = [_cut(entries, segments, piece, start, lead) for entries, segments, piece, start in parts]
    if "supervisions" in batch:
        for cut in cuts:
            cut["supervisions"] = cut.supervisions
    return cuts
