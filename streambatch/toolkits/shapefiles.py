"""ESPnet's shape files: lines of `id d0,d1,...`."""

import itertools
import os
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streambatch.arrays import Ints
from streambatch.errors import OptionError, ShardError
from streambatch.formats.arrow import numbers
from streambatch.formats.locations import find_file
from streambatch.formats.textfiles import keyed_lines
from streambatch.storage.files import File, Location
from streambatch.storage.settings import Storage

_SHAPE = r"^\s*\d{1,9}\s*(,\s*\d{1,9}\s*)*$"


def _split_at_spaces(file: File) -> tuple[pa.Array, pa.Array] | None:
    """Reads a file as ESPnet writes it, with one space in each line, without a Python loop. None for any other."""
    try:
        table = pyarrow.csv.read_csv(
            file.location,
            pyarrow.csv.ReadOptions(column_names=["key", "rest"]),
            pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types={"key": pa.string(), "rest": pa.string()}),
        )
        keys = table["key"].combine_chunks()
        rests = table["rest"].combine_chunks()
    except pa.ArrowException:
        return None
    if len(keys):
        _, _, characters = keys.buffers()
        has_empty_key = pc.min(pc.binary_length(keys)).as_py() == 0
        if has_empty_key or b"\t" in characters.to_pybytes():
            return None
    return keys, rests


@dataclass(frozen=True)
class Listing:
    """A Kaldi-style file: the key of each line, and the rest of it."""

    file: File
    keys: pa.Array
    rests: pa.Array

    @staticmethod
    def read(path: Location) -> "Listing":
        file = find_file(os.fspath(path), Storage())
        if file is None:
            raise ShardError(f"{path} does not exist. Check the path.")
        if columns := _split_at_spaces(file):
            return Listing(file, *columns)
        rows = list(keyed_lines(file))
        keys = pa.array([key for _, key, _ in rows], pa.string())
        rests = pa.array([rest for _, _, rest in rows], pa.string())
        return Listing(file, keys, rests)

    def quote(self, line: int) -> str:
        """A line with its place, for messages."""
        where, key, rest = next(itertools.islice(keyed_lines(self.file), line, None))
        return f"{where}: {key} {rest}"

    def lines_of(self, keys: pa.Array) -> Ints:
        """The first line that has each of `keys`."""
        found = pc.index_in(keys, self.keys)
        if found.null_count:
            missing = keys.filter(found.is_null())[0].as_py()
            raise OptionError(f"{self.file.name} lacks the id {missing!r}. All files must list the same ids.")
        return numbers(found)

    def refuse_empty(self) -> None:
        if not len(self.keys):
            raise OptionError(f"{self.file.name} lists no items. Check the stage that wrote it.")

    def refuse_repeats(self) -> None:
        keys = self.keys
        is_ascending = len(keys) < 2 or pc.all(pc.less(keys[:-1], keys[1:])).as_py()  # That is much faster to tell.
        if is_ascending or len(pc.unique(keys)) == len(keys):
            return
        repeats = np.flatnonzero(self.lines_of(keys) != np.arange(len(keys)))
        raise OptionError(f"{self.quote(int(repeats[0]))} repeats an id. Keep one line for each.")


def _dimensions(listing: Listing) -> tuple[Ints, Ints]:
    """The numbers of all lines end to end, and the edges between the lines."""
    texts = pc.split_pattern(listing.rests, ",")
    try:
        values = pc.ascii_trim_whitespace(texts.values).cast(pa.uint32())
    except pa.ArrowInvalid:
        is_shape = numbers(pc.match_substring_regex(listing.rests, _SHAPE))
        wrong = listing.quote(int(np.argmin(is_shape)))
        raise OptionError(f"{wrong} is not 'id length' or 'id length,dim'. Correct the line.") from None
    return numbers(values).astype(np.int64), numbers(texts.offsets)


def _lines_differ(values: Ints, edges: Ints) -> bool:
    counts = np.diff(edges)
    if (counts != counts[0]).any():
        return True
    lines = values.reshape(len(counts), -1)
    return bool((lines != lines[0]).any())


@dataclass(frozen=True)
class Shapes:
    name: str  # Of the file.
    keys: pa.Array
    length: Ints
    elements: Ints  # In one frame.
    ragged: bool  # Whether the dimensions after the first differ between items.

    @staticmethod
    def read(path: Location, order: pa.Array | None = None) -> "Shapes":
        """The shapes in the file's own order, or in that of the keys `order`, which must not repeat."""
        listing = Listing.read(path)
        listing.refuse_empty()
        name = listing.file.name
        values, edges = _dimensions(listing)
        starts = edges[:-1]
        length = values[starts]
        values[starts] = 1  # That leaves the shape of a frame.
        elements = np.multiply.reduceat(values, starts)
        ragged = _lines_differ(values, edges)
        if order is not None and order.equals(listing.keys):
            return Shapes(name, order, length, elements, ragged)
        listing.refuse_repeats()
        if order is None:
            return Shapes(name, listing.keys, length, elements, ragged)
        lines = listing.lines_of(order)
        extra = len(listing.keys) - len(order)
        if extra:
            raise OptionError(f"{name} has {extra} id(s) that the first shape file lacks. All must list the same ids.")
        return Shapes(name, order, length[lines], elements[lines], ragged)
