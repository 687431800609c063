"""Speed and volume."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from streambatch.augment.example import Example
from streambatch.augment.transform import Range, Setting, Transform
from streambatch.errors import OptionError, fraction, positive
from streambatch.fields.audio import resample
from streambatch.fields.supervisions import moved
from streambatch.plan.rows import NORMAL_SPEED, before_speed, stretched

_SLOWEST = NORMAL_SPEED // 10
_FASTEST = NORMAL_SPEED * 10


class _OnAudio(Transform):
    """A transform of every field that is read from audio."""

    thread_safe = True

    def __init__(self) -> None:
        super().__init__(stage="waveform")
        self._names: list[str] = []

    def prepared(self, setting: Setting) -> Self:
        axes = setting.axes
        ready = copy.copy(self)
        ready._names = [axis.name for axis in axes if axis.audio]
        if not ready._names:
            raise OptionError(
                f"{self} needs audio, but the fields are {[axis.name for axis in axes]}. Use sb.Audio or sb.Fbank."
            )
        return ready


class Speed(_OnAudio):
    """Resamples all audio, which changes length and pitch, and moves supervisions along.

    Args:
        factors: The speeds, from 0.1 to 10. The planner draws one for each row, so limits hold.
    """

    def __init__(self, factors: float | Sequence[float] = (0.9, 1.0, 1.1)) -> None:
        super().__init__()
        checked = [positive("A speed factor", factor) for factor in np.ravel(factors).tolist()]
        self.speeds = tuple(round(factor * NORMAL_SPEED) for factor in checked)
        if not self.speeds or min(self.speeds) < _SLOWEST or max(self.speeds) > _FASTEST:
            raise OptionError(f"Speed needs factors between 0.1 and 10, not {factors}.")

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        if not self._names:
            raise OptionError("The planner draws speeds, so Speed must be an item of `transforms` itself.")
        if example.speed == NORMAL_SPEED:
            return
        for name in self._names:
            samples = np.ascontiguousarray(example[name].T, np.float32)
            count = stretched(len(samples), example.speed)
            if name in example.crop and len(samples) == before_speed(example.crop[name], example.speed):
                count = example.crop[name]  # Slowing down may give a little more than a full crop.
            out = np.empty((count, *samples.shape[1:]), np.float32)
            resample(samples, example.speed, NORMAL_SPEED, out)
            example[name] = out.T
        for name in example.timed:
            example[name] = moved(example[name] or [], scale=NORMAL_SPEED / example.speed)


class Volume(_OnAudio):
    """Multiplies all audio.

    Args:
        factor: A number, or a (low, high) range to draw from evenly.
        p: The probability that a row is changed.
    """

    knows_padding = True

    def __init__(self, factor: float | tuple[float, float] = (0.125, 2.0), *, p: float = 1.0) -> None:
        super().__init__()
        self.factor = Range("factor", factor)
        self.p = fraction("p", p)

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        if not example.waveforms:
            raise OptionError("Volume finds no audio. Call it from sb.Transform(function, stage='waveform').")
        if rng.random() < self.p:
            factor = np.float32(self.factor.draw(rng))
            for name in example.waveforms:
                example[name] = example[name] * factor
