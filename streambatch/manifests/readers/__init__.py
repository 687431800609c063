"""One module for each corpus format. To add a format, add a module with these three names:

`RANK`, a number that orders detection, lowest first; `detect(paths, disk) -> bool`; and `read(paths, context)`, which
yields `Entry`s. The module's name is the format's, and belongs in `CorpusFormat`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.entry import Entry


class CorpusReader(NamedTuple):
    name: str
    rank: int
    detect: Callable[[Sequence[Path], Disk], bool]
    read: Callable[[Sequence[Path], Context], Iterable[Entry]]


def reader_called(name: str) -> CorpusReader:
    module = importlib.import_module(f"{__name__}.{name}")
    return CorpusReader(name, module.RANK, module.detect, module.read)


@functools.cache
def _readers() -> list[CorpusReader]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return sorted(map(reader_called, names), key=lambda reader: reader.rank)


def detected(paths: Sequence[Path], context: Context, *, described_only: bool = False) -> CorpusReader | None:
    """Any folder is one of audio, so with `described_only` that does not count."""
    for reader in _readers():
        is_fallback = reader.name == "folder" and context.disk.is_folder(paths[0])
        if not (described_only and is_fallback) and reader.detect(paths, context.disk):
            return reader
    return None
