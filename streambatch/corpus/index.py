"""One shard's index: a base part with its keys, and one part for each field that has been asked for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from streambatch.corpus.beside import Beside, warn_of_work, write_beside
from streambatch.corpus.cache import cached_name, file_prefix
from streambatch.corpus.parts import build_part
from streambatch.errors import MissingExtraError, OptionError
from streambatch.fields.base import Field
from streambatch.fields.infer import infer_fields
from streambatch.formats.opening import open_shard
from streambatch.formats.part import Part, read_cached, write_parts
from streambatch.formats.shard import Shard, resolve
from streambatch.formats.tar.names import NameRule
from streambatch.storage.files import File
from streambatch.storage.settings import Storage


class ShardIndex:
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
    return storage.path("indexes", f"{file_prefix(file)}-{cached_name([rule.mark, storage.absolute_root])}")


def _opened(file: File, storage: Storage, rule: NameRule, parts: dict[str, Part]) -> ShardIndex:
    """With these parts, and the base part scanned if they lack it."""
    if "base" in parts:
        shard = open_shard(file, storage, rule, parts["base"].meta["format"])
    else:
        shard = open_shard(file, storage, rule)
        parts = {"base": shard.scan()}
    return ShardIndex(shard, dict(parts), verifies=storage.verify)


def _suffices(parts: dict[str, Part], fields: list[Field]) -> bool:
    return "base" in parts and all(field.part in parts for field in fields)


@dataclass(frozen=True)
class _Cached:
    """The parts that the cache holds of a shard. They count only beside the index that they were made beside."""

    path: Path
    origin: str  # That index's checksum, or nothing.

    def read(self) -> dict[str, Part]:
        parts, meta = read_cached(self.path)
        return parts if meta.get("origin") == self.origin else {}

    def write(self, parts: dict[str, Part]) -> None:
        write_parts(self.path, parts, {"origin": self.origin})


def _completed(
    file: File, storage: Storage, rule: NameRule, fields: list[Field], given: dict[str, Part], cached: _Cached
) -> ShardIndex:
    """The index with the `given` parts, and all others from the cache. What that lacks is built into it."""
    if not file.remote:
        parts = given if _suffices(given, fields) else given | cached.read()
        if _suffices(parts, fields):
            return _opened(file, storage, rule, parts)
    with storage.lock("index", cached.path.name):
        before = cached.read()  # Another process may have built it meanwhile.
        indexed = _opened(file, storage, rule, given | before)
        indexed.build(fields)
        # A remote index is copied whole, so that workers need not ask for it.
        after = {name: part for name, part in indexed.parts.items() if file.remote or name not in given}
        if after.keys() != before.keys():
            cached.write(after)
    return indexed


def open_index(
    file: File, storage: Storage, rule: NameRule, fields: Iterable[Field] = (), *, verify: bool = True
) -> ShardIndex:
    """A shard's index with the parts that `fields` need. What is missing is built once per machine, into the cache.

    Only a caller that has had these very bytes verified before, or will before it reads, may do without `verify`.
    """
    fields = list(fields)
    path = _cache_path(file, storage, rule)
    if file.remote and not verify and _suffices(copy := read_cached(path)[0], fields):
        return _opened(file, storage, rule, copy)
    beside = Beside.of(file, storage, check=verify or file.remote)
    if beside is None:
        return _completed(file, storage, rule, fields, {}, _Cached(path, ""))
    if verify:
        beside.verify(rule, storage)
    cached = _Cached(path, beside.checksum)
    if beside.serves(rule, storage):
        return _completed(file, storage, rule, fields, beside.parts, cached)
    if beside.meta["version"] == 1 and not path.exists():
        warn_of_work("is indexed again, because its index is of version 1", file)
    return _completed(file, storage, beside.rule_under(rule), fields, {}, cached)


def write_index(file: File, storage: Storage, rule: NameRule, path: Path) -> ShardIndex:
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
