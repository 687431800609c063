"""Audio structs as Hugging Face has them: a row holds a file's `bytes`, an `array` of samples, or a file's `path`."""

from dataclasses import replace

import pyarrow as pa

from streambatch.errors import ExampleError
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.listrows import Rows, list_rows
from streambatch.formats.waves import Wave, as_frames, as_rate, has_scale

Held = bytes | Wave | str | ExampleError | None  # A str is a path.


def sample_rows(array: pa.Array) -> Rows:
    """A column of samples, with time first. A row that is not certain audio has an error."""
    rows = list_rows(array)
    if len(rows.shapes) == 1 and has_scale(rows.numbers.dtype):
        return rows
    result = replace(rows, shapes=rows.shapes.copy(), errors=dict(rows.errors))
    for row, samples in enumerate(rows.arrays()):
        if samples is None:
            continue
        try:
            frames = as_frames(samples)
        except ExampleError as error:
            result.errors[row] = str(error)
            continue
        result.shapes[:, row] = frames.shape
        if not frames.flags.c_contiguous:
            if result.numbers is rows.numbers:
                result = replace(result, numbers=rows.numbers.copy(), rearranged=True)
            result.numbers[rows.edges[row] : rows.edges[row + 1]] = frames.ravel()
    return result


def _waves(array: pa.Array, rates: pa.Array | None) -> list[Held]:
    rows = sample_rows(array)
    found: list[Held] = []
    given = [None] * len(array) if rates is None else columns.plain(rates).to_pylist()
    for row, (frames, rate) in enumerate(zip(rows.arrays(), given, strict=True)):
        if row in rows.errors:
            found.append(ExampleError(rows.errors[row]))
            continue
        try:
            found.append(None if frames is None else Wave(frames, as_rate(rate)))
        except ExampleError as error:
            found.append(error)
    return found


def held_values(struct: pa.Array) -> list[Held]:
    """What each row holds. Samples come before a path, which mostly names the file that they were decoded from."""
    members = columns.members(struct)
    kinds = columns.kinds(pa.schema(columns.bare(struct.type)))
    choices: list[list[Held]] = [[None] * len(struct)]
    if kinds.get("bytes") == "bytes":
        choices.append(members["bytes"].to_pylist())
    if kinds.get("array") == "lists":
        choices.append(_waves(members["array"], members.get("sampling_rate")))
    if kinds.get("path") == "text":
        choices.append([path or None for path in members["path"].to_pylist()])
    return [next((value for value in row if value is not None), None) for row in zip(*choices, strict=True)]
