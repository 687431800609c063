"""An example as a stream gives it."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """Where examples come from, and what that shard has noted about them."""

    name: str
    about: Mapping[str, Any] = {}


Record = tuple[str, dict[str, Any], Origin]  # An example's key and plain values.
