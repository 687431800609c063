"""Lhotse's batch shapes, as `collate_fn`s: K2 speech recognition, unsupervised and diarization."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from streambatch.arrays import Floats
from streambatch.collate.arrays import IGNORE_INDEX
from streambatch.errors import ExampleError, OptionError, choices
from streambatch.fields.framing import Framing
from streambatch.fields.supervisions import Segment
from streambatch.read.batch import Batch
from streambatch.toolkits.cuts import Cut, Supervision, cuts_of, segments_of
from streambatch.toolkits.frames import BatchField, Piece, lead_of

__all__ = [
    "Cut",
    "DiarizationCollater",
    "K2Collater",
    "Supervision",
    "speakers_feature_mask",
    "supervision_to_frames",
    "unsupervised",
]

_OVERRUN = 0.002  # Seconds by which a supervision may outlast its cut.
_USUAL_RATE = 16_000


def supervision_to_frames(
    supervision: Segment, frame_shift: float, sampling_rate: float, max_frames: int | None = None
) -> tuple[int, int]:
    """First frame and number of frames. Half a frame rounds up, and the span is clipped to `max_frames`."""
    hop = round(frame_shift * sampling_rate)
    framing = Framing.kaldi(hop, width=hop)  # The width has no say in the count.

    def frames(seconds: float) -> int:
        return framing.frames(round(seconds * sampling_rate))

    start = frames(supervision["start"])
    stop = start + frames(supervision["duration"])
    limit = stop if max_frames is None else max_frames
    first = max(min(start, limit), 0)
    last = max(min(stop, limit), 0)
    return first, last - first


def _numbered(speakers: Iterable[str]) -> dict[str, int]:
    return {name: row for row, name in enumerate(sorted(set(speakers)))}


def speakers_feature_mask(
    supervisions: Sequence[Segment],
    num_frames: int,
    frame_shift: float,
    speaker_to_idx_map: Mapping[str, int] | None = None,
    min_speaker_dim: int | None = None,
) -> Floats:
    """float64 (S, T): 1 where a speaker talks. Speakers follow the map, or else their names' order."""
    if any(segment.get("speaker") is None for segment in supervisions):
        raise ExampleError("A supervision has no speaker. Add one to each.")
    rows = speaker_to_idx_map or _numbered(segment["speaker"] for segment in supervisions)
    speakers = max(rows.values(), default=-1) + 1
    mask = np.zeros((max(speakers, min_speaker_dim or 0), num_frames))
    for segment in supervisions:
        speaker = segment["speaker"]
        if speaker not in rows:
            raise OptionError(f"The speaker {speaker!r} is not among the global ones. {choices(speaker, rows)}")
        end = round(segment["start"] + segment["duration"], 8)  # As Lhotse rounds it.
        first = max(round(segment["start"] / frame_shift), 0)
        last = max(round(end / frame_shift), 0)
        mask[rows[speaker], first:last] = 1
    return mask


def _int32(values: Iterable[int]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def _rate_behind(frame_shift: float) -> float:
    """A sampling rate at which a frame is a whole number of samples. Any other would make times drift."""
    hop = frame_shift * _USUAL_RATE
    return _USUAL_RATE if math.isclose(hop, round(hop)) else math.ceil(hop) / frame_shift


def _longest_first(batch: Mapping[str, Any]) -> Batch:
    own = copy.copy(batch) if isinstance(batch, Batch) else Batch(batch)
    if "cu_seqlens" in own:
        return own
    ordered, _ = own.longest_first(lead_of(own).name)
    return ordered


def _lead_in_rows(batch: Mapping[str, Any]) -> BatchField:
    """Lhotse has features as (B, T, F), and audio as (B, T) or (B, C, T)."""
    lead = lead_of(batch)
    if lead.is_flat:
        raise OptionError("This batch shape needs rows. Give sb.Packing a row_frames.")
    return lead if lead.is_waveform else lead.time_before_channels()


class _Span(NamedTuple):
    """Where one supervision lies in a batch."""

    example: int
    row: int
    start: int
    length: int
    segment: Segment  # Its times count from the start of the row.


@dataclass(frozen=True)
class K2Collater:
    """`inputs`, longest row first, and `supervisions` with one entry per supervision.

    Supervisions come from the field of that name, or else each example's `text` spans it. Where both are there, they
    must agree. The lead gives `start_frame` and `num_frames`, or if it is audio, `start_sample` and `num_samples`.

    Args:
        frame_shift: The seconds between two frames of features. By default the lead's own.
        sampling_rate: Of the audio, by default the lead's own, or of the audio that the features were computed from.
        return_cuts: Adds `cut`: for each supervision, its example as a `Cut`.
        return_words: Adds `word`, `word_start` and `word_end`, in frames, from each supervision's "word" alignment.
        audio: Whether the lead is audio. By default it is if it comes from `sb.Audio`, or its shape is (B, T).
    """

    frame_shift: float | None = None
    sampling_rate: int | None = None
    _: KW_ONLY
    return_cuts: bool = False
    return_words: bool = False
    audio: bool | None = None

    def __call__(self, given: Mapping[str, Any]) -> Batch:
        batch = _longest_first(given)
        if "supervisions" not in batch and not isinstance(batch.get("text"), list):
            raise OptionError(
                f"K2Collater needs a field called 'supervisions' or 'text', but the batch has {list(batch)}."
            )
        lead = self._lead(batch)
        spans = self._spans(batch, lead)
        unit = "sample" if lead.is_waveform else "frame"
        supervisions: dict[str, Any] = {
            "sequence_idx": _int32(span.row for span in spans),
            f"start_{unit}": _int32(span.start for span in spans),
            f"num_{unit}s": _int32(span.length for span in spans),
            "text": [span.segment.get("text") for span in spans],
        }
        if self.return_cuts:
            cuts = cuts_of(batch, lead)
            supervisions["cut"] = [cuts[span.example] for span in spans]
        if self.return_words:
            supervisions |= self._words(batch["keys"], spans, lead)
        return Batch(inputs=lead.values, supervisions=supervisions, keys=batch["keys"], repeated=batch.get("repeated"))

    def _lead(self, batch: Batch) -> BatchField:
        lead = _lead_in_rows(batch)
        is_waveform = lead.is_waveform if self.audio is None else self.audio
        frame_rate = 1 / self.frame_shift if self.frame_shift else None
        rate = self.sampling_rate if is_waveform else frame_rate
        return lead._replace(is_waveform=is_waveform, rate=rate or lead.rate)

    def _sampling_rate(self, lead: BatchField) -> float:
        if lead.is_waveform:
            return lead.known_rate()
        return self.sampling_rate or _rate_behind(1 / lead.known_rate())

    def _spans(self, batch: Batch, lead: BatchField) -> list[_Span]:
        spans = []
        for example, (piece, segments) in enumerate(zip(lead.pieces, segments_of(batch, lead), strict=True)):
            for segment in segments:
                start, length = self._frames(batch["keys"][example], segment, piece, lead)
                spans.append(_Span(example, piece.row, start, length, segment))
        return spans

    def _frames(self, key: str, segment: Segment, piece: Piece, lead: BatchField) -> tuple[int, int]:
        if "start" not in segment:
            return piece.offset, piece.length
        shift = 1 / lead.known_rate()
        earliest = piece.offset * shift - _OVERRUN
        latest = (piece.end + 0.5) * shift + _OVERRUN  # A length in frames is rounded, by up to half a frame.
        if not earliest <= segment["start"] <= latest - segment["duration"]:
            raise ExampleError(
                f"Example {key!r}: the supervision {segment} reaches outside its "
                f"{piece.length * shift:g} s. Trim it, or check frame_shift and sampling_rate."
            )
        return supervision_to_frames(segment, shift, self._sampling_rate(lead), piece.end)

    def _words(self, keys: Sequence[str], spans: Sequence[_Span], lead: BatchField) -> dict[str, list[list[Any]]]:
        if lead.is_waveform and not self.frame_shift:
            raise OptionError("Words are counted in frames, which audio does not have. Give K2Collater a frame_shift.")
        shift = self.frame_shift or 1 / lead.known_rate()
        sampling_rate = self._sampling_rate(lead)

        def frame(seconds: float) -> int:
            return supervision_to_frames({"start": seconds, "duration": 0}, shift, sampling_rate)[0]

        tiers = []
        for span in spans:
            alignment = Supervision(span.segment).alignment or {}
            if "word" not in alignment:
                raise ExampleError(
                    f"Example {keys[span.example]!r} has a supervision with no 'word' alignment. "
                    "Add one, or leave out return_words."
                )
            tiers.append(alignment["word"])
        return {
            "word": [[word.symbol for word in words] for words in tiers],
            "word_start": [[frame(word.start) for word in words] for words in tiers],
            "word_end": [[frame(word.end) for word in words] for words in tiers],
        }


def unsupervised(batch: Mapping[str, Any]) -> Batch:
    """`cuts`, and the lead as `audio` if it is a waveform, else as `features`, with int32 lengths."""
    lead = _lead_in_rows(batch)
    name = "audio" if lead.is_waveform or lead.name == "audio" else "features"
    return Batch({"cuts": cuts_of(batch, lead), name: lead.values, f"{name}_lens": _int32(lead.row_lens())})


class DiarizationCollater:
    """`features`, `features_lens` and `speaker_activity` (B, S, T), with -100 for absent speakers and padding.

    Args:
        frame_shift: The seconds between two frames of activity. By default it has the lead's frames, or samples. For
            features it must be their own shift. For audio it may be any, such as that of the model's output.
        min_speaker_dim: The least number of speakers' rows that each example has.
        speakers: Names, or a map from names to row numbers. With them, every example has a row for each.
    """

    def __init__(
        self,
        frame_shift: float | None = None,
        *,
        min_speaker_dim: int | None = None,
        speakers: Iterable[str] | Mapping[str, int] | None = None,
    ) -> None:
        self.frame_shift = frame_shift
        self.min_speaker_dim = min_speaker_dim
        self.speakers = speakers if isinstance(speakers, Mapping | None) else _numbered(speakers)

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        if "supervisions" not in batch:
            raise OptionError(
                f"DiarizationCollater needs a field called 'supervisions', but the batch has {list(batch)}."
            )
        lead = _lead_in_rows(batch)
        shift = self.frame_shift or 1 / lead.known_rate()
        hop = shift * lead.known_rate() if lead.is_waveform else 1

        def frames(lead_frames: int) -> int:
            return math.floor(round(lead_frames / hop, 6) + 0.5)  # Half a frame rounds up, as in Lhotse.

        rows = lead.rows()
        masks = [
            speakers_feature_mask(segments, frames(row.end), shift, self.speakers, self.min_speaker_dim)
            for segments, row in zip(batch["supervisions"], rows, strict=True)
        ]
        most_speakers = max(map(len, masks))
        activity = np.full((len(masks), most_speakers, frames(lead.width)), float(IGNORE_INDEX))
        for row, mask in zip(rows, masks, strict=True):
            own = slice(frames(row.offset), frames(row.end))
            activity[row.row, : len(mask), own] = mask[:, own]
        return Batch(
            features=lead.values,
            features_lens=_int32(lead.row_lens()),
            speaker_activity=torch.from_numpy(activity),
            keys=batch["keys"],
            repeated=batch.get("repeated"),
        )
