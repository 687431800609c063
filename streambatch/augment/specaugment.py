"""SpecAugment (Park et al. 2019), with Lhotse's arguments and defaults."""

import copy
import itertools
import math
import numbers
from typing import NamedTuple, Self

import numpy as np
import torch

from streambatch.arrays import AnyArray, Floats, Ints
from streambatch.augment.example import Example
from streambatch.augment.transform import Setting, Transform, uniform_below
from streambatch.errors import OptionError, fraction, whole

# Keys' cubic convolution with a = -0.75, as torch's bicubic has it: the four weights as polynomials in the offset.
_CUBIC = np.array([[0, 1, 0, 0], [-0.75, 0, 0.75, 0], [1.5, -2.25, 1.5, -0.75], [-0.75, 1.25, -1.25, 0.75]], np.float32)


class _Taps(NamedTuple):
    """What each new frame is interpolated from."""

    frames: Ints  # Four old ones.
    offset: Floats  # How far it lies past the second of them.


def _stretch(first: int, old: int, new: int) -> _Taps:
    """For making `new` frames of the `old` ones from `first` on."""
    position = (np.arange(new) + 0.5) * (old / new) - 0.5
    below, offset = np.divmod(position, 1)
    around = below.astype(np.int64)[:, None] + np.arange(-1, 3)
    return _Taps(first + around.clip(0, old - 1), offset.astype(np.float32))


def warp(features: AnyArray, centre: int, moved: int) -> Floats:
    """Moves frame `centre` to `moved`, stretching the frames on either side of it."""
    before = _stretch(0, centre, moved)
    after = _stretch(centre, len(features) - centre, len(features) - moved)
    frames = np.concatenate([before.frames, after.frames])
    offset = np.concatenate([before.offset, after.offset])[:, None]
    weights = ((_CUBIC[3] * offset + _CUBIC[2]) * offset + _CUBIC[1]) * offset + _CUBIC[0]
    table = np.ascontiguousarray(features, np.float32)
    # A weighted sum of rows, with no copy of each.
    warped = torch.nn.functional.embedding_bag(
        torch.from_numpy(frames), torch.from_numpy(table), per_sample_weights=torch.from_numpy(weights), mode="sum"
    )
    return warped.numpy()


def _mask(rows: AnyArray, count: int, size: int, value: np.floating, rng: np.random.Generator) -> None:
    """Fills `count` runs of fewer than `size` rows."""
    for _ in range(count):
        width = uniform_below(rng, min(size, len(rows)))
        start = uniform_below(rng, len(rows) - width + 1)
        rows[start : start + width] = value


def _fixed_frames(example: Example, name: str, length: int) -> list[int]:
    """The frames that warping leaves in place: the edges of all supervisions, or else those of the row."""
    segments = example[example.timed[0]] if example.timed else None
    if not segments:
        return [0, length]
    starts = [segment["start"] for segment in segments]
    ends = [segment["start"] + segment["duration"] for segment in segments]
    return sorted({max(round(time * example.rates[name]), 0) for time in starts + ends})


class SpecAugment(Transform):
    """Warps time, and then masks bands and spans. Padding plays no part.

    If the example has supervisions, each is warped on its own, so that they stay aligned.

    Args:
        time_warp_factor: The most frames by which a frame is moved. None or 0 turns warping off.
        num_feature_masks: The number of masked bands.
        features_mask_size: A band has fewer features than this.
        num_frame_masks: The most masked spans.
        frames_mask_size: A span has fewer frames than this.
        max_frames_mask_fraction: The spans together cover at most this part of a row.
        p: The probability that a row is changed.
        fill: The value of the masks, such as 0 in WeNet. By default it is the row's mean.
        field: The sequence to change. By default it is the lead.
    """

    thread_safe = True
    knows_padding = True

    def __init__(
        self,
        time_warp_factor: int | None = 80,
        num_feature_masks: int = 2,
        features_mask_size: int = 27,
        num_frame_masks: int = 10,
        frames_mask_size: int = 100,
        max_frames_mask_fraction: float = 0.15,
        p: float = 0.9,
        *,
        fill: float | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__()
        self.time_warp_factor = whole("time_warp_factor", time_warp_factor or 0, 0)
        self.num_feature_masks = whole("num_feature_masks", num_feature_masks, 0)
        self.features_mask_size = whole("features_mask_size", features_mask_size, 0)
        self.num_frame_masks = whole("num_frame_masks", num_frame_masks, 0)
        self.frames_mask_size = whole("frames_mask_size", frames_mask_size, 0)
        self.max_frames_mask_fraction = fraction("max_frames_mask_fraction", max_frames_mask_fraction)
        self.p = fraction("p", p)
        self.fill = fill
        self.field = field
        if fill is not None and not (isinstance(fill, numbers.Real) and math.isfinite(fill)):
            raise OptionError(f"fill must be a finite number, or None for the row's mean, not {fill!r}.")

    def prepared(self, setting: Setting) -> Self:
        axis = setting.axis(self.field, self)
        form = setting.forms[axis.name]
        is_waveform = axis.audio and axis.hop == 1
        if form.dtype and (len(form.shape) != 1 or is_waveform):
            raise OptionError(
                f"SpecAugment needs (T, F) features, which {axis.name!r} is not. Use sb.Fbank, or name one with field=."
            )
        ready = copy.copy(self)
        ready.field = axis.name
        return ready

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        name = self.field or example.lead
        features = example.frames(name)[: example.lens.get(name)]
        if rng.random() >= self.p or not len(features):
            return
        for low, high in itertools.pairwise(_fixed_frames(example, name, len(features))):
            self._warp(features[low:high], rng)
        fill = features.mean(dtype=np.float32) if self.fill is None else np.float32(self.fill)
        _mask(features.T, self.num_feature_masks, self.features_mask_size, fill, rng)
        allowed = self.max_frames_mask_fraction * len(features)
        spans = min(self.num_frame_masks, math.ceil(allowed / max(self.frames_mask_size, 1)))
        size = min(self.frames_mask_size, int(allowed // max(spans, 1)))
        _mask(features, spans, size, fill, rng)

    def _warp(self, features: AnyArray, rng: np.random.Generator) -> None:
        reach = self.time_warp_factor
        centres = len(features) - 2 * reach - 1
        if reach and centres > 0:
            centre = reach + 1 + uniform_below(rng, centres)
            moved = centre - reach + uniform_below(rng, 2 * reach + 1)
            features[...] = warp(features, centre, moved)
