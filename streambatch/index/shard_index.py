"""One shard's index: a base part with its keys, and one part for each field that has been asked for."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from streambatch.errors import MissingExtraError, OptionError
from streambatch.fields.base import Field
from streambatch.fields.infer import infer_fields
from streambatch.index.beside import Beside, warn_of_work, write_beside
from streambatch.index.cache import cached_name, file_prefix
from streambatch.index.parts import build_part
from streambatch.shards.files import File
from streambatch.shards.formats import open_shard
from streambatch.shards.part import Part, read_cached, write_parts
from streambatch.shards.shard import Shard, resolve
from streambatch.shards.storage import Storage
from streambatch.shards.tarnames import NameRule


class Indexed:
    """A shard and the parts that describe it."""

    def __init__(self, shard: Shard, parts: dict[str, Part], *, verifies: bool = False) -> None:
        self.shard = shard
        self.parts = parts
        self.base = parts["base"]
        self.verifies = verifies  # Whether values that are read are compared with their checksums.
        self.on_stale_length: Callable[[int], None] | None = None  # Is told the row.

    def __len__(self) -> int:
        return len(self.base["key"])

    def build(self, fields: Iterable[Field]) -> None:
        """Makes the parts that these fields lack."""
        count = len(self.parts)
        for field in fields:
            if field.part not in self.parts:
                column = resolve(field.stored or "", field.reads, self.base.meta)
                try:
                    self.parts[field.part] = build_part(field, self.shard, self.base, column)
                except OptionError as error:
                    raise OptionError(f"{self.shard.file.name}: {error}") from None
        if len(self.parts) > count:
            self.shard.data(self.base).check()


def _cache_path(file: File, storage: Storage, rule: NameRule) -> Path:
    root = storage.root and os.path.abspath(storage.root)
    return storage.path("indexes", f"{file_prefix(file)}-{cached_name([rule.mark, root])}")


def _opened(file: File, storage: Storage, rule: NameRule, parts: dict[str, Part]) -> Indexed:
    """With these parts, and the base part scanned if they lack it."""
    if "base" in parts:
        shard = open_shard(file, storage, rule, parts["base"].meta["format"])
    else:
        shard = open_shard(file, storage, rule)
        parts = {"base": shard.scan()}
    return Indexed(shard, dict(parts), verifies=storage.verify)


def _suffices(parts: dict[str, Part], fields: list[Field]) -> bool:
    return "base" in parts and all(field.part in parts for field in fields)


def _added_to(origin: str, path: Path) -> dict[str, Part]:
    """The cached parts, if they were made beside the same index, or like now beside none."""
    parts, meta = read_cached(path)
    return parts if meta.get("origin") == origin else {}


def open_index(
    file: File, storage: Storage, rule: NameRule, fields: Iterable[Field] = (), *, verify: bool = True
) -> Indexed:
    """A shard's index with the parts that `fields` need. What is missing is built once per machine, into the cache.

    Only a caller that has had these very bytes verified before may do without `verify`.
    """
    fields = list(fields)
    path = _cache_path(file, storage, rule)
    if file.remote and not verify and _suffices(copied := read_cached(path)[0], fields):
        return _opened(file, storage, rule, copied)
    beside = Beside.of(file, storage, check=verify or file.remote)
    origin = beside.checksum if beside else ""
    stored: dict[str, Part] = {}
    if beside and beside.serves(rule, storage):
        stored = beside.parts
        if verify:
            beside.verify(storage)
    elif beside:
        beside.verify_ends()
        rule = beside.rule_under(rule)
    if not file.remote:
        known = stored if _suffices(stored, fields) else stored | _added_to(origin, path)
        if _suffices(known, fields):
            return _opened(file, storage, rule, known)
    with storage.lock("index", path.name):
        cached = _added_to(origin, path)  # Another process may have built it meanwhile.
        if beside and beside.meta["version"] == 1 and not stored and not cached:
            warn_of_work("is indexed again, because its index is of version 1", file)
        indexed = _opened(file, storage, rule, stored | cached)
        indexed.build(fields)
        # A remote index is copied whole, so that workers need not ask for it.
        kept = {name: part for name, part in indexed.parts.items() if file.remote or name not in stored}
        if kept.keys() != cached.keys():
            write_parts(path, kept, {"origin": origin})
    return indexed


def write_index(file: File, storage: Storage, rule: NameRule, path: Path) -> Indexed:
    """Builds the index of every field that a shard holds, and writes it to `path`, to lie beside the shard."""
    indexed = _opened(file, storage, rule, {})
    base = indexed.base
    for name, field in infer_fields([base]).items():
        try:
            indexed.build([field])
        except MissingExtraError:  # Whoever reads this field has the extra, and measures it then.
            continue
        # Users name a member in several ways. They share the columns, since each costs only its name.
        column = resolve(field.stored or name, field.reads, base.meta)
        for alias in (name, *(column.names if column else ()), f"json:{name}"):
            if resolve(alias, field.reads, base.meta) == column:
                indexed.parts.setdefault(field.renamed(alias).part, indexed.parts[field.part])
    write_beside(file, storage, indexed.parts, path)
    return indexed
