"""Links to values that only Lhotse or lilcom can load."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import need
from streambatch.fields.base import guarded
from streambatch.formats.refs import Ref
from streambatch.formats.waves import Wave
from streambatch.manifests.links.base import Link, LinkKind, held

_LILCOM_RATIO = 3  # A guess.


@dataclass(frozen=True)
class ThroughLhotse(Link):
    """The audio, the features or a custom value of a cut. Its paths are absolute, and lead to no command or URL."""

    cut: str  # As JSON.
    field: str
    paths: tuple[str, ...]
    guessed_bytes: int

    def _load(self) -> Wave | AnyArray:
        cut = need("lhotse.cut.set", "lhotse").deserialize_cut(json.loads(self.cut))
        if self.field == "audio":
            return Wave(cut.load_audio().T, cut.sampling_rate)
        if self.field == "features":
            return np.asarray(cut.load_features())
        return np.asarray(cut.load_custom(self.field))

    def open(self) -> Ref:
        return held(guarded(self._load))

    @property
    def files(self) -> Sequence[str]:
        return self.paths

    @property
    def kind(self) -> LinkKind:
        return "audio" if self.field == "audio" else "array"

    def written_bytes(self) -> int:
        return self.guessed_bytes


@dataclass(frozen=True)
class Lilcom(Link):
    compressed: Link

    def open(self) -> Ref:
        frames = guarded(need("lilcom", "lhotse").decompress, self.compressed.open().contents())
        return held(np.asarray(frames, np.float32))

    @property
    def files(self) -> Sequence[str]:
        return self.compressed.files

    @property
    def kind(self) -> LinkKind:
        return "array"

    def written_bytes(self) -> int:
        return self.compressed.written_bytes() * _LILCOM_RATIO
