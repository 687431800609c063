"""Sizes at which the code for large corpora takes over, brought within reach of a hundred examples."""

import contextlib
import sys
from unittest import mock

import streambatch.plan.mix.schedule  # noqa: F401 (it is loaded on demand, but its thresholds must be found)

LOW_THRESHOLDS = {
    "SLICE": 7,
    "REMEMBER_ROWS": 10,
    "REMEMBERED_ROWS": 10,
    "PROBE_ROWS": 20,
    "MOST_BLOCKS": 9,
    "MOST_CELLS": 16,
    "KEPT_ROWS": 1,
    "TILE": 1024,
    "SMALL_BYTES": 0,
    "FILL_BYTES": 1,
    "SMALL_ROWS": 3,
    "SECTION_ROWS": 25,
    "LEAST_TRACT_ROWS": 2,
    "OPEN_SHARDS": 2,
    "LEAST_OPEN_SHARDS": 1,
    "WINDOW_BATCHES": 4,
    "PACKED_WINDOW_BATCHES": 4,
    "MIX_BATCHES": 4,
    "GROUP_BATCHES": 2,
    "BUCKET_BATCHES": 2,
    "SOURCE_ROWS": 1,
    "SCATTERED_ROWS": 20,
    "TUPLE_WINDOW_ROWS": 30,
    "LEAST_STEPS": 2,
}
QUOTA_THRESHOLDS = {"LARGE_ROWS": 1000, "SECTION_ROWS": 400, "PART_BATCHES": 20}
STORED_HASHES = "streambatch.storage.identity"  # Its sizes are part of the index format, and are no thresholds.


@contextlib.contextmanager
def lowered(thresholds):
    """Sets each in every module that holds it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("streambatch.")]
    modules = [module for module in modules if module.__name__ != STORED_HASHES]
    with contextlib.ExitStack() as stack:
        for name, value in thresholds.items():
            places = [(module, own) for module in modules for own in (name, f"_{name}") if own in vars(module)]
            assert places, f"no module has the threshold {name}"
            for module, own in places:
                stack.enter_context(mock.patch.object(module, own, value))
        yield
