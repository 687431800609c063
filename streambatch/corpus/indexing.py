"""Gets a shard's index: from beside the shard, from the cache, or by reading the shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from streambatch.corpus.beside import Beside, warn_of_work, write_beside
from streambatch.corpus.cache import cached_name, file_prefix
from streambatch.corpus.index import ShardIndex, find_refs
from streambatch.corpus.indexfile import IndexFile
from streambatch.corpus.sections import Sections, read_cached, write_sections
from streambatch.errors import MissingExtraError
from streambatch.fields.base import Field
from streambatch.fields.binding import column_of, reading
from streambatch.fields.infer import infer_fields
from streambatch.formats.listing import Listing
from streambatch.formats.member_names import NameRule
from streambatch.formats.opening import listed_shard, scan_shard
from streambatch.formats.shard import Shard
from streambatch.storage.files import File
from streambatch.storage.settings import Storage

_NONE_BESIDE = ""


@dataclass(frozen=True)
class _Cached:
    """What the cache holds of a shard's index. It counts only beside the index that it was made beside."""

    path: Path
    beside: str  # That index's checksum.

    def read(self) -> IndexFile:
        cached = read_cached(self.path)
        return IndexFile(cached.named) if cached and cached.meta.get("origin") == self.beside else IndexFile()

    def write(self, index: IndexFile) -> None:
        write_sections(self.path, Sections(index.sections, {"origin": self.beside}))


def _opened(shard: Shard, stored: IndexFile, fields: Sequence[Field]) -> ShardIndex:
    return ShardIndex(shard, {field: stored.refs(field) for field in fields})


def _completed(
    file: File, storage: Storage, rule: NameRule, fields: Sequence[Field], given: IndexFile, cached: _Cached
) -> ShardIndex:
    """The index with what is `given`, and all else from the cache. What that lacks is built into it."""
    if not file.remote:
        stored = given if given.holds(fields) else given | cached.read()
        if stored.holds(fields):
            return _opened(listed_shard(file, stored.listing, storage), stored, fields)
    with storage.lock("index", cached.path.name):
        before = cached.read()  # Another process may have built it meanwhile.
        stored = given | before
        if stored.holds():
            shard = listed_shard(file, stored.listing, storage)
        else:
            shard = scan_shard(file, storage, rule)
            stored = IndexFile.of(shard.listing)
        for field in fields:
            if not stored.holds([field]):
                stored = stored.with_refs(find_refs(shard, field), [field])
                shard.data.check()
        after = stored if file.remote else stored - given  # So that workers need not ask for a remote index.
        if after.sections.keys() != before.sections.keys():
            cached.write(after)
    return _opened(shard, stored, fields)


def open_index(
    file: File, storage: Storage, rule: NameRule, fields: Sequence[Field] = (), *, verify: bool = True
) -> ShardIndex:
    """A shard's index with the refs of `fields`. What is missing is built once per machine, into the cache.

    Only a caller that has had these very bytes verified before, or will before it reads, may do without `verify`.
    """
    path = storage.path("indexes", f"{file_prefix(file)}-{cached_name([rule.mark, storage.absolute_root])}")
    if file.remote and not verify and (cached_copy := read_cached(path)):
        stored = IndexFile(cached_copy.named)
        if stored.holds(fields):
            return _opened(listed_shard(file, stored.listing, storage), stored, fields)
    beside = Beside.of(file, storage, check=verify or file.remote)
    if beside is None:
        return _completed(file, storage, rule, fields, IndexFile(), _Cached(path, _NONE_BESIDE))
    if verify:
        beside.verify(rule, storage)
    cached = _Cached(path, beside.checksum)
    if beside.serves(rule, storage):
        return _completed(file, storage, rule, fields, beside.index, cached)
    if beside.version == 1 and not path.exists():
        warn_of_work("is indexed again, because its index is of version 1", file)
    return _completed(file, storage, beside.rule_under(rule), fields, IndexFile(), cached)


def _spellings(name: str, field: Field, listing: Listing) -> list[Field]:
    """The field under each stored name by which users may ask for the same values."""
    column = column_of(field, listing)
    names = [name, *(column.names if column else ()), f"json:{name}"]
    spelt = [reading(field, other) for other in names]
    return [field, *(other for other in spelt if column_of(other, listing) == column)]


def write_index(file: File, storage: Storage, rule: NameRule, path: Path) -> IndexFile:
    """Builds the index of every field that a shard holds, and writes it to `path`, to lie beside the shard."""
    shard = scan_shard(file, storage, rule)
    stored = IndexFile.of(shard.listing)
    for name, field in infer_fields([shard.listing]).items():
        try:
            refs = find_refs(shard, field)
        except MissingExtraError:  # Whoever reads this field has the extra, and measures it then.
            continue
        stored = stored.with_refs(refs, _spellings(name, field, shard.listing))
    shard.data.check()
    write_beside(file, storage, stored, path)
    return stored
