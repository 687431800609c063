"""Writes one tar shard. The same examples always give the same bytes."""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import xxhash

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError
from streambatch.formats.kinds import output_name, suffix_kind, usual_suffix
from streambatch.formats.member_names import escape_key
from streambatch.formats.own import record_text
from streambatch.formats.tar import headers
from streambatch.formats.waves import Wave, encode_wave
from streambatch.formats.writing import Keyed, Notes, Values, json_text
from streambatch.storage.checksums import checksum_of
from streambatch.storage.identity import seal

_Pieces = list[Any]  # A member's data, as buffers that need not be copied together.

_BLANK_HEADER = tarfile.TarInfo("").tobuf(tarfile.PAX_FORMAT)
_LONGEST_NAME = 100  # That a header holds without a PAX record.
_LARGEST_SIZE = 8**11 - 1


def _is_suffix(name: str) -> bool:
    """Whether a field is called like a member, as `flac` and `x.txt` are. `id` or `count` is just a small value."""
    kind = suffix_kind(name)
    if kind in ("text", "number"):
        return "." in name or name in ("txt", "cls")
    return kind != "bytes"


def _suffix_of_bytes(name: str, data: bytes) -> str:
    if _is_suffix(name):
        return name
    usual = usual_suffix(name, data)
    return usual if output_name(usual) == name else f"{name}.{usual}"


def _npy(array: AnyArray) -> _Pieces:
    array = np.ascontiguousarray(array)
    head = io.BytesIO()
    np.lib.format.write_array_header_1_0(head, np.lib.format.header_data_from_array_1_0(array))
    return [head.getvalue(), array.reshape(-1).view(np.uint8)]


def _members(values: Values) -> dict[str, _Pieces]:
    """An example's members by suffix. Small values share the member `json`."""
    members: dict[str, _Pieces] = {}
    small: dict[str, Any] = {}
    for name, value in values.items():
        if not name or "/" in name or "\\" in name or "\0" in name:
            raise ExampleError(f"the field name {name!r} cannot be part of a file name. Rename it.")
        if value is None:
            continue
        if isinstance(value, Wave):
            value = encode_wave(value, name if name in ("flac", "wav") else None)
        kind = suffix_kind(name)
        if isinstance(value, bytes):
            members[_suffix_of_bytes(name, value)] = [value]
        elif isinstance(value, np.ndarray):
            members[name if kind == "array" else f"{name}.npy"] = _npy(value)
        elif isinstance(value, dict) and name == "json":
            small |= value
        elif isinstance(value, str) and name == "text":
            members["txt"] = [value.encode()]
        elif isinstance(value, str) and kind == "text" and _is_suffix(name):
            members[name] = [value.encode()]
        elif kind in ("number", "json") and _is_suffix(name):
            members[name] = [json_text(value).encode()]
        else:
            small[name] = value
    if small and "json" in members:
        small = {**json.loads(bytes(members["json"][0])), **small}
    if small or not members:  # Without any member, the example would vanish.
        members["json"] = [json_text(small).encode()]
    return members


def member_header(name: str, size: int, checksum: int) -> bytes:
    """What tarfile would write, with the checksum. It takes ten times longer, so it only writes what needs PAX."""
    if len(name) > _LONGEST_NAME or not name.isascii() or size > _LARGEST_SIZE:
        member = tarfile.TarInfo(name)
        member.size = size
        blocks = member.tobuf(tarfile.PAX_FORMAT)
        records = blocks[: -headers.BLOCK]
        header = bytearray(blocks[-headers.BLOCK :])
    else:
        records = b""
        header = bytearray(_BLANK_HEADER)
        header[: len(name)] = name.encode()
        header[headers.SIZE] = b"%011o\0" % size
    header[headers.CHECKSUM_AT :] = checksum.to_bytes(8, "big") + headers.CHECKSUM_MARK
    header[headers.SUM] = b" " * 8  # The header's own sum counts its place as blank.
    header[headers.SUM] = b"%06o\0 " % sum(header.translate(None, b"\0"))
    return records + header


def _own_record(notes: Notes, contents: xxhash.xxh3_128, size: int) -> bytes:
    rates = {f"{name}.npy": rate for name, rate in notes.rates.items()}
    record = record_text(rates, notes.optional, seal=seal(contents, size))
    return tarfile.TarInfo.create_pax_global_header({headers.OURS: record})


def _with_empty_arrays(examples: Iterable[Keyed]) -> Iterator[Keyed]:
    """An empty list becomes an array where earlier examples have arrays. As JSON, it would be read as missing."""
    empties: dict[str, AnyArray] = {}
    for key, given in examples:
        values = dict(given)
        for name, value in given.items():
            if name in empties and isinstance(value, list) and not value:
                values[name] = empties[name]
            elif name not in empties and isinstance(value, np.ndarray) and value.ndim:
                empties[name] = np.empty((0, *value.shape[1:]), value.dtype)
        yield key, values


def write_tar(out: BinaryIO, examples: Iterable[Keyed], notes: Notes) -> None:
    contents = xxhash.xxh3_128()  # Of the headers, which hold the checksums of all else.
    out.write(_own_record(notes, contents, 0))  # It keeps the place of the true one.
    for key, values in _with_empty_arrays(examples):
        try:
            members = _members(values)
        except ExampleError as error:
            raise ExampleError(f"Example {key!r}: {error}") from None
        for suffix, pieces in members.items():
            size = sum(map(len, pieces))
            header = member_header(f"{escape_key(key)}.{suffix}", size, checksum_of(*pieces))
            contents.update(header)
            padding = bytes(-size % headers.BLOCK)
            out.writelines([header, *pieces, padding])
    out.write(bytes(headers.END_BYTES))
    record = _own_record(notes, contents, out.tell())
    out.seek(0)
    out.write(record)
