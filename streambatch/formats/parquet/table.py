"""What a shard needs of a file of Arrow columns, be it Parquet or Arrow's own format."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streambatch.arrays import AnyArray
from streambatch.errors import Error, ShardError
from streambatch.formats.parquet import columns, spread
from streambatch.formats.parquet.pages import Page
from streambatch.storage.files import File

READ_BYTES = 16 << 20


class Outline(NamedTuple):
    """A column of a row group with its offsets and nulls, but with zeros for its values, which stay in the file."""

    array: pa.Array
    memory: AnyArray  # What the array is a view of.
    offset: int  # Where in the file that memory starts.

    def offset_of(self, values: Any) -> int | None:
        """Where a view of the values lies in the file. None for a copy, which has only zeros."""
        view = np.asarray(values)
        inside = view.ctypes.data - self.memory.ctypes.data
        if not view.size:
            return 0
        return self.offset + inside if 0 <= inside < len(self.memory) else None


class TableFile(ABC):
    """Columns are named as users name them, with dots before struct members. A list of clips is a column for each."""

    def __init__(self, file: File) -> None:
        self.file = file

    @property
    @abstractmethod
    def stored_schema(self) -> pa.Schema: ...

    @property
    @abstractmethod
    def groups(self) -> dict[int, int]:
        """The rows of each row group that has any."""

    @abstractmethod
    def stored_size(self, group: int, names: Sequence[str] | None) -> int: ...

    @abstractmethod
    def stored_batches(
        self, names: Sequence[str] | None, groups: Sequence[int], size: int, *, indexed: bool
    ) -> Generator[pa.RecordBatch]: ...

    def list_shapes(self, name: str) -> Iterator[pa.Array]:
        """A column of lists, of which only lengths and nulls need be right."""
        for batch in self.stored_batches([name], list(self.groups), READ_BYTES, indexed=False):
            yield batch.column(name)

    def may_have_nulls(self, group: int, name: str) -> bool:
        """False if what the file says about itself rules them out."""
        return True

    def pages(self, group: int, name: str, physical: str) -> list[Page]:
        """The pages of a column in a row group, if it has this Parquet type, and reading them directly pays."""
        return []

    def outline(self, group: int, name: str) -> Outline | None:
        """If the column's values may lie in the file just as they do in memory."""
        return None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns what a damaged file makes pyarrow raise into a ShardError."""
        try:
            yield
        except Error:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
            self.file.check()
            raise ShardError(f"{self.file.name} is cut or damaged: {error}. Fetch or write the shard again.") from error

    @cached_property
    def items(self) -> dict[str, spread.Item]:
        """The columns that lists of clips are spread over, by name."""
        with self.reading():
            return spread.find_items(self.stored_schema, self.list_shapes, self.file.name)

    @cached_property
    def schema(self) -> pa.Schema:
        return spread.spread_schema(self.stored_schema, self.items)

    def _stored_names(self, names: Sequence[str] | None) -> Sequence[str] | None:
        if names is None or not self.items:
            return names
        return list(dict.fromkeys(spread.stored_name(name, self.items) for name in names))

    def size(self, group: int, names: Sequence[str] | None) -> int:
        """About the decompressed bytes of some columns of a row group, or of all."""
        with self.reading():
            return self.stored_size(group, self._stored_names(names))

    def batches(
        self,
        names: Sequence[str] | None,
        groups: Sequence[int] | None = None,
        size: int = READ_BYTES,
        *,
        indexed: bool = False,
    ) -> Generator[pa.RecordBatch]:
        """Some columns, about `size` bytes at a time. The structure of `indexed` ones has been checked before."""
        wanted = list(self.groups) if groups is None else groups
        stored = self.stored_batches(self._stored_names(names), wanted, size, indexed=indexed)
        with self.reading(), contextlib.closing(stored):
            for batch in stored:
                yield spread.spread_batch(batch, self.items) if self.items else batch

    def arrays(
        self, name: str, groups: Sequence[int] | None = None, size: int = READ_BYTES, *, indexed: bool = False
    ) -> Generator[pa.Array]:
        with contextlib.closing(self.batches([name], groups, size, indexed=indexed)) as batches:
            for batch in batches:
                yield columns.select(batch, name)

    def first_rows(self, name: str, count: int) -> pa.Array:
        """Up to `count` rows from the start of a column. The file must have rows."""
        return next(self.arrays(name))[:count]

    def whole(self, name: str) -> pa.Array:
        with self.reading():
            arrays = [columns.plain(array) for array in self.arrays(name)]
            whole = pa.concat_arrays(arrays) if arrays else pa.nulls(0)
            whole.validate(full=True)
        return whole


class HeldRows(TableFile):
    """Some rows of a file, which are in memory already. Each record batch counts as a row group."""

    def __init__(self, file: File, held: Sequence[pa.RecordBatch]) -> None:
        super().__init__(file)
        self._held = held
        self.items = {}  # The file's own reader has spread them.

    @property
    def stored_schema(self) -> pa.Schema:
        return self._held[0].schema

    @cached_property
    def groups(self) -> dict[int, int]:
        return dict(enumerate(map(len, self._held)))

    def stored_size(self, group: int, names: Sequence[str] | None) -> int:
        return int(self._held[group].nbytes)

    def stored_batches(
        self, names: Sequence[str] | None, groups: Sequence[int], size: int, *, indexed: bool
    ) -> Generator[pa.RecordBatch]:
        for group in groups:
            yield self._held[group]
