"""Opens what is joined to a source, and settles which columns hold the keys."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from streambatch.corpus.cache import remembered
from streambatch.corpus.catalog import small_values
from streambatch.corpus.matching import holds_keys
from streambatch.corpus.opening import find_source
from streambatch.corpus.sections import Sections
from streambatch.corpus.shards import Shards, StoredShards
from streambatch.corpus.sidefiles.caching import SideShards
from streambatch.corpus.sidefiles.finding import side_files
from streambatch.corpus.sidefiles.kinds import BY_LINE
from streambatch.corpus.sidefiles.request import Main, Request
from streambatch.corpus.sidefiles.timed import TIMED
from streambatch.corpus.sides import Side
from streambatch.corpus.source import JoinEntry, Source, join_entries
from streambatch.corpus.summary import BlockSize
from streambatch.errors import OptionError
from streambatch.fields.base import Field
from streambatch.fields.binding import unknown_field
from streambatch.fields.infer import RESERVED, infer_fields, small_names, stored_by_output
from streambatch.fields.values import Value


class Sides(NamedTuple):
    main_key: str | None  # The source's `key`, unless only a side has that column.
    sides: list[Side]


def _as_source(entry: JoinEntry, main: Source) -> Source:
    if entry.name in RESERVED:
        raise OptionError(f"A join cannot be called {entry.name!r}: batches use that name themselves. Rename it.")
    side = entry.files
    if not isinstance(side, Source):
        return Source(side, dots=main.dots)  # type: ignore[arg-type]
    others = (side.weight, side.temperature, side.transforms, side.where, side.join)
    if side.fields or side.tags or any(option is not None for option in others):
        raise OptionError(
            "A Source that is joined takes only key, columns, split, format, root and dots. "
            "Give its other options to the main one."
        )
    return side


def _lacks_audio(shards: Shards, wanted: Mapping[str, Field] | None) -> bool:
    """Whether the user asks for audio, and the source itself has none."""
    audio = {name: field for name, field in (wanted or {}).items() if field.inputs.likeliest == "audio"}
    kinds = (own.kind for listing in shards.listings for own in stored_by_output(listing).values())
    return bool(audio) and "audio" not in kinds and not any(map(shards.bind, audio, audio.values()))


def _open(name: str | None, side: Source, key: str | None, main: Main, *, lacks_audio: bool) -> StoredShards:
    storage = main.shards.storage.under(side.root)
    found = find_source(side, storage if side.root or not main.has_own_root else replace(storage, root=None))
    wants_audio = lacks_audio or bool(name or side.root or side.format)
    if text := side_files(side, found, main, name, wants_audio=wants_audio):
        request = Request(files=text.files, name=name, key=key, intake=found.intake, _main=main)
        return SideShards(text.kind, request, storage, main.identity)
    if found.paths or found.intake.renames:
        return found.open(side.dots)
    return StoredShards(found.shard_files(), storage, side.dots)


def _parquet_key_column(shards: StoredShards, main: Main) -> str | None:
    """For Parquet whose column of keys has no known name: the only one that holds keys of the source."""
    listing = shards.listings[0]
    if not listing.is_table or listing.keys.null_count < len(listing):
        return None

    def build() -> Sections:
        if "0" in main.numbers:  # Examples without keys go by their numbers.
            return Sections({}, {"holders": []})
        columns = {name: Value(name) for name in small_names(shards.listings)}
        cells = {name: map(str, small_values(shards, field)) for name, field in columns.items()}
        return Sections(
            {}, {"holders": [name for name, own in cells.items() if any(map(main.numbers.__contains__, own))]}
        )

    holders: list[str] = remembered(shards.storage, "holders", (main.identity, shards.identity), build).meta["holders"]
    if len(holders) > 1:
        raise OptionError(f"In {shards.name}, the key could be {holders[0]!r} or {holders[1]!r}. Choose with key=.")
    return next(iter(holders), None)


def open_sides(source: Source, shards: Shards, wanted: Mapping[str, Field] | None, blocks: BlockSize) -> Sides:
    """The source's `key` counts wherever there is such a column. That of a joined Source counts for it alone."""
    main_key = source.key if source.key and holds_keys(shards, source.key) else None
    main = Main(shards, main_key, blocks, has_own_root=source.root is not None)
    is_key_used = source.key == main_key
    sides = []
    for entry in join_entries(source.join):
        side = _as_source(entry, source)
        key = side.key or source.key
        own = _open(entry.name, side, key, main, lacks_audio=_lacks_audio(shards, wanted))
        has_key = own.has_key if isinstance(own, SideShards) else key is not None and holds_keys(own, key)
        is_key_used = is_key_used or (has_key and not side.key)
        if side.key and not has_key:
            raise unknown_field("key", Value(side.key), own.name, own.listings)
        if isinstance(own, SideShards):
            # Labels by line go by name, so that they replace those that lie beside fairseq's list.
            name = entry.name or (next(iter(infer_fields(own.listings))) if own.format == BY_LINE else None)
            sides.append(Side(name, own, None, is_text=True, is_timed=own.format in TIMED))
        else:
            column = key if has_key else _parquet_key_column(own, main)
            sides.append(Side(entry.name, own, column, is_text=False, is_timed=False))
    _refuse_clashing_segments(sides)
    return Sides(main_key if is_key_used else source.key, sides)


def _refuse_clashing_segments(sides: Sequence[Side]) -> None:
    """A later RTTM corrects an earlier one, but a CTM's words are no correction of an STM's sentences."""
    unnamed = [side.shards for side in sides if side.name is None and side.shards.format in TIMED]
    for one, other in itertools.combinations(unnamed, 2):
        field = TIMED[one.format].field
        if one.format != other.format and field == TIMED[other.format].field:
            raise OptionError(
                f"{one.name} and {other.name} would both be {field!r}. Name one, as in join=[..., {{'words': ...}}]."
            )
