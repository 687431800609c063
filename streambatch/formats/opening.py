"""Tells the format of a file. Every subclass of `Shard` in a module of this package is one."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache

from streambatch import formats
from streambatch.errors import ShardError
from streambatch.formats.ipc.shard import ArrowShard
from streambatch.formats.listing import Listing
from streambatch.formats.member_names import NameRule
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.shard import OwnFile, Shard
from streambatch.formats.tar.shard import TarShard
from streambatch.storage.files import File
from streambatch.storage.inflate import is_plain_tar
from streambatch.storage.settings import Storage

_HEAD_BYTES = 512


def _descendants(parent: type[Shard]) -> Iterator[type[Shard]]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


@cache
def _formats() -> dict[str, type[Shard]]:
    for module in pkgutil.iter_modules(formats.__path__):
        importlib.import_module(f"{formats.__name__}.{module.name}")
    found: list[type[Shard]] = [TarShard, ParquetShard, ArrowShard]
    found += _descendants(Shard)  # type: ignore[type-abstract]
    return {kind.format: kind for kind in found if vars(kind).get("suffixes")}


def is_shard_name(name: str) -> bool:
    suffixes = tuple(suffix for kind in _formats().values() for suffix in kind.suffixes)
    return not name.startswith(".") and name.lower().endswith(suffixes)


def listed_shard(file: File, listing: Listing, storage: Storage) -> Shard:
    """The shard that an index has listed."""
    if isinstance(file, OwnFile):
        return file.format(file, listing, storage)
    if listing.format not in _formats():
        raise ShardError(
            f"The index of {file.name} is for {listing.format!r} shards, which are not known. "
            f"Upgrade streambatch, or run `streambatch index --force {file.name}`."
        )
    return _formats()[listing.format](file, listing, storage)


def _marked_format(file: File) -> type[Shard] | None:
    if isinstance(file, OwnFile):
        return file.format
    head = file.blob().read(0, _HEAD_BYTES)
    if is_plain_tar(head):  # Its first member's name may begin like any other format.
        return TarShard
    return next((kind for kind in _formats().values() if kind.recognises(head)), None)


def is_shard(file: File) -> bool:
    """Whether it starts with the mark of a format. A compressed one does not."""
    return _marked_format(file) is not None


def format_of(file: File) -> type[Shard]:
    """Old tars have no mark of their own, so whatever is not recognised is tried as one."""
    return _marked_format(file) or TarShard


def scan_shard(file: File, storage: Storage, rule: NameRule) -> Shard:
    return format_of(file).scan(file, storage, rule)
