"""Where the frames of a waveform lie, and what they see beyond its ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.plan.rows import frame_count

Counts = TypeVar("Counts")  # An int, or a NumPy array or tensor of them.

# "symmetric" is Kaldi's mirror, which repeats the outermost sample. "reflect" does not.
Edges = Literal["symmetric", "reflect", "zeros"]
Fill = Callable[[int, Floats], None]  # `fill(first, out)` gives a waveform's samples from `first`.


@dataclass(frozen=True, kw_only=True)
class Framing:
    """Frame n is the `width` samples from n * hop - before. A waveform has (samples + bias) // hop of them."""

    hop: int
    width: int
    before: int
    bias: int
    edges: Edges

    @staticmethod
    def kaldi(hop: int, width: int, *, snip_edges: bool = False) -> "Framing":
        if snip_edges:
            return Framing.padded(hop, width, 0, "symmetric")
        return Framing(hop=hop, width=width, before=width // 2 - hop // 2, bias=hop // 2, edges="symmetric")

    @staticmethod
    def padded(hop: int, width: int, padding: int, edges: Edges) -> "Framing":
        """All frames that fit into a waveform with this many more samples at each end."""
        return Framing(hop=hop, width=width, before=padding, bias=2 * padding + hop - width, edges=edges)

    def frames(self, samples: Counts) -> Counts:
        count: Counts = frame_count(samples, self.hop, self.bias)
        return count

    def signal(self, fill: Fill, samples: int, start: int, count: int) -> Floats:
        """What `count` frames from `start` cover of a waveform that has so many `samples`."""
        low = start * self.hop - self.before
        high = low + (count - 1) * self.hop + self.width
        repeats = int(self.edges == "symmetric")
        # The mirrors may show samples that no frame covers.
        first = max(min(low, 2 * samples - 1 + repeats - high), 0)
        last = min(max(high, 1 - repeats - low), samples)
        if count == self.frames(samples):  # All of a file is decoded faster than nearly all of it.
            first = 0
            last = samples
        origin = min(low, first)
        signal = np.empty(max(high, last) - origin, np.float32)
        fill(first, signal[first - origin : last - origin])
        outside = np.concatenate([np.arange(low, 0), np.arange(samples, high)])
        if self.edges == "zeros":
            signal[outside - origin] = 0
        else:
            signal[outside - origin] = signal[_mirrored(outside, samples, repeats) - origin]
        return signal[low - origin : high - origin]


def _mirrored(at: Ints, samples: int, repeats: int) -> Ints:
    """Places folded into a waveform, whose outermost samples come `repeats` more times."""
    period = max(2 * (samples - 1 + repeats), 1)
    at = at % period
    return np.asarray(np.minimum(at, period - repeats - at))
