"""Closes the passes that are still open when the interpreter exits."""

import atexit
import contextlib
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

_open = weakref.WeakSet[Generator[Any, None, None]]()


def closed_at_exit(generator: Generator[T, None, None]) -> Generator[T, None, None]:
    """Left to the interpreter, its clean-up would run once modules have lost their globals, and print errors."""
    _open.add(generator)
    return generator


@atexit.register
def _close_all() -> None:
    for generator in list(_open):
        with contextlib.suppress(ValueError):  # A daemon thread is running it.
            generator.close()
