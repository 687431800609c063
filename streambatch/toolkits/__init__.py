"""The batch shapes, samplers and trainers of others: `espnet`, `fairseq`, `lhotse`, `returnn` and `transformers`."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("espnet", "fairseq", "lhotse", "returnn", "transformers"):
        raise AttributeError(f"module 'streambatch.toolkits' has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
