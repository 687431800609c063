"""Lists a Parquet file: the kinds of its columns, and its keys."""

import posixpath
from collections.abc import Mapping

import pyarrow as pa

from streambatch.formats.arrow import present, strings
from streambatch.formats.kinds import Kind
from streambatch.formats.listing import Listing
from streambatch.formats.names import PARQUET_KEYS
from streambatch.formats.own import own_record
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.file import PAGED_ROW_BYTES
from streambatch.formats.parquet.listrows import list_rows
from streambatch.formats.parquet.table import TableFile

OURS = b"streambatch"  # Names our record in the schema's metadata.

_JUDGED_ROWS = 64  # The start of a column of lists that decides whether it is metadata.


def _is_ragged(parquet: TableFile, name: str) -> bool:
    """Whether a column of short lists starts with rows that are no arrays, which makes it metadata."""
    if not parquet.groups:
        return False
    first = min(parquet.groups)
    is_short = parquet.size(first, [name]) < parquet.groups[first] * PAGED_ROW_BYTES
    return is_short and bool(list_rows(parquet.first_rows(name, _JUDGED_ROWS)).errors)


def falls_back(parquet: TableFile, group: int, first: str, second: str) -> bool:
    """Whether some row lacks the column `first` and has `second`."""
    if not parquet.may_have_nulls(group, first):
        return False
    for batch in parquet.batches([first, second], [group]):
        has_first = present(columns.select(batch, first))
        has_second = present(columns.select(batch, second))
        if (has_second & ~has_first).any():
            return True
    return False


def _names_files(parquet: TableFile, name: str, kinds: Mapping[str, Kind]) -> bool:
    """Whether some row of a struct of samples has only a path. The column is then read as files."""
    if kinds.get(f"{name}.path") != "text" or f"{name}.sampling_rate" not in kinds:
        return False
    return any(falls_back(parquet, group, f"{name}.array", f"{name}.path") for group in parquet.groups)


def _kinds(parquet: TableFile) -> dict[str, Kind]:
    """The kinds that the schema gives, but for lists whose rows say otherwise."""
    kinds = columns.kinds(parquet.schema)
    for name in [name for name, kind in kinds.items() if kind == "lists"]:
        if f"{name}.array" in kinds:
            if _names_files(parquet, name, kinds):
                kinds[name] = "audio"
        elif name in parquet.schema.names and _is_ragged(parquet, name):
            kinds[name] = "value"
    return kinds


def _key_column(kinds: Mapping[str, Kind]) -> str | None:
    texts = {column.lower(): column for column, kind in kinds.items() if kind == "text"}
    return next((texts[column] for column in PARQUET_KEYS if column in texts), None)


def _file_names(parquet: TableFile, kinds: Mapping[str, Kind]) -> list[str | None] | None:
    """The audio files' names without folder or suffix, if those can serve as keys."""
    for name, kind in kinds.items():
        is_own = kind == "audio" and name not in parquet.items
        if is_own and f"{name}.bytes" in kinds and kinds.get(f"{name}.path") == "text":
            paths = parquet.whole(f"{name}.path").to_pylist()
            stems = [path and posixpath.splitext(posixpath.basename(path))[0] for path in paths]
            return stems if len(set(stems)) == len(stems) else None
    return None


def _keys(parquet: TableFile, column: str | None, kinds: Mapping[str, Kind]) -> pa.Array:
    if column:
        return parquet.whole(column).cast(pa.large_string())
    if names := _file_names(parquet, kinds):
        return strings(names)
    return pa.nulls(sum(parquet.groups.values()), pa.large_string())


def list_table(parquet: TableFile, format: str) -> Listing:
    with parquet.reading():
        kinds = _kinds(parquet)
        key_column = _key_column(kinds)
        keys = _keys(parquet, key_column, kinds)
        stored = {name: kind for name, kind in kinds.items() if name in parquet.schema.names}
        for name in [name for name, kind in stored.items() if kind == "bytes"]:
            stored[name] = columns.blob_kind(next(parquet.arrays(name), pa.nulls(0)))
    parquet.file.check()
    record = own_record((parquet.schema.metadata or {}).get(OURS), parquet.file.name)
    return Listing(
        format=format,
        keys=keys,
        kinds=stored,
        nested={name: kind for name, kind in kinds.items() if name not in stored},
        ours=record is not None,
        rates=record.rates if record else {},
        optional=record.optional if record else (),
        groups=list(parquet.groups.values()),
        key_column=key_column,
    )
