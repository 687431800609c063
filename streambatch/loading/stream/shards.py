"""Reads shards in one pass, and gives the examples, keys and fields that their indexes would."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from streambatch.corpus.beside import indexed_rule, readable_beside
from streambatch.corpus.shards import each_shard
from streambatch.errors import OptionError
from streambatch.fields.base import Field
from streambatch.fields.binding import column_of
from streambatch.fields.infer import infer_fields
from streambatch.formats.listing import Listing
from streambatch.formats.locations import SAMPLED_SHARDS, spread_over
from streambatch.formats.member_names import NameRule
from streambatch.formats.members import MemberShard
from streambatch.formats.opening import format_of
from streambatch.formats.shard import Record, Shard
from streambatch.plan.integers import permutation
from streambatch.storage.files import File
from streambatch.storage.settings import Storage

# The start of a shard, from which types are learnt, and names too if it has no index.
_HEAD_EXAMPLES = 256
_HEAD_BYTES = 4 << 20


def _head(records: Iterator[Record]) -> list[Record]:
    head = []
    size = 0
    for record in itertools.islice(records, _HEAD_EXAMPLES):
        head.append(record)
        size += record.size
        if size >= _HEAD_BYTES:
            break
    return head


def _parts_read(field: Field, listing: Listing) -> set[tuple[str, str]]:
    column = column_of(field, listing)
    return {(name, column.path) for name in column.names} if column else set()


def _unread_name(listing: Listing, fields: Mapping[str, Field]) -> str | None:
    """Something that the listing has and none of the fields reads."""
    read = set[tuple[str, str]]().union(*(_parts_read(field, listing) for field in fields.values()))
    stored = infer_fields([listing]).items()
    return next((name for name, field in stored if read.isdisjoint(_parts_read(field, listing))), None)


class ShardStream:
    def __init__(self, files: Sequence[File], storage: Storage, dots: str) -> None:
        self._files = files
        self._storage = storage
        self._dots = dots
        self._sampled = [files[number] for number in spread_over(files, SAMPLED_SHARDS)]  # As an index samples them.
        self._rule = self._judged_rule() if dots == "auto" else NameRule(dots)

    def _first_names(self, file: File) -> list[str]:
        return format_of(file).member_names(file, self._storage, first_only=True)

    def _judged_rule(self) -> NameRule | None:
        """One for all shards, from the starts of a few. A single shard is judged as it is read."""
        if len(self._files) == 1:
            return None
        with ThreadPoolExecutor(len(self._sampled)) as pool:
            names = list(pool.map(self._first_names, self._sampled))
        return NameRule.judged(*names) if any(names) else None

    def _records_of(self, file: File) -> Iterator[Record]:
        format = format_of(file)
        rule = self._rule
        if issubclass(format, MemberShard) and self._dots == "auto":
            rule = indexed_rule(file, self._storage) or rule
        return format.records(file, self._storage, rule)

    def _indexed_listing(self, file: File) -> Listing | None:
        beside = readable_beside(file, self._storage)
        if beside and beside.has_same_ends and beside.serves(NameRule(self._dots), self._storage):
            return beside.index.listing
        return None

    def _listing(self, file: File) -> Listing | None:
        """Of the whole shard if it has an index or describes itself, else of its start. None if that is empty."""
        format = format_of(file)
        if format.count(file) is not None:
            return format.scan(file, self._storage, NameRule()).listing
        listing = self._indexed_listing(file)
        if listing is None and (head := _head(self._records_of(file))):
            return head[0].origin.shard(head).listing
        return listing

    @cached_property
    def listings(self) -> list[Listing]:
        """Those from which names are learnt."""
        listings = each_shard(self._sampled, lambda at: self._listing(self._sampled[at]))
        return [listing for listing in listings if listing is not None]

    def heads(self) -> list[Record]:
        """The first examples of the sampled shards."""
        heads = each_shard(self._sampled, lambda at: _head(self._records_of(self._sampled[at])))
        return list(itertools.chain.from_iterable(heads))

    def refuse_new_fields(self, records: Sequence[Record], held: Sequence[Shard], fields: Mapping[str, Field]) -> None:
        """`held` are these records as shards. An index would have inferred a field for all that a sampled one has."""
        if not any(_unread_name(shard.listing, fields) for shard in held):
            return
        for file in self._sampled:
            own = [record for record in records if record.shard_name == file.name]
            if own and (name := _unread_name(own[0].origin.shard(own).listing, fields)):
                raise OptionError(
                    f"{file.name} has {name!r}, for which the start of the stream gave no field. "
                    "Name the fields, or give the shards an index with `streambatch index`."
                )

    def _known_count(self, file: File) -> int | None:
        count = format_of(file).count(file)
        if count is None and (listing := self._indexed_listing(file)) is not None:
            return len(listing)
        return count

    @cached_property
    def _first_numbers(self) -> list[int]:
        """Of the shards up to the first one whose examples cannot be counted."""
        counts = list(each_shard(self._files, lambda number: self._known_count(self._files[number])))
        firsts = [0]
        for count in counts:
            if count is None:
                break
            firsts.append(firsts[-1] + count)
        return firsts

    def first_number(self, name: str) -> int:
        """The number in the corpus of a shard's first example. Those that have no key go by their numbers."""
        number = self._numbers[name]
        if number == 0:
            return 0
        if number >= len(self._first_numbers):
            uncounted = self._files[len(self._first_numbers) - 1]
            raise OptionError(
                f"An example of {name} has no key, so it goes by its number, and one pass cannot count the examples "
                f"of {uncounted.name}. Give the shards an index with `streambatch index`."
            )
        return self._first_numbers[number]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {file.name: number for number, file in enumerate(self._files)}

    def _from_drawn_start(self, files: Sequence[File], draw: int) -> Iterator[Record]:
        """All examples, from a drawn one round to the one before it."""
        draw, at = divmod(draw, len(files))
        first = files[at]
        others = [*files[at + 1 :], *files[:at]]
        count = self._known_count(first)
        if count is None:
            count = sum(1 for _ in self._records_of(first))
        start = draw % max(count, 1)
        yield from itertools.islice(self._records_of(first), start, None)
        for file in others:
            yield from self._records_of(file)
        yield from itertools.islice(self._records_of(first), start)

    def records(self, reader: int, readers: int, seed: int | None, start_draw: int | None) -> Iterator[Record]:
        """One reader's examples. With more readers than shards, those that share a shard take its examples in turn."""
        files = list(self._files)
        if seed is not None:
            files = [files[at] for at in permutation(seed, len(files))]
        if readers <= len(files):
            own = files[reader::readers]
            sharer = 0
            sharers = 1
        else:
            sharer, shard = divmod(reader, len(files))
            own = [files[shard]]
            sharers = len(range(shard, readers, len(files)))
        if start_draw is not None:
            records = self._from_drawn_start(own, start_draw)
        else:
            records = itertools.chain.from_iterable(map(self._records_of, own))
        return itertools.islice(records, sharer, None, sharers)
