"""One module for each corpus format. To add a format, add a module with these three names:

`RANK`, a number that orders detection, lowest first; `detect(paths) -> bool`; and `read(paths, context)`, which yields
`Entry`s. The module's name is the format's name on the command line.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from streambatch.errors import OptionError, one_of


def format_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def find_format(paths: Sequence[Path], name: str | None = None) -> Any:
    if name is not None:
        one_of("--from", name, format_names())
        return importlib.import_module(f"{__name__}.{name}")
    modules = [importlib.import_module(f"{__name__}.{found}") for found in format_names()]
    for module in sorted(modules, key=lambda module: module.RANK):
        if module.detect(paths):
            return module
    raise OptionError(f"Cannot tell the format of {paths[0]}. Name it with --from: {', '.join(format_names())}.")
