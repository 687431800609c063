"""The record that streambatch leaves in the shards that it writes."""

import json
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from streambatch.errors import ShardError

SHARD_VERSION = 2  # Every earlier one stays readable.


class OwnRecord(NamedTuple):
    version: int
    rates: dict[str, float]  # Frames a second, by stored name.
    optional: tuple[str, ...]  # The sequence fields that some examples of the corpus lack.


def record_text(rates: Mapping[str, float], optional: Collection[str], **more: object) -> str:
    said = {"optional": sorted(optional)} if optional else {}
    return json.dumps({"version": SHARD_VERSION, **more, "rates": rates, **said})


def own_record(text: str | bytes | None, name: str) -> OwnRecord | None:
    """None for a shard that another program wrote."""
    if text is None:
        return None
    try:
        stored = json.loads(text)
        record = OwnRecord(stored["version"], stored["rates"], tuple(map(str, stored.get("optional", ()))))
        sound = all(isinstance(rate, int | float) and 0 < rate < math.inf for rate in record.rates.values())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        sound = False
    if not sound or record.version not in range(1, SHARD_VERSION + 1):
        raise ShardError(f"{name} is damaged or was written by a newer streambatch. Write it again, or upgrade.")
    return record
