"""One shard's index: a base part with its keys, and one part for each field that has been asked for."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from streambatch.errors import OptionError, ShardError
from streambatch.fields.base import MISSING, Field
from streambatch.fields.infer import infer_fields
from streambatch.shards.files import File
from streambatch.shards.formats import open_shard
from streambatch.shards.locations import find_companion, index_location
from streambatch.shards.part import FORMAT_VERSION, Part, contents, pack, pick, unpack
from streambatch.shards.shard import Shard, resolve
from streambatch.shards.storage import Storage, digest, replacing

_SAMPLE, _SAMPLES, _WHOLE_BYTES = 32 << 10, 64, 16 << 20


def _hash(file: File, starts: Iterable[int], size: int) -> str:
    hasher = xxhash.xxh3_128()
    for start in starts:
        hasher.update(file.read(start, min(size, file.size - start)))
    return hasher.hexdigest()


def _ends(file: File) -> str:
    return _hash(file, sorted({0, max(file.size - _SAMPLE, 0)}), _SAMPLE)


def _body(file: File) -> str:
    if file.size <= _WHOLE_BYTES:
        return _hash(file, range(0, file.size, 1 << 20), 1 << 20)
    return _hash(file, range(0, file.size, file.size // _SAMPLES), _SAMPLE)


class Indexed:
    """A shard and the parts that describe it."""

    def __init__(self, shard: Shard, parts: dict[str, Part]) -> None:
        self.shard, self.parts, self.base = shard, parts, parts["base"]

    def __len__(self) -> int:
        return len(self.base["key"])

    def build(self, fields: Iterable[Field]) -> dict[str, Part]:
        """Makes the parts that these fields lack, and returns them."""
        built = {}
        for field in fields:
            if field.part not in self.parts:
                column = resolve(field.stored or "", field.reads, self.base.meta)
                try:
                    built[field.part] = self.parts[field.part] = field.build(self.shard, self.base, column)
                except OptionError as error:
                    raise OptionError(f"{self.shard.file.name}: {error}") from None
                # A path into JSON counts as found only where some example has a value there.
                held = bool(column and (not column.path or (built[field.part]["form"] != MISSING).any()))
                built[field.part].meta["found"] = held
        if built:
            self.shard.data(self.base).check()
        return built


def _cache_path(file: File, storage: Storage) -> Path:
    return storage.path("indexes", digest(FORMAT_VERSION, file.identity))


def read_cached(path: Path) -> tuple[dict[str, Part], dict[str, Any]]:
    """A file of the cache. One that is missing or damaged reads as empty, and is made again."""
    with contextlib.suppress(OSError, ValueError):
        return unpack(contents(path))
    return {}, {}


def write_parts(path: Path, parts: dict[str, Part], meta: dict[str, Any]) -> None:
    with replacing(path) as out:
        out.writelines(pack(parts, meta))


def read_beside(file: File, storage: Storage, *, verify: bool) -> dict[str, Part]:
    found = find_companion(index_location(file.location), storage)
    if found is None:
        return {}
    remedy = f"Restore the shard, or if it is right, run `streambatch index --force {file.name}`."
    try:
        parts, meta = unpack(found.read(0, found.size) if found.remote else contents(Path(found.location)))
    except ValueError as error:
        raise ShardError(
            f"The index of {file.name} is damaged: {error}. Run `streambatch index --force {file.name}`."
        ) from None
    # An index gets its shard's time when written. If a copy lost that, the content decides.
    same = file.size == meta["size"] and (
        not verify
        or (
            _ends(file) == meta["ends"]
            and (file.remote or found.version == file.version or _body(file) == meta["body"])
        )
    )
    if not same:
        keys, base = parts["base"]["key"], parts["base"]
        ends = [base[name] + base[f"{name[:-7]}:size"] for name in base.columns if name.endswith(":offset")]
        lost = int(np.argmax(np.max(ends, axis=0) > file.size)) if ends else 0
        key = f", so {pick(keys, np.array([lost]))[0] or str(lost)!r} and others cannot be trusted" if len(keys) else ""
        how = "is cut short" if file.size < meta["size"] else "has changed"
        raise ShardError(
            f"{file.name} {how} since it was indexed ({meta['size']:,} bytes then, {file.size:,} now){key}. "
            f"The index is stale. {remedy}"
        )
    return parts


def open_index(file: File, storage: Storage, fields: Iterable[Field] = (), *, verify: bool = True) -> Indexed:
    """A shard's index with the parts that `fields` need. What is missing is built once per machine, into the cache."""
    path, fields = _cache_path(file, storage), list(fields)
    cached = read_cached(path)[0]
    parts = cached if "base" in cached else read_beside(file, storage, verify=verify) | cached
    if "base" in parts and all(field.part in parts for field in fields) and (cached or not file.remote):
        return Indexed(open_shard(file, storage, parts["base"].meta["format"]), parts)
    with storage.lock("index", path.name):
        cached = read_cached(path)[0]  # Another process may have built it meanwhile.
        known = parts | cached
        shard = open_shard(file, storage, known["base"].meta["format"] if "base" in known else None)
        added = {} if "base" in known else {"base": shard.scan()}
        indexed = Indexed(shard, known | added)
        added |= indexed.build(fields)
        if added or not cached:
            write_parts(path, indexed.parts if file.remote else cached | added, {})
    return indexed


def write_index(file: File, storage: Storage, path: Path) -> Indexed:
    """Builds the index of every field that a shard holds, and writes it to `path`, to lie beside the shard."""
    shard = open_shard(file, storage)
    indexed = Indexed(shard, {"base": shard.scan()})
    base = indexed.base
    for name, field in infer_fields([base]).items():
        indexed.build([field])
        # Users name a member in several ways. They share the columns, since each costs only its name.
        column = resolve(field.stored or name, field.reads, base.meta)
        for alias in (name, *(column.names if column else ()), f"json:{name}"):
            if resolve(alias, field.reads, base.meta) == column:
                indexed.parts.setdefault(field.renamed(alias).part, indexed.parts[field.part])
    write_parts(path, indexed.parts, {"size": file.size, "ends": _ends(file), "body": _body(file)})
    if not file.remote:
        os.utime(path, ns=(int(file.version), int(file.version)))
    return indexed
