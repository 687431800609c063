"""Collaters for plain arrays or tensors, with Lhotse's names and arguments. Rows keep their order."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from streambatch.arrays import AnyArray
from streambatch.errors import OptionError, one_of
from streambatch.fields.array import DType, parse_dtype
from streambatch.fields.base import PadSide
from streambatch.fields.mel import LOG_EPSILON
from streambatch.read.pad import pad

Item = Tensor | ArrayLike
AudioItem = Item | Callable[[], Item | None] | None

IGNORE_INDEX = -100


class Padded(NamedTuple):
    batch: Tensor
    lens: Tensor


def _as_array(item: Item) -> AnyArray:
    if not isinstance(item, Tensor):
        return np.asarray(item)
    if item.dtype == torch.bfloat16:  # NumPy has no such type.
        item = item.float()
    return item.numpy(force=True)


def as_arrays(items: Iterable[Item], axes: Mapping[int, str] | None = None) -> list[AnyArray]:
    """`axes` has the numbers of axes that an item may have, each with what messages call such an item."""
    arrays = [_as_array(item) for item in items]
    for at, array in enumerate(arrays):
        if axes and array.ndim not in axes:
            raise OptionError(f"Item {at} has shape {array.shape}, but {' or '.join(axes.values())} is expected.")
    return arrays


def pad_like(
    items: Iterable[Item],
    value: float,
    side: str = "right",
    *,
    axes: Mapping[int, str] | None = None,
    dtype: DTypeLike | None = None,
    time_axis: int = 0,
    pad_to: int = 0,
    pad_multiple: int = 1,
) -> Padded:
    """A padded batch on the device of the items, and int32 lengths."""
    items = list(items)
    arrays = as_arrays(items, axes)
    padded, lens = pad(arrays, value, side, dtype=dtype, time_axis=time_axis, pad_to=pad_to, pad_multiple=pad_multiple)
    batch = torch.from_numpy(padded)
    first = items[0]
    if isinstance(first, Tensor) and (not first.is_cpu or first.dtype == torch.bfloat16):
        batch = batch.to(first.device, first.dtype if dtype is None else None)
    return Padded(batch, torch.from_numpy(lens.astype(np.int32)))


def _refuse_padding(lens: Tensor) -> None:
    if (lens != lens[0]).any():
        raise OptionError(f"The shapes must match, but the lengths are {lens.tolist()}.")


def collate_vectors(
    tensors: Iterable[Item],
    padding_value: float = IGNORE_INDEX,
    pad_direction: Literal["right", "left"] = "right",
    matching_shapes: bool = False,
) -> Tensor:
    """(T,) items as (B, T), in their own type.

    Args:
        tensors: The items.
        padding_value: It must fit their type.
        pad_direction: Where the padding goes.
        matching_shapes: Whether unequal lengths are an error.
    """
    one_of("pad_direction", pad_direction, ("right", "left"))
    batch, lens = pad_like(tensors, padding_value, pad_direction, axes={1: "a vector"})
    if matching_shapes:
        _refuse_padding(lens)
    return batch


def collate_matrices(
    tensors: Iterable[Item], padding_value: float = 0, matching_shapes: bool = False, pad_direction: PadSide = "right"
) -> Tensor:
    """(T, F) items as (B, T, F), in their own type.

    Args:
        tensors: The items.
        padding_value: It must fit their type.
        matching_shapes: Whether unequal lengths are an error.
        pad_direction: Where the padding goes.
    """
    batch, lens = pad_like(tensors, padding_value, pad_direction, axes={2: "a matrix"})
    if matching_shapes:
        _refuse_padding(lens)
    return batch


def collate_features(
    features: Iterable[Item], pad_direction: PadSide = "right", features_dtype: DType | None = None
) -> tuple[Tensor, Tensor]:
    """(T, F) log energies as (B, T, F), padded with ln(1e-10), and their lengths.

    Args:
        features: The items.
        pad_direction: Where the padding goes.
        features_dtype: The batch's type, by default float32.
    """
    dtype = parse_dtype(features_dtype or "float32")
    batch, lens = pad_like(features, LOG_EPSILON, pad_direction, axes={2: "(T, F)"}, dtype=dtype)
    return batch, lens


def _with_equal_channels(arrays: list[AnyArray], silence: float) -> list[AnyArray]:
    most = max(map(len, arrays), default=0)
    filled = []
    for array in arrays:
        if len(array) < most:
            silent = np.full((most - len(array), *array.shape[1:]), silence, array.dtype)
            array = np.concatenate([array, silent])
        filled.append(array)
    return filled


def collate_multi_channel_features(features: Iterable[Item], pad_direction: PadSide = "right") -> tuple[Tensor, Tensor]:
    """(C, T, F) log energies as (B, C, T, F), and their lengths. Missing channels are silent.

    Args:
        features: The items.
        pad_direction: Where the padding goes.
    """
    arrays = _with_equal_channels(as_arrays(features, {3: "(C, T, F)"}), LOG_EPSILON)
    batch, lens = pad_like(arrays, LOG_EPSILON, pad_direction, dtype=np.float32, time_axis=1)
    return batch, lens


def _loaded(audio: Iterable[AudioItem], *, fault_tolerant: bool) -> dict[int, Item]:
    """The items by their places."""
    loaded = {}
    for at, given in enumerate(audio):
        try:
            item = given() if callable(given) else given
        except Exception:
            if not fault_tolerant:
                raise
            continue
        if item is not None:
            loaded[at] = item
        elif not fault_tolerant:
            raise OptionError(f"Item {at} is None. To leave out such items, set fault_tolerant=True.")
    return loaded


def _pad_audio(items: Iterable[Item], side: PadSide, mono_downmix: bool | None) -> Padded:
    arrays = [np.atleast_2d(array) for array in as_arrays(items, {1: "(T,)", 2: "(C, T)"})]
    if mono_downmix is None:
        channels = sorted(set(map(len, arrays)))
        if len(channels) > 1:
            raise OptionError(f"The items have {channels} channels. Set mono_downmix to True or False.")
        mono_downmix = channels == [1]
    if mono_downmix:
        mono = [array[0] if len(array) == 1 else array.mean(axis=0) for array in arrays]
        return pad_like(mono, 0, side, dtype=np.float32)
    return pad_like(_with_equal_channels(arrays, 0), 0, side, dtype=np.float32, time_axis=1)


@overload
def collate_audio(
    audio: Iterable[AudioItem],
    pad_direction: PadSide = "right",
    *,
    mono_downmix: bool | None = None,
    fault_tolerant: Literal[False] = False,
) -> tuple[Tensor, Tensor]: ...


@overload
def collate_audio(
    audio: Iterable[AudioItem],
    pad_direction: PadSide = "right",
    *,
    mono_downmix: bool | None = None,
    fault_tolerant: Literal[True],
) -> tuple[Tensor, Tensor, list[int]]: ...


def collate_audio(
    audio: Iterable[AudioItem],
    pad_direction: PadSide = "right",
    *,
    mono_downmix: bool | None = None,
    fault_tolerant: bool = False,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, list[int]]:
    """(T,) or (C, T) items as float32 (B, T) or (B, C, T), and their lengths.

    Args:
        audio: The items, or functions that load them.
        pad_direction: Where the padding goes.
        mono_downmix: True averages the channels, and False gives missing channels zeros. Unlike channel counts need
            one of the two.
        fault_tolerant: Leaves out items that are None or fail to load, and also returns the places of the others.
    """
    loaded = _loaded(audio, fault_tolerant=fault_tolerant)
    if fault_tolerant and not loaded:
        return torch.zeros(0, 0), torch.zeros(0, dtype=torch.int32), []
    batch, lens = _pad_audio(loaded.values(), pad_direction, mono_downmix)
    if fault_tolerant:
        return batch, lens, list(loaded)
    return batch, lens


def collate_images(images: Iterable[Item]) -> Tensor:
    """(H, W, C) `images` of one size as (B, H, W, C)."""
    batch, heights = pad_like(images, 0, axes={3: "(H, W, C)"})
    _refuse_padding(heights)
    return batch


def collate_video(
    videos: Iterable[Item], audio: Iterable[AudioItem] | None = None, pad_direction: PadSide = "right"
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """(T, C, H, W) items as (B, T, C, H, W) with lengths, then their audio as (B, C, T) with lengths, or two Nones.

    Args:
        videos: The items.
        audio: The sound of each, as `collate_audio` takes it.
        pad_direction: Where the padding goes.
    """
    frames, lens = pad_like(videos, 0, pad_direction, axes={4: "(T, C, H, W)"})
    if audio is None:
        return frames, lens, None, None
    sound, sound_lens = collate_audio(audio, pad_direction, mono_downmix=False)
    return frames, lens, sound, sound_lens


def collate_custom_field(
    values: Iterable[Item], temporal_dim: int | None = None, pad_value: float = 0, pad_direction: PadSide = "right"
) -> Tensor | tuple[Tensor, Tensor]:
    """Numbers or arrays of one shape, stacked. With `temporal_dim`, a padded batch (integers as int64) and lengths.

    Args:
        values: The items.
        temporal_dim: The axis of an item along which it is padded.
        pad_value: It must fit the batch's type.
        pad_direction: Where the padding goes.
    """
    values = list(values)
    arrays = as_arrays(values)
    if temporal_dim is None:
        has_floats = any(type(value) is float for value in values)
        one_frame_each = [array[None] for array in arrays]
        batch, _ = pad_like(one_frame_each, 0, dtype=np.float32 if has_floats else None)
        return batch[:, 0]
    if temporal_dim < 0 and arrays:
        temporal_dim += arrays[0].ndim
    dtype = np.int64 if all(array.dtype.kind in "iu" for array in arrays) else None
    batch, lens = pad_like(values, pad_value, pad_direction, dtype=dtype, time_axis=temporal_dim)
    return batch, lens
