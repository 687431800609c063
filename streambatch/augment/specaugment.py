"""SpecAugment (Park et al. 2019), with Lhotse's arguments and defaults."""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch

from streambatch.arrays import Ints
from streambatch.augment.transform import Example, Transform, chosen_axis, uniform_below
from streambatch.errors import OptionError, fraction, whole
from streambatch.fields.base import Form
from streambatch.plan.rows import Axis
from streambatch.storage.settings import Storage

# Keys' cubic convolution with a = -0.75, as torch's bicubic has it: the four weights as polynomials in the offset.
_CUBIC = np.array([[0, 1, 0, 0], [-0.75, 0, 0.75, 0], [1.5, -2.25, 1.5, -0.75], [-0.75, 1.25, -1.25, 0.75]], np.float32)


def warp(features: Ints, centre: int, moved: int) -> Ints:
    """Moves frame `centre` to `moved`, stretching the frames on either side of it."""
    taps, offsets = [], []
    for first, old, new in ((0, centre, moved), (centre, len(features) - centre, len(features) - moved)):
        below, offset = np.divmod((np.arange(new) + 0.5) * (old / new) - 0.5, 1)
        taps.append(first + (below.astype(np.int64)[:, None] + np.arange(-1, 3)).clip(0, old - 1))
        offsets.append(offset.astype(np.float32))
    t = np.concatenate(offsets)[:, None]
    weights = torch.from_numpy(((_CUBIC[3] * t + _CUBIC[2]) * t + _CUBIC[1]) * t + _CUBIC[0])
    table, rows = torch.from_numpy(np.ascontiguousarray(features, np.float32)), torch.from_numpy(np.concatenate(taps))
    return torch.nn.functional.embedding_bag(rows, table, per_sample_weights=weights, mode="sum").numpy()


class SpecAugment(Transform):
    """With probability `p`, warps time and then masks bands and spans with the row's mean. Padding plays no part.

    If the example has supervisions, each is warped on its own, so that they stay aligned.
    """

    thread_safe = True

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
        field: str | None = None,
    ) -> None:
        super().__init__()
        self.warp = whole("time_warp_factor", time_warp_factor or 0, 0)
        self.bands = (
            whole("num_feature_masks", num_feature_masks, 0),
            whole("features_mask_size", features_mask_size, 0),
        )
        self.spans = whole("num_frame_masks", num_frame_masks, 0), whole("frames_mask_size", frames_mask_size, 0)
        self.most, self.p, self.field = (
            fraction("max_frames_mask_fraction", max_frames_mask_fraction),
            fraction("p", p),
            field,
        )

    def prepared(self, axes: Sequence[Axis], forms: Mapping[str, Form], storage: Storage) -> Self:
        axis, ready = chosen_axis(self.field, axes, self), copy.copy(self)
        if forms[axis.name].dtype and (len(forms[axis.name].shape) != 1 or (axis.audio and axis.hop == 1)):
            raise OptionError(
                f"SpecAugment needs (T, F) features, which {axis.name!r} is not. Use sb.Fbank, or name one with field=."
            )
        ready.field = axis.name
        return ready

    def _warp(self, features: Ints, rng: np.random.Generator) -> None:
        if self.warp and len(features) > 2 * self.warp + 1:
            centre = self.warp + 1 + uniform_below(rng, len(features) - 2 * self.warp - 1)
            features[...] = warp(features, centre, centre - self.warp + uniform_below(rng, 2 * self.warp + 1))

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        name = self.field or ""
        features = example.frames(name)[: example.lens.get(name)]
        if rng.random() >= self.p or not len(features):
            return
        segments, rate = (
            [segment for timed in example.timed[:1] for segment in example[timed] or ()],
            example.rates[name],
        )
        # Overlapping supervisions are cut at each other's edges, which then all stay in place.
        edges = sorted(
            {max(round(time * rate), 0) for s in segments for time in (s["start"], s["start"] + s["duration"])}
        )
        for low, high in itertools.pairwise(edges) if segments else [(0, len(features))]:
            self._warp(features[low:high], rng)
        mean, allowed = features.mean(dtype=np.float32), self.most * len(features)
        count = min(self.spans[0], math.ceil(allowed / max(self.spans[1], 1)))
        for view, masks, size in (
            (features.T, *self.bands),
            (features, count, min(self.spans[1], int(allowed // max(count, 1)))),
        ):
            for _ in range(masks):
                width = uniform_below(rng, min(size, len(view)))
                start = uniform_below(rng, len(view) - width + 1)
                view[start : start + width] = mean
