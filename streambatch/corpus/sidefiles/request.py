"""What the reader of a side file is told, and the keys that its rows must match."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from streambatch.corpus.catalog import Catalog
from streambatch.corpus.manifest import ManifestShards
from streambatch.corpus.shards import Shards
from streambatch.corpus.summary import BlockSize
from streambatch.manifests.links.base import Link
from streambatch.manifests.links.origins import recording_names
from streambatch.manifests.options import Intake
from streambatch.manifests.paths import stem, without_suffix
from streambatch.manifests.report import Report
from streambatch.storage.files import File
from streambatch.storage.settings import digest

Spelling = Callable[[str], str]

PATH_SPELLINGS: tuple[Spelling, ...] = (str, without_suffix, stem)  # How a path may stand for a key.


class Main:
    """The source that is joined to. Its keys are read only for a side that needs them."""

    def __init__(self, shards: Shards, key: str | None, blocks: BlockSize, *, has_own_root: bool) -> None:
        self.shards = shards
        self.key = key
        self.identity = digest(shards.identity, key)
        self.has_own_root = has_own_root  # A side's paths must not start there, or they could name the same files.
        self._blocks = blocks

    @cached_property
    def keys(self) -> list[str]:
        catalog = Catalog(self.shards, {}, self.key, self._blocks)
        return catalog.keys(np.arange(len(catalog)))

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {key: number for number, key in enumerate(self.keys)}

    def audio_links(self) -> Iterator[tuple[str, Link | None]]:
        """Each example's key and audio. Only a manifest tells where that is from."""
        links = self.shards.audio_links() if isinstance(self.shards, ManifestShards) else ()
        return zip(self.keys, itertools.chain(links, itertools.repeat(None)), strict=False)

    @cached_property
    def recordings(self) -> set[str]:
        """The names of those that its examples are from."""
        return {name for _, link in self.audio_links() if link for name in recording_names(link)}

    def knows(self, name: str) -> bool:
        """As an example or as a recording."""
        return name in self.numbers or name in self.recordings

    def spelling_of(self, paths: Iterable[str]) -> Spelling:
        """The one that makes the most keys of these paths, and of several the most exact."""
        found = Counter(spell for path in paths for spell in PATH_SPELLINGS if spell(path) in self.numbers)
        return max(PATH_SPELLINGS, key=found.__getitem__)


@dataclass(kw_only=True)
class Request:
    files: Sequence[File]
    name: str | None  # That of the join.
    key: str | None  # The column that the user has named, which may be another file's.
    intake: Intake
    _main: Main
    report: Report = field(default_factory=Report)
    has_key: bool = False  # Whether the files turn out to have the column `key`.
    needs_main: bool = False  # Whether the result holds only for this main source.

    @property
    def main(self) -> Main:
        """Asking for it ties the result to this source, so that it is cached for no other."""
        self.needs_main = True
        return self._main

    @property
    def title(self) -> str:
        """What messages call the files."""
        first, *others = self.files
        return f"{first.name} and {len(others)} more" if others else first.name
