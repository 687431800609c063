"""The batch shapes and samplers of other toolkits: `espnet`, `fairseq`, `lhotse` and `returnn`."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("espnet", "fairseq", "lhotse", "returnn"):
        raise AttributeError(f"module 'streambatch.toolkits' has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
