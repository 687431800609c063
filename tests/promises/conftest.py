import sys

import pytest

from tests.promises.pool import write_pool

# Sizes at which the code for large corpora takes over, brought within reach of a hundred examples.
LOW_THRESHOLDS = {
    "SLICE": 7,
    "REMEMBER_ROWS": 10,
    "PROBE_ROWS": 20,
    "MOST_BLOCKS": 9,
    "MOST_CELLS": 16,
    "KEPT_ROWS": 1,
    "TILE": 1024,
    "SMALL_BYTES": 0,
    "FILL_BYTES": 1,
}
STORED_HASHES = "streambatch.storage.identity"  # Its sizes are part of the index format, and are no thresholds.


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    return write_pool(tmp_path_factory.mktemp("pool"))


@pytest.fixture
def lower(monkeypatch, tmp_path):
    """A function that lowers the named thresholds, or all of them, in every module that holds them."""

    def lower(*names):
        monkeypatch.setenv("STREAMBATCH_CACHE", str(tmp_path / "cache"))  # What is cached depends on them.
        modules = [module for name, module in sys.modules.items() if name.startswith("streambatch.")]
        modules = [module for module in modules if module.__name__ != STORED_HASHES]
        for name in names or LOW_THRESHOLDS:
            places = [(module, own) for module in modules for own in (name, f"_{name}") if own in vars(module)]
            assert places, f"no module has the threshold {name}"
            for module, own in places:
                monkeypatch.setattr(module, own, LOW_THRESHOLDS[name])

    return lower


@pytest.fixture(params=["usual", "low"])
def thresholds(request, lower):
    """Runs a test twice: as small corpora are handled, and as large ones are."""
    if request.param == "low":
        lower()
    return request.param
