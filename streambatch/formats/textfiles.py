"""Lines and JSON lines, as people save them. Each row comes with its file and line, for messages."""

import gzip
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.small import parse_json
from streambatch.storage import bounds
from streambatch.storage.files import File
from streambatch.storage.inflate import DAMAGE

_WRAPPERS = ("data", "samples", "examples", "utterances", "items", "rows", "audios")
_BUFFER_BYTES = 1 << 20
_GZIP = b"\x1f\x8b"
_BOM = "\ufeff"


def _text(file: File, line_end: str) -> io.TextIOWrapper:
    raw: Any = file.blob().open(_BUFFER_BYTES)
    if raw.peek(len(_GZIP)).startswith(_GZIP):
        raw = gzip.open(raw)  # noqa: SIM115 (it is closed with its wrapper)
    return io.TextIOWrapper(raw, "utf-8", newline=line_end)


def raw_lines(file: File) -> Iterator[str]:
    """Every line, ending in a newline. A carriage return ends lines only in a file that has no newline."""
    try:
        with _text(file, "\n") as text:
            line_end = "\n" if text.readline(bounds.TEXT_BYTES).endswith("\n") else "\r"
        with _text(file, line_end) as text:
            while line := text.readline(bounds.TEXT_BYTES):
                if len(line) == bounds.TEXT_BYTES or "\0" in line:
                    raise UnicodeError("it has a NUL byte or an endless line")
                yield line.removeprefix(_BOM).rstrip("\r\n") + "\n"  # Files joined with cat have several marks.
    except UnicodeError as error:
        raise ShardError(f"{file.name} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except DAMAGE as error:
        raise ShardError(f"{file.name} is cut or damaged: {error}. Copy it again.") from error


def lines(file: File) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, stripped."""
    name = file.name
    for number, line in enumerate(raw_lines(file), 1):
        if text := line.strip():
            yield f"{name}:{number}", text


def keyed_lines(file: File) -> Iterator[tuple[str, str, str]]:
    """Kaldi's form: a key, white space, and the rest of the line."""
    for where, line in lines(file):
        key, *rest = line.split(maxsplit=1)
        yield where, key, "".join(rest)


class _LineCount(NamedTuple):
    name: str
    filled: int  # Up to the last line that is not blank.
    total: int


def _count_lines(file: File) -> _LineCount:
    filled = 0
    total = 0
    for line in raw_lines(file):
        total += 1
        if line.strip():
            filled = total
    return _LineCount(file.name, filled, total)


def aligned_lines(files: Sequence[File], count: int | None = None, listing: str = "") -> Iterator[tuple[str, ...]]:
    """The lines that belong together by number. Blank ones count, except at the end of a file.

    Each file must have `count` lines, as the file `listing` has examples, or by default as many as the longest has.
    """
    counts = [_count_lines(file) for file in files]
    if count is None:
        longest = max(counts, key=lambda own: own.filled)
        count = longest.filled
        listing = longest.name
    for own in counts:
        if not own.filled <= count <= own.total:
            raise ShardError(
                f"{own.name} has {own.filled} lines, but {listing} has {count} examples. They must match line by line."
            )
    if not files:
        return itertools.repeat((), count)
    columns = [map(str.strip, itertools.islice(raw_lines(file), count)) for file in files]
    return zip(*columns, strict=True)


def _parsed(where: str, text: str) -> Any:
    try:
        return parse_json(text)
    except ExampleError as error:
        raise ShardError(f"{where}: {error}") from None


def _is_one_document(file: File) -> bool:
    """Whether a JSON file is a list, or an object over several lines. A first line that is merely cut is not."""
    start = (line for _, line in lines(file))
    first = next(start, "")
    if first.startswith("["):
        return True
    if not first.startswith("{") or first.endswith("}"):
        return False
    return first == "{" or not next(start, "").startswith("{")


def _wrapped_rows(data: Any) -> list[Any] | None:
    """The list in a document such as {"version": 1, "data": [...]}."""
    if not isinstance(data, dict):
        return None
    lists = [data[name] for name in _WRAPPERS if isinstance(data.get(name), list)]
    return lists[0] if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]) else None


def _document_rows(name: str, data: list[Any] | dict[str, Any]) -> Iterator[tuple[str, Any]]:
    data = _wrapped_rows(data) or data
    if isinstance(data, list):
        for number, row in enumerate(data, 1):
            yield f"{name}: entry {number}", row
        return
    for key, row in data.items():
        if isinstance(row, dict):
            row = {"id": key, **row}
        yield f"{name}: entry {key!r}", row


def _holds_only_objects(data: Any) -> bool:
    return isinstance(data, dict) and bool(data) and all(isinstance(row, dict) for row in data.values())


def _json_values(file: File) -> Iterator[tuple[str, Any]]:
    if _is_one_document(file):
        yield from _document_rows(file.name, _parsed(file.name, "".join(raw_lines(file))))
        return
    is_one_line = len(list(itertools.islice(lines(file), 2))) == 1
    for where, line in lines(file):
        data = _parsed(where, line)
        if is_one_line and (_holds_only_objects(data) or _wrapped_rows(data)):
            yield from _document_rows(file.name, data)
        else:
            yield where, data


def json_rows(file: File) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON-lines file, of one JSON array, or of one object that maps keys to objects."""
    for where, value in _json_values(file):
        if not isinstance(value, dict):
            raise ShardError(f"{where}: it is {value!r:.40}, not a JSON object. Write one object for each example.")
        yield where, value
