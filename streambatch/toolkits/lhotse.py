"""Lhotse's batch shapes, as `collate_fn`s: K2 speech recognition, unsupervised and diarization."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from streambatch.arrays import Ints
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
    start, count = ((round(supervision[name] * sampling_rate) + hop // 2) // hop for name in ("start", "duration"))
    limit = start + count if max_frames is None else max_frames
    first, last = (min(max(frame, 0), max(limit, 0)) for frame in (start, start + count))
    return first, last - first


def speakers_feature_mask(
    supervisions: Sequence[Segment],
    num_frames: int,
    frame_shift: float,
    speaker_to_idx_map: Mapping[str, int] | None = None,
    min_speaker_dim: int | None = None,
) -> Ints:
    """float64 (S, T): 1 where a speaker talks. Speakers follow the map, or else their names' order."""
    if not all(segment.get("speaker") is not None for segment in supervisions):
        raise ExampleError("A supervision has no speaker. Add one to each.")
    rows = speaker_to_idx_map or {name: row for row, name in enumerate(sorted({s["speaker"] for s in supervisions}))}
    mask = np.zeros((max(max(rows.values(), default=-1) + 1, min_speaker_dim or 0), num_frames))
    for segment in supervisions:
        if segment["speaker"] not in rows:
            raise OptionError(
                f"The speaker {segment['speaker']!r} is not among the global ones. {choices(segment['speaker'], rows)}"
            )
        low, high = (
            max(round(time / frame_shift), 0)
            for time in (segment["start"], round(segment["start"] + segment["duration"], 8))
        )
        mask[rows[segment["speaker"]], low:high] = 1
    return mask


def _row_lens(batch: Mapping[str, Any], name: str) -> list[int]:
    """The frames in use in each row."""
    if "cu_seqlens" not in batch:
        return list(batch[f"{name}_lens"].tolist())
    if "rows" not in batch:
        raise OptionError("This batch shape needs rows. Give sb.Packing a row_frames.")
    return list(
        dict(
            zip(batch["rows"].tolist(), (batch[f"{name}_offsets"] + batch[f"{name}_lens"]).tolist(), strict=True)
        ).values()
    )


def _cuts(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each example: its key, and its texts and values."""
    count = len(batch["keys"])
    columns = {
        name: value
        for name, value in batch.items()
        if isinstance(value, list) and len(value) == count and name != "keys"
    }
    columns |= {name: value.tolist() for name, value in batch.items() if getattr(value, "shape", ()) == (count,)}
    return [
        {"key": key, **{name: column[at] for name, column in columns.items()}} for at, key in enumerate(batch["keys"])
    ]


@dataclass(frozen=True)
class K2Collater:
    """`inputs`, longest row first, and `supervisions` with one entry per supervision.

    Supervisions come from the field of that name, or else each example's `text` spans it. The lead gives
    `start_frame` and `num_frames`, or if it is audio, `start_sample` and `num_samples`.
    """

    frame_shift: float = 0.01
    sampling_rate: int = 16_000
    _: KW_ONLY
    return_cuts: bool = False
    audio: bool | None = None  # By default, a lead of shape (B, T) is audio.

    def __call__(self, given: Mapping[str, Any]) -> Batch:
        lead = sequence_names(given)[0]
        batch = Batch(given) if "cu_seqlens" in given else Batch(given).longest_first(lead)[0]
        audio, lens = batch[lead].ndim == 2 if self.audio is None else self.audio, _row_lens(batch, lead)
        shift, rows = (
            1 / self.sampling_rate if audio else self.frame_shift,
            batch.get("rows", torch.arange(len(lens))).tolist(),
        )
        offsets = batch.get(f"{lead}_offsets", torch.zeros(len(lens), dtype=torch.int64)).tolist()
        entries: list[tuple[int, int, int, str | None, int]] = []  # Row, start, count, text and example.
        if "supervisions" in batch:
            for row, segments in enumerate(batch["supervisions"]):
                for segment in segments:
                    start, count = supervision_to_frames(segment, shift, self.sampling_rate, lens[row])
                    example = (
                        max(at for at, own in enumerate(rows) if own == row and offsets[at] <= start + 1)
                        if "rows" in batch
                        else row
                    )
                    # A length in frames is rounded, by up to half a frame.
                    if not -_OVERRUN <= segment["start"] <= (lens[row] + 0.5) * shift + _OVERRUN - segment["duration"]:
                        raise ExampleError(
                            f"Example {batch['keys'][example]!r}: the supervision {segment} reaches outside its "
                            f"{lens[row] * shift:g} s. Trim it, or check frame_shift and sampling_rate."
                        )
                    entries.append((row, start, count, segment.get("text"), example))
        elif isinstance(batch.get("text"), list):
            entries = list(
                zip(rows, offsets, batch[f"{lead}_lens"].tolist(), batch["text"], range(len(rows)), strict=True)
            )
        else:
            raise OptionError(
                f"K2Collater needs a field called 'supervisions' or 'text', but the batch has {list(batch)}."
            )
        names = ("sequence_idx", *(("start_sample", "num_samples") if audio else ("start_frame", "num_frames")))
        supervisions: dict[str, Any] = {
            name: torch.tensor([entry[at] for entry in entries], dtype=torch.int32) for at, name in enumerate(names)
        }
        supervisions["text"] = [entry[3] for entry in entries]
        if self.return_cuts:
            cuts = _cuts(batch)
            supervisions["cut"] = [cuts[entry[4]] for entry in entries]
        return Batch(inputs=batch[lead], supervisions=supervisions, keys=batch["keys"], repeated=batch.get("repeated"))


def unsupervised(batch: Mapping[str, Any]) -> Batch:
    """`cuts`, and the lead as `audio` if it is (B, T), else as `features`, with int32 lengths."""
    lead = sequence_names(batch)[0]
    name = "audio" if batch[lead].ndim == 2 or lead == "audio" else "features"
    return Batch(
        {
            "cuts": _cuts(batch),
            name: batch[lead],
            f"{name}_lens": torch.tensor(_row_lens(batch, lead), dtype=torch.int32),
        }
    )


class DiarizationCollater:
    """`features`, `features_lens` and `speaker_activity` (B, S, T), with -100 for absent speakers and padding.

    With `speakers`, a list or a map to row numbers, every example has a row for each of them.
    """

    def __init__(
        self,
        frame_shift: float = 0.01,
        *,
        min_speaker_dim: int | None = None,
        speakers: Iterable[str] | Mapping[str, int] | None = None,
    ) -> None:
        self.frame_shift, self.min_speaker_dim = frame_shift, min_speaker_dim
        self.speakers = (
            speakers
            if isinstance(speakers, Mapping | None)
            else {name: row for row, name in enumerate(sorted(set(speakers)))}
        )

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        if "supervisions" not in batch:
            raise OptionError(
                f"DiarizationCollater needs a field called 'supervisions', but the batch has {list(batch)}."
            )
        lead = sequence_names(batch)[0]
        lens = _row_lens(batch, lead)
        masks = [
            speakers_feature_mask(segments, length, self.frame_shift, self.speakers, self.min_speaker_dim)
            for segments, length in zip(batch["supervisions"], lens, strict=True)
        ]
        activity = np.full((len(masks), max(map(len, masks)), batch[lead].shape[1]), float(IGNORE_INDEX))
        for row, mask in zip(activity, masks, strict=True):
            row[: len(mask), : mask.shape[1]] = mask
        return Batch(
            features=batch[lead],
            features_lens=torch.tensor(lens, dtype=torch.int32),
            speaker_activity=torch.from_numpy(activity),
            keys=batch["keys"],
            repeated=batch.get("repeated"),
        )
