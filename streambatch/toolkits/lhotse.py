"""Lhotse's batch shapes, as `collate_fn`s: K2 speech recognition, unsupervised and diarization."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from streambatch.arrays import Floats
from streambatch.collate.arrays import IGNORE_INDEX
from streambatch.errors import ExampleError, OptionError, choices
from streambatch.fields.infer import sequence_names
from streambatch.fields.supervisions import Segment
from streambatch.read.batch import Batch

_OVERRUN = 0.002  # Seconds by which a supervision may outlast its cut.


def supervision_to_frames(
    supervision: Segment, frame_shift: float, sampling_rate: int, max_frames: int | None = None
) -> tuple[int, int]:
    """First frame and number of frames. Half a frame rounds up, and the span is clipped to `max_frames`."""
    hop = round(frame_shift * sampling_rate)

    def frames(seconds: float) -> int:
        return (round(seconds * sampling_rate) + hop // 2) // hop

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


class _Piece(NamedTuple):
    """Where one example's frames lie in a batch."""

    row: int
    offset: int
    length: int


def _pieces(batch: Mapping[str, Any], name: str) -> list[_Piece]:
    lens = batch[f"{name}_lens"].tolist()
    if f"{name}_cu_seqlens" not in batch:
        return [_Piece(row, 0, length) for row, length in enumerate(lens)]
    if "rows" not in batch:
        raise OptionError("This batch shape needs rows. Give sb.Packing a row_frames.")
    return list(map(_Piece, batch["rows"].tolist(), batch[f"{name}_offsets"].tolist(), lens))


def _row_lens(pieces: Sequence[_Piece]) -> list[int]:
    """The frames in use in each row, which ends with its last piece."""
    ends = {piece.row: piece.offset + piece.length for piece in pieces}
    return list(ends.values())


def _int32(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _cuts(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each example: its key, and its texts and values."""
    count = len(batch["keys"])
    columns = {"key": batch["keys"]}
    for name, value in batch.items():
        if isinstance(value, list) and len(value) == count and name != "keys":
            columns[name] = value
    for name, value in batch.items():
        if getattr(value, "shape", ()) == (count,):
            columns[name] = value.tolist()
    return [{name: column[example] for name, column in columns.items()} for example in range(count)]


class _Supervision(NamedTuple):
    example: int
    row: int
    start: int
    length: int
    text: str | None


def _example_at(pieces: Sequence[_Piece], row: int, frame: int) -> int:
    """The example that holds a frame of a packed row. The frame may have been rounded down by one."""
    return max(at for at, piece in enumerate(pieces) if piece.row == row and piece.offset <= frame + 1)


@dataclass(frozen=True)
class K2Collater:
    """`inputs`, longest row first, and `supervisions` with one entry per supervision.

    Supervisions come from the field of that name, or else each example's `text` spans it. The lead gives
    `start_frame` and `num_frames`, or if it is audio, `start_sample` and `num_samples`.

    Args:
        frame_shift: The seconds between two frames of features.
        sampling_rate: Of the audio, or of the audio that the features were computed from.
        return_cuts: Adds `cut`: for each supervision, a dict with its example's key, texts and values.
        audio: Whether the lead is audio. By default it is if its shape is (B, T).
    """

    frame_shift: float = 0.01
    sampling_rate: int = 16_000
    _: KW_ONLY
    return_cuts: bool = False
    audio: bool | None = None

    def __call__(self, given: Mapping[str, Any]) -> Batch:
        lead = sequence_names(given)[0]
        batch = Batch(given)
        if "cu_seqlens" not in batch:
            batch, _ = batch.longest_first(lead)
        is_audio = batch[lead].ndim == 2 if self.audio is None else self.audio
        found = self._supervisions(batch, _pieces(batch, lead), is_audio=is_audio)
        unit = "sample" if is_audio else "frame"
        supervisions: dict[str, Any] = {
            "sequence_idx": _int32([one.row for one in found]),
            f"start_{unit}": _int32([one.start for one in found]),
            f"num_{unit}s": _int32([one.length for one in found]),
            "text": [one.text for one in found],
        }
        if self.return_cuts:
            cuts = _cuts(batch)
            supervisions["cut"] = [cuts[one.example] for one in found]
        return Batch(inputs=batch[lead], supervisions=supervisions, keys=batch["keys"], repeated=batch.get("repeated"))

    def _supervisions(self, batch: Batch, pieces: Sequence[_Piece], *, is_audio: bool) -> list[_Supervision]:
        if "supervisions" in batch:
            shift = 1 / self.sampling_rate if is_audio else self.frame_shift
            return list(self._timed(batch, pieces, shift))
        if not isinstance(batch.get("text"), list):
            raise OptionError(
                f"K2Collater needs a field called 'supervisions' or 'text', but the batch has {list(batch)}."
            )
        return [
            _Supervision(example, piece.row, piece.offset, piece.length, batch["text"][example])
            for example, piece in enumerate(pieces)
        ]

    def _timed(self, batch: Batch, pieces: Sequence[_Piece], shift: float) -> Iterator[_Supervision]:
        lens = _row_lens(pieces)
        for row, segments in enumerate(batch["supervisions"]):
            latest_end = (lens[row] + 0.5) * shift + _OVERRUN  # A length in frames is rounded, by up to half a frame.
            for segment in segments:
                start, length = supervision_to_frames(segment, shift, self.sampling_rate, lens[row])
                example = _example_at(pieces, row, start) if "rows" in batch else row
                if not -_OVERRUN <= segment["start"] <= latest_end - segment["duration"]:
                    raise ExampleError(
                        f"Example {batch['keys'][example]!r}: the supervision {segment} reaches outside its "
                        f"{lens[row] * shift:g} s. Trim it, or check frame_shift and sampling_rate."
                    )
                yield _Supervision(example, row, start, length, segment.get("text"))


def unsupervised(batch: Mapping[str, Any]) -> Batch:
    """`cuts`, and the lead as `audio` if it is (B, T), else as `features`, with int32 lengths."""
    lead = sequence_names(batch)[0]
    name = "audio" if batch[lead].ndim == 2 or lead == "audio" else "features"
    lens = _row_lens(_pieces(batch, lead))
    return Batch({"cuts": _cuts(batch), name: batch[lead], f"{name}_lens": _int32(lens)})


class DiarizationCollater:
    """`features`, `features_lens` and `speaker_activity` (B, S, T), with -100 for absent speakers and padding.

    Args:
        frame_shift: The seconds between two frames of features.
        min_speaker_dim: The least number of speakers' rows that each example has.
        speakers: Names, or a map from names to row numbers. With them, every example has a row for each.
    """

    def __init__(
        self,
        frame_shift: float = 0.01,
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
        lead = sequence_names(batch)[0]
        lens = _row_lens(_pieces(batch, lead))
        masks = [
            speakers_feature_mask(segments, length, self.frame_shift, self.speakers, self.min_speaker_dim)
            for segments, length in zip(batch["supervisions"], lens, strict=True)
        ]
        most_speakers = max(map(len, masks))
        activity = np.full((len(masks), most_speakers, batch[lead].shape[1]), float(IGNORE_INDEX))
        for row, mask in enumerate(masks):
            speakers, frames = mask.shape
            activity[row, :speakers, :frames] = mask
        return Batch(
            features=batch[lead],
            features_lens=_int32(lens),
            speaker_activity=torch.from_numpy(activity),
            keys=batch["keys"],
            repeated=batch.get("repeated"),
        )
