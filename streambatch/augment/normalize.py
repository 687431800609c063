"""Global mean and variance normalisation."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from streambatch.arrays import AnyArray, Floats
from streambatch.augment.example import Example
from streambatch.augment.transform import Setting, Transform
from streambatch.errors import OptionError, choices
from streambatch.fields.infer import sequence_names
from streambatch.storage.files import Location

_LEAST_STD = 1e-8  # A feature that varies less is not scaled.


class FeatureStats(TypedDict):
    """JSON data. `mean` and `std` have the shape of one frame."""

    frames: int
    mean: list[float]
    std: list[float]


class _Moments:
    """Merging centred sums keeps the precision that a sum of squares loses to a large mean."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Floats = np.zeros(())
        self.squares: Floats = np.zeros(())

    def add(self, frames: Floats) -> None:
        added = len(frames)
        self.count += added
        own_mean = frames.mean(axis=0)
        shift = own_mean - self.mean
        within = ((frames - own_mean) ** 2).sum(axis=0)
        between = shift**2 * added * (1 - added / self.count)
        self.squares = self.squares + within + between
        self.mean = self.mean + shift * added / self.count


def _real_rows(batch: Mapping[str, Any], field: str) -> Iterator[AnyArray]:
    """Without padding, and without the rows that are empty or only repeated."""
    padded = np.asarray(batch[field])
    lens = np.where(batch.get("repeated", False), 0, np.asarray(batch[f"{field}_lens"]))
    if "cu_seqlens" in batch or lens.max() > padded.shape[1]:
        raise OptionError("feature_stats needs unpacked (B, T, ...) batches.")
    for row, length in zip(padded, lens, strict=True):
        if length:
            yield row[:length]


def feature_stats(batches: Iterable[Mapping[str, object]], field: str | None = None) -> FeatureStats:
    """The `mean` and `std` of each feature over all real `frames`, for `Normalize`.

    Args:
        batches: A dataset or loader with right padding, no packing and no augmentation.
        field: The sequence to measure. By default it is the lead.
    """
    moments = _Moments()
    for batch in batches:
        sequences = sequence_names(batch)
        field = field or sequences[0]
        if field not in sequences:
            raise OptionError(f"The batches have no sequence {field!r}. {choices(field, sequences)}")
        for row in _real_rows(batch, field):
            moments.add(row.astype(np.float64))
    if not moments.count:
        raise OptionError("There are no frames to take statistics from.")
    std = np.sqrt(moments.squares / moments.count)
    return {"frames": moments.count, "mean": moments.mean.tolist(), "std": std.tolist()}


class Normalize(Transform):
    """Subtracts each feature's mean, and divides by its standard deviation.

    Args:
        stats: A `mean` and a `std` as `feature_stats` gives them, or the path of a JSON file that holds them.
        field: The sequence to change. By default it is the lead.
    """

    thread_safe = True
    knows_padding = True

    def __init__(self, stats: Mapping[str, object] | Location, *, field: str | None = None) -> None:
        super().__init__()
        try:
            given = stats if isinstance(stats, Mapping) else json.loads(Path(stats).read_bytes())
            mean = np.asarray(given["mean"], np.float32)
            std = np.asarray(given["std"], np.float32)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise OptionError(
                f"Normalize cannot use these statistics ({error!r}). Make them with sb.feature_stats."
            ) from error
        self.mean = mean
        self.scale = 1 / np.where(std > _LEAST_STD, std, np.float32(1))
        self.field = field

    def prepared(self, setting: Setting) -> Self:
        name = setting.axis(self.field, self).name
        forms = setting.forms
        if forms[name].dtype and self.mean.shape not in ((), forms[name].shape):
            raise OptionError(
                f"The statistics have shape {self.mean.shape}, but a frame of {name!r} has {forms[name].shape}. "
                "Compute them again."
            )
        ready = copy.copy(self)
        ready.field = name
        return ready

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        name = self.field or example.lead
        frames = example.frames(name)
        dtype = frames.dtype if frames.dtype.kind == "f" else np.float32
        scaled = ((frames - self.mean) * self.scale).astype(dtype, copy=False)
        example.set_frames(name, scaled)
