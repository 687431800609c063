"""What every kind of shard offers: keys, and columns of bytes, arrays or small values."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.errors import ExampleError, OptionError
from streambatch.formats.part import Part
from streambatch.storage import bounds
from streambatch.storage.checksums import NO_CHECKSUM
from streambatch.storage.files import Blob, File, Ranges

AUDIO_SUFFIXES = frozenset(
    [
        "wav",
        "wave",
        "flac",
        "mp3",
        "ogg",
        "oga",
        "opus",
        "m4a",
        "m4b",
        "aac",
        "sph",
        "nist",
        "aiff",
        "aif",
        "aifc",
        "au",
        "caf",
        "w64",
        "rf64",
        "wv1",
        "wv2",
    ]
)
_SUFFIX_KINDS = {
    **dict.fromkeys(AUDIO_SUFFIXES, "audio"),
    **dict.fromkeys(("txt", "text", "transcript", "wrd", "ltr", "phn", "lab"), "text"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), "number"),
    **dict.fromkeys(("jpg", "jpeg", "png", "ppm", "pgm", "bmp", "webp", "tif", "tiff"), "image"),
    **dict.fromkeys(("mp4", "mkv", "webm", "avi", "mov"), "video"),
    "npy": "array",
}
_MAGIC = {
    rb"RIF[FX]....WAVE|RF64": "wav",
    rb"fLaC": "flac",
    rb"OggS.{24}OpusHead": "opus",
    rb"OggS": "ogg",
    rb"NIST_1A": "sph",
    rb"FORM....AIF[FC]": "aiff",
    rb"....ftyp(?:M4[AB]|mp4|iso|dash)": "m4a",
    rb"caff": "caf",
    rb"\.snd": "au",
    rb"\xff[\xf0\xf1\xf8\xf9]": "aac",
    rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "mp3",
    rb"\x93NUMPY": "npy",
    rb"\x89PNG": "png",
    rb"\xff\xd8\xff": "jpg",
}
_SNIFF = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), magic) for magic, name in _MAGIC.items()), re.DOTALL)


def sniff(head: bytes) -> str:
    """The usual suffix of data that starts with these 64 bytes, or "bin"."""
    match = _SNIFF.match(head)
    return (match and match.lastgroup) or "bin"


def suffix_kind(name: str) -> str:
    return _SUFFIX_KINDS.get(name.rpartition(".")[2].lower(), "bytes")


def output_name(member: str) -> str:
    """The field that a tar member stands for: `flac` is audio, `txt` is text, and `x.npy` is x."""
    stem, kind = member.rpartition(".")[0], suffix_kind(member)
    return stem or ("text" if member == "txt" else kind if kind in ("audio", "image", "video") else member)


def parse_text(data: Any) -> str:
    try:
        return str(data, "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ExampleError(f"it is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.") from None


def small(blob: Blob) -> Any:
    if blob.size > bounds.TEXT_BYTES:
        raise ExampleError(f"it has {blob.size:,} bytes, over the {bounds.TEXT_BYTES:,} of a text value. Use sb.Bytes.")
    return blob.view()


def parse_json(text: str) -> Any:
    too_deep = f"its JSON is nested over {bounds.JSON_DEPTH} levels deep. Flatten it."
    try:
        value = json.loads(text)
    except RecursionError:
        raise ExampleError(too_deep) from None
    except ValueError as error:
        raise ExampleError(f"it is not valid JSON ({error}). Write it again.") from None
    level = [value] if text.count("[") + text.count("{") > bounds.JSON_DEPTH else []
    for _ in range(bounds.JSON_DEPTH + 1):
        level = [item for item in level if isinstance(item, list | dict)]
        if not level:
            return value
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise ExampleError(too_deep)


def follow(value: Any, path: str) -> Any:
    """The value at a path such as `a.b` or `a:0`, or None."""
    while path and value is not None:
        if isinstance(value, Mapping) and path in value:
            return value[path]
        step, *rest = re.split("[.:]", path, maxsplit=1)
        if isinstance(value, list) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, Mapping) else None
        path = "".join(rest)
    return value


@dataclass(frozen=True)
class Column:
    """A stored name, resolved in one shard. An example's value is in the first of `names` that it has."""

    names: tuple[str, ...]
    kind: str  # audio, array, image, video, bytes, text, number, json, or for Parquet also lists and value.
    path: str = ""  # Into the JSON there.
    samples: bool = False  # Whether its lists are read as audio, so that their scale and layout must be certain.


SMALL_KINDS = ("text", "number", "json", "value")  # Of columns whose values the index copies.


class Stored(NamedTuple):
    """One example's bytes. At reading time they are at `offset` of the shard's stream, or in the file `path`."""

    blob: Blob
    offset: int
    gzip: bool = False
    path: str | None = None
    checksum: int = NO_CHECKSUM


@dataclass
class Lists:
    """A column of numeric sequences, each lying as plain frames at its offset of the shard's stream."""

    offset: Ints
    length: Ints  # -1 for a missing value.
    form: Ints
    forms: list[tuple[str, tuple[int, ...], float]] = field(default_factory=list)  # Type, frame shape and rate.
    errors: dict[int, str] = field(default_factory=dict)
    checksum: Ints | None = None  # Of each row's frames, as uint64, if any row has one.


class Extent(NamedTuple):
    """A range of a shard's stream. An index holds it as a list that goes on with what the shard needs to load it."""

    start: int
    size: int

    @staticmethod
    def of(saved: Sequence[Any]) -> "Extent":
        return Extent(*saved[:2])

    @property
    def end(self) -> int:
        return self.start + self.size


class Shard:
    """A shard's stream is its file, followed by extents: ranges that exist only once they are decoded."""

    def __init__(self, file: File) -> None:
        self.file = file

    def scan(self) -> Part:
        """The `key` column, and under `stored` in the metadata each name's kind."""
        raise NotImplementedError

    def blobs(self, base: Part, column: Column, extents: list[Any]) -> Iterator[Stored | ExampleError | None]:
        """Each example's bytes. Appends `[start, size, ...]` to `extents` for what `load` must decode."""
        raise NotImplementedError

    def lists(self, base: Part, column: Column, extents: list[Any]) -> Lists:
        raise NotImplementedError

    def values(self, base: Part, column: Column) -> pa.Array | list[Any]:
        """Each example's small value: None where it has none, an ExampleError where that is unreadable."""
        raise NotImplementedError

    def verify_structure(self, base: Part) -> None:
        """Raises ShardError if what lies around the values is damaged, or is not what `base` was scanned from."""
        raise NotImplementedError

    def data(self, base: Part) -> File:
        """The file that offsets refer to."""
        return self.file

    def load(self, extent: Sequence[Any]) -> Ranges:
        raise NotImplementedError


def resolve(stored: str, kinds: Sequence[str], about: Mapping[str, Any]) -> Column | None:
    """Finds what a user's name means among a shard's stored names. `kinds` are those that the field reads."""
    known: dict[str, str] = {**about["stored"], **about.get("nested", {})}
    for name in (stored, stored.replace(":", ".")):
        if same := [found for found in known if found == name] or [
            found for found in known if found.lower() == name.lower()
        ]:
            return Column((same[0],), known[same[0]])
    holder, colon, path = stored.partition(":")
    if colon:
        column = resolve(holder, ("json",), about)
        return column and Column(column.names, "json", path) if column and column.kind in ("json", "text") else None
    if about["format"] != "parquet":
        by_output = [name for name in known if output_name(name) == stored.lower()]
        by_suffix = [name for name in known if name.endswith(f".{stored.lower()}")]
        if (
            names := [name for name in by_output if known[name] in kinds[:1]]
            or by_output
            or by_suffix[: len(by_suffix) == 1]
        ):
            return Column(tuple(name for name in names if known[name] == known[names[0]]), known[names[0]])
    elif about["ours"] and output_name(stored) in known:  # Written as `fbank.npy` or `flac`, now a plain column.
        return Column((output_name(stored),), known[output_name(stored)])
    return Column(("json",), "json", stored) if stored in about.get("json", ()) else None


def wrong_kind(column: Column, reader: str) -> OptionError:
    better = {"text": "Text or sb.Tokens", "audio": "Audio", "array": "Array", "lists": "Array", "bytes": "Bytes"}
    return OptionError(
        f"{column.names[0]!r} holds {column.kind} data, which {reader} cannot read. "
        f"Use sb.{better.get(column.kind, column.kind.title() if column.kind in ('image', 'video') else 'Value')}."
    )
