"""Decides once for a source how the names of its tar members split into key and field."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from streambatch.corpus.beside import Beside
from streambatch.corpus.cache import forgotten, remembered
from streambatch.corpus.sections import Sections
from streambatch.errors import OptionError, one_of
from streambatch.formats.listing import Listing
from streambatch.formats.locations import SAMPLED_SHARDS, find_companion, index_location, spread_over
from streambatch.formats.member_names import DOTS, NameRule, labels_of, last_word
from streambatch.formats.opening import format_of
from streambatch.formats.parquet.columns import bytes_of
from streambatch.storage.files import File
from streambatch.storage.settings import Storage, digest

_COMPARED_WORDS = 64  # Of those at the ends of one shard's keys. A label would be among the commonest.


class Naming(NamedTuple):
    rule: NameRule
    edition: str  # Changes when the corpus is indexed again, so that every machine's catalog is made again.


def _judged(files: Sequence[File], storage: Storage, *, keep_splits: bool) -> NameRule:
    def evidence(file: File) -> NameRule | list[str]:
        if keep_splits and (beside := Beside.of(file, storage)):
            return beside.rule or []
        return format_of(file).member_names(file, storage, first_only=False)

    with ThreadPoolExecutor(len(files)) as pool:
        found = list(pool.map(evidence, files))
    rule = NameRule.judged(*(names for names in found if isinstance(names, list)))
    return NameRule("auto", rule.labels.union(*(kept.labels for kept in found if isinstance(kept, NameRule))))


def naming_of(files: Sequence[File], storage: Storage, dots: str = "auto", *, keep_splits: bool = True) -> Naming:
    """Judged on a few shards together. With `keep_splits`, their indexes speak for those that have one."""
    one_of("dots", dots, DOTS)
    sampled = [files[number] for number in spread_over(files, SAMPLED_SHARDS)]
    with ThreadPoolExecutor(len(sampled)) as pool:
        run = pool.map if sampled[0].remote else map
        indexes = list(run(lambda file: find_companion(index_location(file.location), storage), sampled))
    edition = digest([index and index.identity for index in indexes], forgotten(files, storage))
    if dots != "auto":
        return Naming(NameRule(dots), edition)

    def build() -> Sections:
        return Sections({}, {"labels": sorted(_judged(sampled, storage, keep_splits=keep_splits).labels)})

    cached = remembered(storage, "names", ([file.identity for file in sampled], edition, keep_splits), build)
    return Naming(NameRule("auto", frozenset(cached.meta["labels"])), edition)


class Words(NamedTuple):
    """The words before the suffixes of one shard's members, by where the split has put them."""

    in_fields: frozenset[str] = frozenset()
    in_keys: frozenset[str] = frozenset()
    kept: bool = False  # Whether the split is that of a version 1 index, which judged each shard alone.

    @staticmethod
    def of(listing: Listing) -> "Words":
        if listing.dots is None:
            return Words()
        kept = listing.dots == "kept"
        in_fields = frozenset(label.rpartition(".")[2] for label in labels_of(listing.kinds))
        keys, _ = bytes_of(listing.keys)
        if b"." not in bytes(keys):
            return Words(in_fields, kept=kept)
        counts = Counter(word.lower() for word in map(last_word, listing.keys.to_pylist()) if word)
        in_keys = frozenset(word for word, _ in counts.most_common(_COMPARED_WORDS))
        return Words(in_fields, in_keys - in_fields, kept)


def refuse_disagreement(files: Sequence[File], words: Sequence[Words]) -> None:
    """A word that the sampled shards did not settle, or shards that were indexed apart, may have gone both ways."""
    shards = list(zip(files, words, strict=True))
    all_holders = {word: file for file, own in shards for word in own.in_fields}
    new_holders = {word: file for file, own in shards if not own.kept for word in own.in_fields}
    for file, own in shards:
        holders = new_holders if own.kept else all_holders  # What version 1 has indexed must still open.
        for word in sorted(own.in_keys & holders.keys()):
            raise OptionError(
                f"In member names such as KEY.{word}.SUFFIX, {word!r} belongs to the field in {holders[word].name}, "
                f"but to the key in {file.name}. Choose with sb.Source(shards, dots='field') or dots='key'."
            )
