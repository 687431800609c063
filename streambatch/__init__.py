"""Streams tar and Parquet shards into padded batches under hard frame budgets."""

import importlib
from typing import TYPE_CHECKING

from streambatch import early as _early  # noqa: F401
from streambatch import limits
from streambatch.augment.example import Example
from streambatch.augment.oneof import OneOf
from streambatch.augment.transform import Transform
from streambatch.augment.waveform import Speed, Volume
from streambatch.corpus.partner import Partner
from streambatch.corpus.repeats import balanced
from streambatch.corpus.source import Source
from streambatch.errors import Error, ExampleError, MissingExtraError, OptionError, ShardError
from streambatch.fields.array import Array
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.clips import Clips
from streambatch.fields.derived import Derived
from streambatch.fields.supervisions import Supervisions
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Bytes, Text, Value
from streambatch.fields.visual import Image, Video
from streambatch.plan.chunking import Chunking, RandomCrop
from streambatch.plan.limits import Limit
from streambatch.plan.packing import Packing

__version__ = "0.1.0"

# Imported on first use, so that the command line, conversion and the planner never load torch.
_LAZY = {
    "Batch": "read.batch",
    "BatchDataset": "loading.dataset",
    "Fbank": "fields.fbank",
    "Loader": "loading.loader",
    "Mel": "fields.melspectrogram",
    "Noise": "augment.noise",
    "Normalize": "augment.normalize",
    "Plan": "loading.report",
    "Reverb": "augment.reverb",
    "SpecAugment": "augment.specaugment",
    "WhisperFbank": "fields.whisper",
    "fbank": "fields.fbank",
    "feature_stats": "augment.normalize",
    "stitch": "collate.stitching",
    "unpack": "collate.packed",
    "whisper_fbank": "fields.whisper",
    "write": "convert.write",
}

if TYPE_CHECKING:
    from streambatch.augment.noise import Noise
    from streambatch.augment.normalize import Normalize, feature_stats
    from streambatch.augment.reverb import Reverb
    from streambatch.augment.specaugment import SpecAugment
    from streambatch.collate.packed import unpack
    from streambatch.collate.stitching import stitch
    from streambatch.convert.write import write
    from streambatch.fields.fbank import Fbank, fbank
    from streambatch.fields.melspectrogram import Mel
    from streambatch.fields.whisper import WhisperFbank, whisper_fbank
    from streambatch.loading.dataset import BatchDataset
    from streambatch.loading.loader import Loader
    from streambatch.loading.report import Plan
    from streambatch.read.batch import Batch
else:

    def __getattr__(name):
        if name in ("collate", "toolkits"):
            return importlib.import_module(f"streambatch.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'streambatch' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"streambatch.{_LAZY[name]}"), name)
        return globals()[name]


__all__ = [
    "Array",
    "Audio",
    "Batch",
    "BatchDataset",
    "Bytes",
    "Chunking",
    "Clips",
    "Derived",
    "Error",
    "Example",
    "ExampleError",
    "Fbank",
    "Field",
    "Image",
    "Limit",
    "Loader",
    "Mel",
    "MissingExtraError",
    "Noise",
    "Normalize",
    "OneOf",
    "OptionError",
    "Packing",
    "Partner",
    "Plan",
    "RandomCrop",
    "Reverb",
    "SequenceField",
    "ShardError",
    "Source",
    "SpecAugment",
    "Speed",
    "Supervisions",
    "Text",
    "Tokens",
    "Transform",
    "Value",
    "Video",
    "Volume",
    "WhisperFbank",
    "balanced",
    "fbank",
    "feature_stats",
    "limits",
    "stitch",
    "unpack",
    "whisper_fbank",
    "write",
]


def __dir__() -> list[str]:
    return list(__all__)
