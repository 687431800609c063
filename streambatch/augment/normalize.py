"""Global mean and variance normalisation."""

import copy
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from streambatch.augment.transform import Example, Transform, chosen_axis
from streambatch.errors import OptionError, choices
from streambatch.fields.base import Form
from streambatch.fields.infer import sequence_names
from streambatch.plan.rows import Axis
from streambatch.storage.settings import Storage


def feature_stats(batches: Iterable[Mapping[str, Any]], field: str | None = None) -> dict[str, Any]:
    """The `mean` and `std` of each feature over all real `frames`, as JSON data. `field` is the lead by default.

    `batches` is a dataset or loader with right padding, no packing and no augmentation.
    """
    count, mean, squares = 0, np.zeros(()), np.zeros(())
    for batch in batches:
        sequences = sequence_names(batch)
        if (field := field or sequences[0]) not in sequences:
            raise OptionError(f"The batches have no sequence {field!r}. {choices(field, sequences)}")
        padded, lens = (
            np.asarray(batch[field]),
            np.asarray(batch[f"{field}_lens"]) * ~np.asarray(batch.get("repeated", False)),
        )
        if "cu_seqlens" in batch or lens.max() > padded.shape[1]:
            raise OptionError("feature_stats needs unpacked (B, T, ...) batches.")
        for frames in (row[:length].astype(np.float64) for row, length in zip(padded, lens, strict=True) if length):
            # Merging centred sums keeps the precision that a sum of squares loses to a large mean.
            own, count = frames.mean(axis=0), count + len(frames)
            squares = (
                squares
                + ((frames - own) ** 2).sum(axis=0)
                + (own - mean) ** 2 * len(frames) * (1 - len(frames) / count)
            )
            mean = mean + (own - mean) * len(frames) / count
    if not count:
        raise OptionError("There are no frames to take statistics from.")
    return {"frames": count, "mean": mean.tolist(), "std": np.sqrt(squares / count).tolist()}


class Normalize(Transform):
    """Subtracts `stats["mean"]` and divides by `stats["std"]`. `stats` comes from `feature_stats`, or its JSON file."""

    thread_safe = True

    def __init__(self, stats: Mapping[str, Any] | str | os.PathLike[str], *, field: str | None = None) -> None:
        super().__init__()
        try:
            given = stats if isinstance(stats, Mapping) else json.loads(Path(stats).read_bytes())
            self.mean, std = np.asarray(given["mean"], np.float32), np.asarray(given["std"], np.float32)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise OptionError(
                f"Normalize cannot use these statistics ({error!r}). Make them with sb.feature_stats."
            ) from error
        self.scale, self.field = 1 / np.where(std > 1e-8, std, np.float32(1)), field

    def prepared(self, axes: Sequence[Axis], forms: Mapping[str, Form], storage: Storage) -> Self:
        ready = copy.copy(self)
        ready.field = name = chosen_axis(self.field, axes, self).name
        if forms[name].dtype and self.mean.shape not in ((), forms[name].shape):
            raise OptionError(
                f"The statistics have shape {self.mean.shape}, but a frame of {name!r} has {forms[name].shape}. "
                "Compute them again."
            )
        return ready

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        name = self.field or ""
        frames = example.frames(name)
        scaled = ((frames - self.mean) * self.scale).astype(
            frames.dtype if frames.dtype.kind == "f" else np.float32, copy=False
        )
        example[name] = scaled.T if name in example.time_last else scaled
