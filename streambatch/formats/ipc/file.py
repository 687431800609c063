"""Reads only the wanted columns of an Arrow file's record batches, and has pyarrow make arrays of them."""

from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from streambatch.arrays import AnyArray
from streambatch.formats.ipc.messages import DICTIONARY, RECORD_BATCH, SCHEMA, Message, messages
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.table import Outline, TableFile
from streambatch.storage.buffer import merge

_GAP_BYTES = 64  # The padding between two buffers.
_COMPRESSED_ROWS = 1 << 24  # Up to so many rows may take less than a bit each. More would be allocated on trust.


class _Group(NamedTuple):
    """A record batch."""

    message: Message
    dictionaries: tuple[Message, ...]  # Those in force.


class _Contents(NamedTuple):
    schema: Message
    groups: list[_Group]


class _Node(NamedTuple):
    """A column, or an array that is nested in one."""

    name: str  # That of the nearest column or struct member.
    column: int
    buffers: int  # How many a record batch has for it.
    ends_in_values: bool  # Whether the last of them holds bytes or numbers.


def _nodes(kind: pa.DataType, name: str, column: int) -> Iterator[_Node]:
    """In the order of a record batch's buffers."""
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    is_leaf = not kind.num_fields and kind.num_buffers > 1 and not types.is_dictionary(kind)
    yield _Node(name, column, 0 if types.is_null(kind) else kind.num_buffers, is_leaf)
    for child in map(kind.field, range(kind.num_fields)):
        yield from _nodes(child.type, f"{name}.{child.name}" if types.is_struct(kind) else name, column)


def _is_irregular(kind: pa.DataType) -> bool:
    """Whether a type alone does not tell how many buffers it has in a file."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    tests = (types.is_union, types.is_run_end_encoded, types.is_string_view, types.is_binary_view)
    return any(test(kind) for test in tests) or any(_is_irregular(kind.field(at).type) for at in range(kind.num_fields))


def _is_needed(node: _Node, names: Sequence[str] | None) -> bool:
    """Whether it is one of these, lies in one, or holds one."""
    own = f"{node.name}."
    return names is None or any(own.startswith(f"{name}.") or name.startswith(own) for name in names)


class ArrowFile(TableFile):
    """Each record batch is a row group."""

    @cached_property
    def _contents(self) -> _Contents:
        groups = []
        dictionaries: dict[int, list[Message]] = {}
        with self.reading():
            rest = messages(self.file)
            schema = next(rest, None)
            if schema is None or schema.kind != SCHEMA:
                raise ValueError("it does not start with a schema")
            for message in rest:
                if message.kind == DICTIONARY:
                    before = dictionaries.get(message.dictionary_id, []) if message.is_delta else []
                    dictionaries[message.dictionary_id] = [*before, message]
                elif message.kind == RECORD_BATCH and message.rows <= max(8 * message.size, _COMPRESSED_ROWS):
                    groups.append(_Group(message, tuple(own for some in dictionaries.values() for own in some)))
                else:
                    raise ValueError(f"the message at byte {message.offset:,} is no record batch")
        return _Contents(schema, groups)

    @cached_property
    def stored_schema(self) -> pa.Schema:
        with self.reading():
            return pa.ipc.open_stream(self._contents.schema.head).schema

    @cached_property
    def groups(self) -> dict[int, int]:
        return {number: rows for number, group in enumerate(self._contents.groups) if (rows := group.message.rows)}

    @cached_property
    def _nodes(self) -> list[_Node]:
        return [node for at, field in enumerate(self.stored_schema) for node in _nodes(field.type, field.name, at)]

    @cached_property
    def _is_regular(self) -> bool:
        return not any(map(_is_irregular, self.stored_schema.types))

    def _columns(self, names: Sequence[str] | None) -> list[int]:
        return sorted({node.column for node in self._nodes if _is_needed(node, names)})

    def _ranges(self, message: Message, names: Sequence[str] | None, *, with_values: bool = True) -> AnyArray:
        """The offsets and sizes of what some columns take of a body."""
        buffers = message.buffers
        if not self._is_regular:
            return buffers
        whole = self._columns(names) if message.is_compressed else []  # pyarrow inflates all members of a struct.
        wanted: list[bool] = []
        for node in self._nodes:
            wanted += [node.column in whole or _is_needed(node, names)] * node.buffers
            if node.ends_in_values and not with_values:
                wanted[-1] = False
        if len(wanted) != len(buffers):
            raise ValueError(f"the record batch at byte {message.offset:,} does not match the schema")
        return np.compress(wanted, buffers, axis=0)

    def _read(
        self, group: int, names: Sequence[str] | None, *, with_values: bool = True
    ) -> tuple[pa.RecordBatch, AnyArray]:
        """With the memory that it lies in, which ends with the body. What is not read of that takes no pages."""
        message, dictionaries = self._contents.groups[group]
        earlier = [self.file.read(own.offset, own.size) for own in dictionaries]
        head = b"".join([self._contents.schema.head, *earlier, message.head])
        memory = np.zeros(len(head) + message.body_bytes, np.uint8)
        memory[: len(head)] = np.frombuffer(head, np.uint8)
        body = memory[len(head) :].data
        ranges = self._ranges(message, names, with_values=with_values)
        starts, sizes = ranges[ranges[:, 1] > 0].T
        if len(starts):
            lows, highs, _ = merge(starts, starts + sizes, _GAP_BYTES)
            for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
                self.file.read_into(message.offset + len(message.head) + low, body[low:high])
        options = pa.ipc.IpcReadOptions(included_fields=self._columns(names), use_threads=False)
        batch = pa.ipc.open_stream(pa.py_buffer(memory), options=options).read_next_batch()
        batch.validate()
        # Offsets come straight from the file, and pyarrow would follow damaged ones.
        for array in batch.columns if names is None else [columns.select(batch, name) for name in names]:
            array.validate(full=True)
        return batch, memory

    def stored_size(self, group: int, names: Sequence[str] | None) -> int:
        return int(self._ranges(self._contents.groups[group].message, names)[:, 1].sum())

    def stored_batches(
        self, names: Sequence[str] | None, groups: Sequence[int], size: int, *, indexed: bool
    ) -> Generator[pa.RecordBatch]:
        for group in groups:
            batch, _ = self._read(group, names)
            rows = max(size * len(batch) // max(self.stored_size(group, names), 1), 1)
            for start in range(0, len(batch), rows):
                yield batch.slice(start, rows)

    def list_shapes(self, name: str) -> Iterator[pa.Array]:
        for group in self.groups:
            outline = self.outline(group, name)
            yield outline.array if outline else self._read(group, [name])[0].column(name)

    def may_have_nulls(self, group: int, name: str) -> bool:
        counts = self._contents.groups[group].message.null_counts
        own = [count for node, count in zip(self._nodes, counts, strict=True) if _is_needed(node, [name])]
        return not own or any(own)

    def outline(self, group: int, name: str) -> Outline | None:
        message = self._contents.groups[group].message
        is_stored = any(node.name == name for node in self._nodes)
        if message.is_compressed or not self._is_regular or not is_stored:
            return None
        batch, memory = self._read(group, [name], with_values=False)
        return Outline(columns.select(batch, name), memory, message.offset + message.size - len(memory))
