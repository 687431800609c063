"""Tells what a user's subclass of a field has changed."""

import itertools
from functools import cache


def is_builtin(kind: type) -> bool:
    return kind.__module__.startswith("streambatch.")


def builtin_class(field: object) -> type:
    return next(filter(is_builtin, type(field).__mro__))


@cache
def _defined_by_user(kind: type) -> frozenset[str]:
    own = itertools.takewhile(lambda parent: not is_builtin(parent), kind.__mro__)
    return frozenset(name for parent in own for name in vars(parent))


def overrides(field: object, *methods: str) -> bool:
    """Whether any of these methods is a user's own."""
    kind: type = type(field)
    return any(method in vars(field) or method in _defined_by_user(kind) for method in methods)
