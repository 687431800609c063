"""What streams of other libraries need: webdataset's and Hugging Face's splitting, and Hugging Face's audio casts."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from streambatch.errors import OptionError
from streambatch.fields.audio import Audio
from streambatch.loading.compat import call_outside_worker
from streambatch.loading.launchers import Rank

_told_rank = ContextVar[Rank | None]("streambatch_rank", default=None)


@cache
def _intercept(utils: Any) -> None:
    """All of webdataset learns its rank from one function, which knows fewer launchers than we do, and no options."""
    original: Callable[..., tuple[int, ...]] = utils.pytorch_worker_info

    def pytorch_worker_info(*arguments: Any, **options: Any) -> tuple[int, ...]:
        rank, world_size, *workers = original(*arguments, **options)
        if told := _told_rank.get():
            return told.rank, told.world_size, *workers
        return rank, world_size, *workers

    utils.pytorch_worker_info = pytorch_worker_info


def call_as(function: Callable[[], Any], rank: Rank, *, sees_worker: bool) -> Any:
    """Calls `function` while webdataset takes `rank` for its own.

    A source may or may not split itself by worker. Unless it `sees_worker`, it seems to run outside one, and cannot.
    """
    if utils := sys.modules.get("webdataset.utils"):
        _intercept(utils)
    token = _told_rank.set(rank)
    try:
        return function() if sees_worker else call_outside_worker(function)
    finally:
        _told_rank.reset(token)


def iterate_as(source: Iterable[Any], rank: Rank, *, sees_worker: bool) -> Iterator[Any]:
    """Takes each step through the source with `call_as`."""
    step = call_as(partial(iter, source), rank, sees_worker=sees_worker).__next__
    while True:
        try:
            example = call_as(step, rank, sees_worker=sees_worker)
        except StopIteration:
            return
        yield example


def _is_hugging_face(source: Any) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(source).__mro__)


def _has_stage(source: Any, name: str) -> bool:
    stages = getattr(source, "pipeline", [])
    return any(getattr(stage, "__name__", "") == name or _has_stage(stage, name) for stage in stages)


def splits_by_worker(source: Any) -> bool:
    if _is_hugging_face(source):
        return hasattr(source, "_distributed")  # Only its iterable datasets have that.
    return _has_stage(source, "split_by_worker")


def splits_by_rank(source: Any) -> bool:
    return _node_split(source) is not None or _has_stage(source, "split_by_node")


def _node_split(source: Any) -> Rank | None:
    split = getattr(source, "_distributed", None) if _is_hugging_face(source) else None
    return None if split is None else Rank(split.rank, split.world_size)


def refuse_other_split(source: Any, rank: Rank) -> None:
    split = _node_split(source)
    if split is not None and split != rank:
        raise OptionError(
            f"split_dataset_by_node made this stream {split}, but the dataset is {rank}, so examples would be lost or "
            "repeated. Give both the same rank and world_size, or leave out split_dataset_by_node."
        )


def undecoded(source: Any) -> Any:
    """streambatch decodes audio itself, and far faster."""
    if _is_hugging_face(source) and hasattr(source, "decode") and source.features:
        return source.decode(False)
    return source


@dataclass(frozen=True)
class AudioCast:
    """What Hugging Face would have made of a column on decoding it."""

    rate: int | None
    channels: int | None

    def fill(self, field: Audio) -> Audio:
        """The field, with these settings where it has none of its own."""
        filled = copy.copy(field)
        filled.rate = field.rate or self.rate
        filled.channels = field.channels or self.channels
        return filled


def audio_casts(source: Any) -> dict[str, AudioCast]:
    features = getattr(source, "features", None) if _is_hugging_face(source) else None
    casts = {}
    for name, feature in (features or {}).items():
        if hasattr(feature, "sampling_rate"):
            channels = getattr(feature, "num_channels", None)
            if getattr(feature, "mono", False):  # Before datasets 4.
                channels = 1
            casts[name] = AudioCast(feature.sampling_rate, channels)
    return casts
