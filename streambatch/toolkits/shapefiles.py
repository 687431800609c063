"""ESPnet's shape files: lines of `id d0,d1,...`."""

import os
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streambatch.arrays import Ints
from streambatch.errors import OptionError, ShardError
from streambatch.formats.locations import find_file
from streambatch.formats.part import numbers
from streambatch.formats.textfiles import keyed_lines
from streambatch.storage.files import File
from streambatch.storage.settings import Storage


def open_listed(path: str | os.PathLike[str]) -> File:
    if (file := find_file(os.fspath(path), Storage())) is None:
        raise ShardError(f"{path} does not exist. Check the path.")
    return file


def keyed_columns(file: File) -> tuple[pa.Array, pa.Array]:
    """The keys of a Kaldi-style file, and the rest of each line."""
    try:  # Files as ESPnet writes them, with one space in each line, are read without a Python loop.
        table = pyarrow.csv.read_csv(
            file.location,
            pyarrow.csv.ReadOptions(column_names=["key", "rest"]),
            pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types={"key": pa.string(), "rest": pa.string()}),
        )
        keys, rests = (column.combine_chunks() for column in table.columns)
        if not len(keys) or (pc.min(pc.binary_length(keys)).as_py() and b"\t" not in keys.buffers()[2].to_pybytes()):
            return keys, rests
    except pa.ArrowException:
        pass
    rows = list(keyed_lines(file))
    return pa.array([key for _, key, _ in rows], pa.string()), pa.array([rest for _, _, rest in rows], pa.string())


def _line(file: File, row: int) -> str:
    return next(f"{where}: {key} {rest}" for at, (where, key, rest) in enumerate(keyed_lines(file)) if at == row)


def places(keys: pa.Array, among: pa.Array, file: File) -> Ints:
    """Where each of `keys` stands in a file's own."""
    found = pc.index_in(keys, among)
    if found.null_count:
        raise OptionError(
            f"{file.name} lacks the id {keys.filter(found.is_null())[0].as_py()!r}. All files must list the same ids."
        )
    return numbers(found)


def refuse_repeats(keys: pa.Array, file: File) -> None:
    if len(keys) > 1 and not pc.all(pc.less(keys[:-1], keys[1:])).as_py() and len(pc.unique(keys)) < len(keys):
        row = int(np.argmax(places(keys, keys, file) != np.arange(len(keys))))
        raise OptionError(f"{_line(file, row)} repeats an id. Keep one line for each.")


@dataclass(frozen=True)
class Shapes:
    keys: pa.Array
    length: Ints
    elements: Ints  # In one frame.
    ragged: bool  # Whether the dimensions after the first differ between items.

    @staticmethod
    def read(path: str | os.PathLike[str], order: pa.Array | None = None) -> "Shapes":
        """The shapes in the file's own order, or in that of the keys `order`."""
        keys, rests = keyed_columns(file := open_listed(path))
        if not len(keys):
            raise OptionError(f"{file.name} lists no items. Check the stage that wrote it.")
        dims = pc.split_pattern(rests, ",")
        try:
            values = numbers(pc.ascii_trim_whitespace(dims.values).cast(pa.uint32())).astype(np.int64)
        except pa.ArrowInvalid:
            row = int(np.argmin(numbers(pc.match_substring_regex(rests, r"^\s*\d{1,9}\s*(,\s*\d{1,9}\s*)*$"))))
            raise OptionError(f"{_line(file, row)} is not 'id length' or 'id length,dim'. Correct the line.") from None
        starts = numbers(dims.offsets)[:-1]
        length, counts = values[starts], np.diff(numbers(dims.offsets))
        values[starts] = 1
        ragged = (counts != counts[0]).any() or (values.reshape(len(keys), -1) != values[: counts[0]]).any()
        elements = np.multiply.reduceat(values, starts)
        if order is None or not order.equals(keys):
            refuse_repeats(keys, file)
        if order is None or order.equals(keys):
            return Shapes(keys, length, elements, bool(ragged))
        at = places(order, keys, file)
        if len(keys) > len(order):
            raise OptionError(
                f"{file.name} has {len(keys) - len(order)} id(s) that the first shape file lacks. "
                "All must list the same ids."
            )
        return Shapes(order, length[at], elements[at], bool(ragged))
