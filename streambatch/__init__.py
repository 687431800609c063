"""Streams tar and Parquet shards into padded batches under hard frame budgets."""

import importlib
from typing import TYPE_CHECKING, Any

from streambatch.errors import Error, ExampleError, MissingExtraError, OptionError, ShardError

__version__ = "0.1.0"

_HOMES = {
    "augment.noise": ["Noise"],
    "augment.normalize": ["Normalize", "feature_stats"],
    "augment.specaugment": ["SpecAugment"],
    "augment.transform": ["Example", "Transform"],
    "augment.waveform": ["Speed", "Volume"],
    "read.batch": ["Batch"],
    "collate.packed": ["unpack"],
    "convert.write": ["write"],
    "loading.dataset": ["BatchDataset"],
    "fields.array": ["Array"],
    "fields.audio": ["Audio"],
    "fields.base": ["Field", "SequenceField"],
    "fields.fbank": ["Fbank", "WhisperFbank"],
    "fields.mel": ["fbank", "whisper_fbank"],
    "fields.supervisions": ["Supervisions"],
    "fields.tokens": ["Tokens"],
    "fields.values": ["Bytes", "Text", "Value"],
    "fields.visual": ["Image", "Video"],
    "corpus.source": ["Source"],
    "loading.loader": ["Loader"],
    "loading.report": ["Plan"],
    "plan.limits": ["Limit"],
    "plan.chunking": ["Chunking", "RandomCrop"],
    "plan.packing": ["Packing"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}

__all__ = ["Error", "ExampleError", "MissingExtraError", "OptionError", "ShardError", "limits", *sorted(_MODULES)]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line and the planner never load torch."""
    if name in ("collate", "limits", "toolkits"):
        return importlib.import_module(f"streambatch.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'streambatch' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"streambatch.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)


if TYPE_CHECKING:
    from streambatch import limits as limits
    from streambatch.augment.noise import Noise as Noise
    from streambatch.augment.normalize import Normalize as Normalize
    from streambatch.augment.normalize import feature_stats as feature_stats
    from streambatch.augment.specaugment import SpecAugment as SpecAugment
    from streambatch.augment.transform import Example as Example
    from streambatch.augment.transform import Transform as Transform
    from streambatch.augment.waveform import Speed as Speed
    from streambatch.augment.waveform import Volume as Volume
    from streambatch.collate.packed import unpack as unpack
    from streambatch.convert.write import write as write
    from streambatch.corpus.source import Source as Source
    from streambatch.fields.array import Array as Array
    from streambatch.fields.audio import Audio as Audio
    from streambatch.fields.base import Field as Field
    from streambatch.fields.base import SequenceField as SequenceField
    from streambatch.fields.fbank import Fbank as Fbank
    from streambatch.fields.fbank import WhisperFbank as WhisperFbank
    from streambatch.fields.mel import fbank as fbank
    from streambatch.fields.mel import whisper_fbank as whisper_fbank
    from streambatch.fields.supervisions import Supervisions as Supervisions
    from streambatch.fields.tokens import Tokens as Tokens
    from streambatch.fields.values import Bytes as Bytes
    from streambatch.fields.values import Text as Text
    from streambatch.fields.values import Value as Value
    from streambatch.fields.visual import Image as Image
    from streambatch.fields.visual import Video as Video
    from streambatch.loading.dataset import BatchDataset as BatchDataset
    from streambatch.loading.loader import Loader as Loader
    from streambatch.loading.report import Plan as Plan
    from streambatch.plan.chunking import Chunking as Chunking
    from streambatch.plan.chunking import RandomCrop as RandomCrop
    from streambatch.plan.limits import Limit as Limit
    from streambatch.plan.packing import Packing as Packing
    from streambatch.read.batch import Batch as Batch
