"""Collaters for plain arrays or tensors, with Lhotse's names and arguments. Rows keep their order."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streambatch.arrays import Ints
from streambatch.errors import OptionError, one_of
from streambatch.fields.array import parse_dtype
from streambatch.fields.mel import LOG_EPSILON
from streambatch.read.pad import pad

IGNORE_INDEX = -100


def as_arrays(values: Iterable[Any], ndims: tuple[int, ...] = (), what: str = "") -> list[Ints]:
    arrays = [
        (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        if isinstance(value, Tensor)
        else np.asarray(value)
        for value in values
    ]
    if ndims and (wrong := [at for at, array in enumerate(arrays) if array.ndim not in ndims]):
        raise OptionError(f"Item {wrong[0]} has shape {arrays[wrong[0]].shape}, but {what} is expected.")
    return arrays


def pad_like(
    values: Iterable[Any], value: Any, side: str, ndims: tuple[int, ...], what: str, **how: Any
) -> tuple[Tensor, Tensor]:
    """A padded batch on the device of `values`, and int32 lengths."""
    values = list(values)
    batch, lens = pad(as_arrays(values, ndims, what), value, side, **how)
    out, first = torch.from_numpy(batch), values[0]
    if isinstance(first, Tensor) and (not first.is_cpu or first.dtype == torch.bfloat16):
        out = out.to(first.device, None if how.get("dtype") else first.dtype)
    return out, torch.from_numpy(lens.astype(np.int32))


def _matching(batch: Tensor, lens: Tensor, required: bool = True) -> Tensor:
    if required and bool((lens != lens[0]).any()):
        raise OptionError(f"The shapes must match, but the lengths are {lens.tolist()}.")
    return batch


def collate_vectors(
    tensors: Iterable[Any],
    padding_value: float = IGNORE_INDEX,
    pad_direction: str = "right",
    matching_shapes: bool = False,
) -> Tensor:
    """(T,) items as (B, T), in their own type."""
    one_of("pad_direction", pad_direction, ("right", "left"))
    return _matching(*pad_like(tensors, padding_value, pad_direction, (1,), "a vector"), matching_shapes)


def collate_matrices(
    tensors: Iterable[Any], padding_value: float = 0, matching_shapes: bool = False, pad_direction: str = "right"
) -> Tensor:
    """(T, F) items as (B, T, F), in their own type."""
    return _matching(*pad_like(tensors, padding_value, pad_direction, (2,), "a matrix"), matching_shapes)


def collate_features(
    features: Iterable[Any], pad_direction: str = "right", features_dtype: Any = None
) -> tuple[Tensor, Tensor]:
    """(T, F) log energies as (B, T, F), padded with ln(1e-10), and their lengths."""
    return pad_like(
        features, LOG_EPSILON, pad_direction, (2,), "(T, F)", dtype=parse_dtype(features_dtype or "float32")
    )


def collate_multi_channel_features(features: Iterable[Any], pad_direction: str = "right") -> tuple[Tensor, Tensor]:
    """(C, T, F) log energies as (B, C, T, F), and their lengths. Missing channels are silent."""
    arrays = _with_channels(as_arrays(features, (3,), "(C, T, F)"), LOG_EPSILON)
    return pad_like(arrays, LOG_EPSILON, pad_direction, (), "", dtype=np.float32, time_axis=1)


def _with_channels(arrays: list[Ints], silence: float) -> list[Ints]:
    most = max(map(len, arrays), default=0)
    return [
        a if len(a) == most else np.concatenate([a, np.full((most - len(a), *a.shape[1:]), silence, a.dtype)])
        for a in arrays
    ]


def collate_audio(
    audio: Iterable[Any | Callable[[], Any]],
    pad_direction: str = "right",
    *,
    mono_downmix: bool | None = None,
    fault_tolerant: bool = False,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, list[int]]:
    """(T,) or (C, T) items, or functions that load them, as float32 (B, T) or (B, C, T), and their lengths.

    `mono_downmix=True` averages the channels, and False gives missing channels zeros. Unlike channel counts need one
    of the two. With `fault_tolerant`, items that are None or fail to load are left out, and the kept places returned.
    """
    loaded: dict[int, Any] = {}
    for at, item in enumerate(audio):
        try:
            loaded[at] = item() if callable(item) else item
        except Exception:
            if not fault_tolerant:
                raise
    kept = [at for at, item in loaded.items() if item is not None or not fault_tolerant]
    arrays = [np.atleast_2d(array) for array in as_arrays((loaded[at] for at in kept), (1, 2), "(T,) or (C, T)")]
    if mono_downmix is None and len(counts := set(map(len, arrays))) > 1:
        raise OptionError(f"The items have {sorted(counts)} channels. Set mono_downmix to True or False.")
    mono = mono_downmix or (mono_downmix is None and all(len(array) == 1 for array in arrays))
    arrays = [a[0] if len(a) == 1 else a.mean(axis=0) for a in arrays] if mono else _with_channels(arrays, 0)
    if fault_tolerant and not kept:
        return torch.zeros(0, 0), torch.zeros(0, dtype=torch.int32), kept
    batch, lens = pad_like(arrays, 0, pad_direction, (), "", dtype=np.float32, time_axis=int(not mono))
    return (batch, lens, kept) if fault_tolerant else (batch, lens)


def collate_images(images: Iterable[Any]) -> Tensor:
    """(H, W, C) images of one size as (B, H, W, C)."""
    return _matching(*pad_like(images, 0, "right", (3,), "(H, W, C)"))


def collate_video(
    videos: Iterable[Any], audio: Iterable[Any] | None = None, pad_direction: str = "right"
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """(T, C, H, W) items as (B, T, C, H, W) with lengths, then their audio as (B, C, T) with lengths, or two Nones."""
    sound = (None, None) if audio is None else collate_audio(audio, pad_direction, mono_downmix=False)
    return *pad_like(videos, 0, pad_direction, (4,), "(T, C, H, W)"), sound[0], sound[1]


def collate_custom_field(
    values: Iterable[Any], temporal_dim: int | None = None, pad_value: float = 0, pad_direction: str = "right"
) -> Tensor | tuple[Tensor, Tensor]:
    """With `temporal_dim`, a padded batch (integers as int64) and lengths. Without, numbers or equal shapes stacked."""
    values = list(values)
    arrays = as_arrays(values)
    if temporal_dim is None:
        floats = any(type(value) is float for value in values)
        return pad_like([array[None] for array in arrays], 0, "right", (), "", dtype=np.float32 if floats else None)[0][
            :, 0
        ]
    wide = np.int64 if all(array.dtype.kind in "iu" for array in arrays) else None
    axis = temporal_dim + (arrays[0].ndim if temporal_dim < 0 and arrays else 0)
    return pad_like(values, pad_value, pad_direction, (), "", dtype=wide, time_axis=axis)
