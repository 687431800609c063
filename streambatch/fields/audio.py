"""Waveforms, with resampling and a choice of channels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Unpack

import numpy as np
import soxr

from streambatch.arrays import Floats, Ints
from streambatch.errors import ExampleError, OptionError, whole
from streambatch.fields import codecs
from streambatch.fields.array import is_npy
from streambatch.fields.base import Inputs, PadOptions, SequenceField, guarded
from streambatch.fields.headers import probe, streams
from streambatch.formats.refs import Form, Measure, Ref, by_form
from streambatch.plan.rows import Axis
from streambatch.storage.files import Blob

Channels = int | Sequence[int] | Literal["mono"]

_FILTER_REACH = 256  # Samples of the lower rate beyond which soxr's filter has no effect.


def resampled_length(samples: Any, old: Any, new: Any) -> Any:
    return (2 * samples * new + old) // (2 * old)  # soxr rounds half up.


def resample(samples: Floats, old: float, new: float, out: Floats, skip: int = 0) -> None:
    """Fills `out` with the resampled signal from `skip` on. Time is first."""
    result = soxr.resample(samples, old, new)[skip : skip + len(out)]
    out[: len(result)] = result
    out[len(result) :] = 0


def decode_streams(ref: Ref, start: int, out: Floats) -> None:
    """Fills the contiguous `out` with the stored samples from `start`, through all the streams that hold them."""
    if ref.form.codec != codecs.JOINED:
        codecs.decode(ref, start, out)
        return
    parts = streams(ref.data)
    if sum(part.length for part in parts) != ref.length:
        raise ExampleError("its parts do not add up to the length in the index. Run `streambatch index --force`.")
    part_start = 0
    for part in parts:
        low = max(start, part_start)
        high = min(start + len(out), part_start + part.length)
        if low < high:
            codecs.decode(part, low - part_start, out[low - start : high - start])
        part_start += part.length


class Audio(SequenceField):
    """Gives float32 (B, T), or (B, C, T) for several channels.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        rate: The sample rate. Audio at another one is resampled.
        channels: 1 or "mono" averages the channels, n repeats mono n times, and a list such as `[0]` picks some.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding, where it goes, a batch's least width, and
            what that width is a multiple of.
        optional: Whether an example may lack it, and then has length 0.
    """

    inputs = Inputs(family="audio", kinds=("audio", "lists", "bytes", "video", "array"), samples=True)
    channels_first = True
    whole_rows: ClassVar[bool] = False  # Whether a row depends on all of its waveform, and on its padding.

    def __init__(
        self,
        stored: str | None = None,
        *,
        rate: int | None = None,
        channels: Channels | None = None,
        **options: Unpack[PadOptions],
    ) -> None:
        super().__init__(stored, rate=None if rate is None else whole("rate", rate), **options)
        self.channels: int | tuple[int, ...] | None = None
        if channels == "mono":
            self.channels = 1
        elif isinstance(channels, list | tuple | range) and len(channels):
            self.channels = tuple(whole("A channel number", channel, 0) for channel in channels)
        elif channels is not None:
            self.channels = whole("channels (a count; pick channels with a list such as [0])", channels)

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.channels}"

    def measure(self, data: Blob) -> Measure:
        if is_npy(data.read(0, 8)):
            raise OptionError(
                f"{self.stored!r} holds .npy arrays, which have no sample rate. Use sb.Array(..., rate=...)."
            )
        return probe(data)

    def waveform(self, form: Form) -> Form:
        held = math.prod(form.shape)
        count = len(self.channels) if isinstance(self.channels, tuple) else self.channels or held
        return Form("", "<f4", (count,) if count > 1 else (), self.rate or form.rate)

    @property
    def needs_waveform(self) -> bool:
        """Whether a row must be made by `features`, even if no transform wants its waveform."""
        return self.whole_rows

    def waveform_field(self) -> "Audio":
        """The field that reads what waveform transforms see."""
        return self

    def features(self, waveform: Floats, rate: int, width: int, rng: np.random.Generator | None = None) -> Floats:
        """The rest of the way from what `waveform_field` gives. `width` is that of the batch, and `rng` the row's."""
        return waveform

    def silence(self, heard: Floats) -> float:
        """What fills a packed row beside these frames, for a field with `whole_rows`."""
        return self.pad_value

    def output(self, form: Form) -> Form:
        return self.waveform(form)

    def mismatch(self, one: Form, other: Form) -> str:
        if one.rate != other.rate:
            return f"Resample them with sb.{type(self).__name__}(..., rate=16000)."
        return "Choose the channels: sb.Audio(..., channels=1) averages them, and channels=[0] takes the first."

    def lengths(self, length: Ints, form: Ints, forms: Sequence[Form]) -> Ints:
        if not self.rate:
            return length
        rates = by_form([found.rate or self.rate for found in forms], form, 1).astype(np.int64)
        return np.asarray(resampled_length(length.astype(np.int64), rates, int(self.rate)))

    def axis(self, name: str, output: Form) -> Axis:
        return replace(super().axis(name, output), audio=True)

    def seeks(self, form: Form) -> bool:
        return codecs.seeks(form.codec)

    def _can_give(self, held: int, wanted: int) -> bool:
        if isinstance(self.channels, tuple):
            return max(self.channels) < held
        return held == wanted or 1 in (held, wanted)

    def _decode(self, ref: Ref, start: int, out: Floats) -> None:
        """Samples at the stored rate, in the chosen channels."""
        held = math.prod(ref.form.shape)
        wanted = out.size // len(out)
        if held == wanted and not isinstance(self.channels, tuple) and out.flags.c_contiguous:
            guarded(decode_streams, ref, start, out)
            return
        if not self._can_give(held, wanted):
            raise ExampleError(f"it has {held} channel(s), which cannot give channels={self.channels}. Choose others.")
        stored = np.empty((len(out), held), np.float32)
        guarded(decode_streams, ref, start, stored)
        if isinstance(self.channels, tuple):
            stored = stored[:, self.channels]
        elif wanted == 1:
            total = sum(stored.T[1:], stored[:, 0])  # Far faster than a mean along rows.
            stored = total[:, None] / np.float32(held)
        out[...] = stored if out.ndim == 2 else stored[:, 0]

    def read_samples(self, ref: Ref, start: int, out: Floats) -> None:
        old = int(ref.form.rate)
        new = int(self.rate or 0)
        if not len(out):
            return
        if not old or new in (0, old):
            self._decode(ref, start, out)
            return
        # Starting on a whole period of both rates, and early enough, gives the samples that the whole file would.
        common = math.gcd(old, new)
        reach = _FILTER_REACH * math.ceil(new / old)
        periods = max(start - reach, 0) // (new // common)
        first = periods * (old // common)
        last = min((start + len(out) + reach) * old // new + 1, ref.length)
        stored = np.empty((last - first, *out.shape[1:]), np.float32)
        self._decode(ref, first, stored)
        resample(stored, old, new, out, start - periods * (new // common))

    def read(self, ref: Ref, start: int, out: Floats) -> None:
        self.read_samples(ref, start, out)
