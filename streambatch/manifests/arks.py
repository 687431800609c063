"""Finds the values inside Kaldi archives."""

import gzip
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from streambatch.errors import ExampleError, ShardError
from streambatch.manifests.links.base import Link, LinkKind
from streambatch.manifests.links.kaldi import HEAD_BYTES, KaldiMatrix, matrix_header
from streambatch.manifests.links.stored import Stored
from streambatch.storage.files import Blob, File
from streambatch.storage.inflate import DAMAGE, GZIP_MAGIC

IN_ARCHIVE = re.compile(r"(?P<path>.+):(?P<offset>\d+)(?:\[(?P<ranges>[\d:, ]*)\])?")  # As an .scp file names a value.

_KEY_BYTES = 1024
_KEY = re.compile(rb"\s*(\xef\xbb\xbf)?(?P<key>[^\s\0]+)([ \t]|(?=[\r\n]))")
_WRAPPER = re.compile(rb"(?P<kind>AUDIO|NPY)(?P<width>.)", re.DOTALL)  # kaldiio's. A size of that width follows.
_WIDEST_FIRST = ("<f8", "<f4", "<i8", "<i4")


class ArkValue(NamedTuple):
    link: Link
    end: int  # In the archive.
    dtype: str | None = None  # As a matrix or vector is stored.


class ArkItem(NamedTuple):
    key: str
    offset: int
    value: ArkValue


def common_dtype(dtypes: Iterable[str | None]) -> str | None:
    """The type for a whole field. Text shows none, and Kaldi writes the float 1.0 as `1`."""
    found = set(dtypes)
    return next((dtype for dtype in _WIDEST_FIRST if dtype in found), None)


def _is_gzipped(file: File) -> bool:
    return file.blob().read(0, len(GZIP_MAGIC)) == GZIP_MAGIC


def _unpack_it(file: File, then: str) -> str:
    plain = file.name.removesuffix(".gz").removesuffix(".ark") + ".ark"
    if plain == file.name:
        plain = plain.removesuffix(".ark") + ".plain.ark"
    return (
        f"{file.name} is gzipped, so each value could only be had by inflating all before it. Unpack it with "
        f"`gunzip < {shlex.quote(file.name)} > {shlex.quote(plain)}`, {then}."
    )


def is_gzipped_archive(file: File) -> bool:
    """Whether it starts with a binary value, as Kaldi's `ali.1.gz` does."""
    try:
        with gzip.open(file.blob().open()) as plain:
            head = plain.read(_KEY_BYTES)
    except DAMAGE:
        return False
    key = _KEY.match(head)
    return key is not None and head[key.end() :].startswith(b"\0B")


def ark_value(file: File, offset: int, ranges: str = "", dtype: str | None = None) -> ArkValue:
    """The value at an offset. Raises ExampleError if there is none."""
    if file.name.endswith(".gz") and _is_gzipped(file):
        raise ExampleError(_unpack_it(file, "and name that in its place, with the same offsets"))
    rest = Blob(file, offset, max(file.size - offset, 0))
    head = rest.read(0, HEAD_BYTES)
    if wrapper := _WRAPPER.match(head):
        skip = wrapper.end() + ord(wrapper["width"])
        size = int.from_bytes(head[wrapper.end() : skip], "little")
        kind: LinkKind = "audio" if wrapper["kind"] == b"AUDIO" else "array"
        return ArkValue(Stored(file.location, offset + skip, size, kind), offset + skip + size)
    if head.startswith(b"RIFF") and len(head) >= 8:
        size = min(8 + int.from_bytes(head[4:8], "little"), rest.size)
        return ArkValue(Stored(file.location, offset, size), offset + size)
    if head.startswith(b"PKL"):
        raise ExampleError(
            f"{file.name} holds a pickle at byte {offset}, and pickles are never loaded. Store a matrix."
        )
    header = matrix_header(rest, head, file.name)
    matrix = KaldiMatrix(file.location, offset, ranges, dtype)
    try:
        return ArkValue(matrix.simplest(header), offset + header.size, header.dtype)
    except ExampleError:  # It is raised again for this one example, and those after it can still be found.
        return ArkValue(matrix, offset + header.size)


def ark_items(file: File, dtype: str | None = None) -> Iterator[ArkItem]:
    """Everything in an archive."""
    if _is_gzipped(file):
        raise ShardError(_unpack_it(file, "and give that"))
    at = 0
    while True:
        head = file.blob().read(at, _KEY_BYTES)
        if not head.strip():
            return
        named = _KEY.match(head)
        if not named:
            raise ShardError(
                f"{file.name} has no key at byte {at}, so it is damaged or no Kaldi archive. Copy it again."
            )
        key = named["key"].decode(errors="backslashreplace")
        try:
            value = ark_value(file, at + named.end(), dtype=dtype)
        except ExampleError as error:  # Nothing after it can be found.
            raise ShardError(f"{file.name}: example {key!r}: {error}") from None
        yield ArkItem(key, at, value)
        at = value.end
