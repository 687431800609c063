"""One module for each corpus format. To add a format, add a module with these three names:

`RANK`, a number that orders detection, lowest first; `detect(paths) -> bool`; and `read(paths, context)`, which yields
`Entry`s. The module's name is the format's name on the command line.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from streambatch.convert.context import Context
from streambatch.convert.entry import Entry
from streambatch.errors import OptionError, one_of


class CorpusFormat(NamedTuple):
    name: str
    rank: int
    detect: Callable[[Sequence[Path]], bool]
    read: Callable[[Sequence[Path], Context], Iterable[Entry]]


def format_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def _format(name: str) -> CorpusFormat:
    module = importlib.import_module(f"{__name__}.{name}")
    return CorpusFormat(name, module.RANK, module.detect, module.read)


def find_format(paths: Sequence[Path], name: str | None = None) -> CorpusFormat:
    names = format_names()
    if name is not None:
        one_of("--from", name, names)
        return _format(name)
    for candidate in sorted(map(_format, names), key=lambda format: format.rank):
        if candidate.detect(paths):
            return candidate
    raise OptionError(f"Cannot tell the format of {paths[0]}. Name it with --from: {', '.join(names)}.")
