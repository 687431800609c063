"""Lines and JSON lines, as people save them. Each row comes with its file and line, for messages."""

import gzip
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.small import parse_json
from streambatch.storage import bounds
from streambatch.storage.files import File
from streambatch.storage.inflate import DAMAGE, GZIP_MAGIC

_WRAPPERS = ("data", "samples", "examples", "utterances", "items", "rows", "audios")
_BUFFER_BYTES = 1 << 20
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")  # As JSON escapes one.
_BOM = "\ufeff"


def _text(file: File, line_end: str) -> io.TextIOWrapper:
    raw: Any = file.blob().open(_BUFFER_BYTES)
    if raw.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC):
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


def whole_text(file: File) -> str:
    """The transcript in a file of its own, on one line."""
    return " ".join(line for _, line in lines(file))


def keyed_lines(file: File) -> Iterator[tuple[str, str, str]]:
    """Kaldi's form: a key, white space, and the rest of the line."""
    for where, line in lines(file):
        key, *rest = line.split(maxsplit=1)
        yield where, key, "".join(rest)


class LineCount(NamedTuple):
    name: str
    filled: int  # Up to the last line that is not blank.
    total: int

    def require(self, count: int, listing: str) -> None:
        """That there is a line for each of the examples in `listing`. Blank ones count, except at the very end."""
        if not self.filled <= count <= self.total:
            raise ShardError(
                f"{self.name} has {self.filled:,} lines, but {listing} has {count:,} examples. They must match line "
                "by line, so check that both were made from one list."
            )


def count_lines(name: str, files: Iterable[File]) -> LineCount:
    """Of the parts of one file."""
    filled = 0
    total = 0
    for line in itertools.chain.from_iterable(map(raw_lines, files)):
        total += 1
        if line.strip():
            filled = total
    return LineCount(name, filled, total)


def aligned_lines(files: Sequence[File], count: int | None = None, listing: str = "") -> Iterator[tuple[str, ...]]:
    """The lines that belong together by number. Blank ones count, except at the end of a file.

    Each file must have `count` lines, as the file `listing` has examples, or by default as many as the longest has.
    """
    counts = [count_lines(file.name, [file]) for file in files]
    if count is None:
        longest = max(counts, key=lambda own: own.filled)
        count = longest.filled
        listing = longest.name
    for own in counts:
        own.require(count, listing)
    if not files:
        return itertools.repeat((), count)
    columns = [map(str.strip, itertools.islice(raw_lines(file), count)) for file in files]
    return zip(*columns, strict=True)


def _parsed(where: str, text: str, *, is_document: bool = False) -> Any:
    try:
        value = parse_json(text, distinct=is_document)
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except ExampleError as error:
        raise ShardError(f"{where}: {error}") from None
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ShardError(f"{where}: {half!a} is only half of a character, so it is no text. Remove it.") from None
    return value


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
        yield from _document_rows(file.name, _parsed(file.name, "".join(raw_lines(file)), is_document=True))
        return
    is_one_line = len(list(itertools.islice(lines(file), 2))) == 1
    for where, line in lines(file):
        data = _parsed(where, line)
        if is_one_line and (_holds_only_objects(data) or _wrapped_rows(data)):
            yield from _document_rows(file.name, _parsed(where, line, is_document=True))
        else:
            yield where, data


def json_rows(file: File) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON-lines file, of one JSON array, or of one object that maps keys to objects."""
    for where, value in _json_values(file):
        if not isinstance(value, dict):
            raise ShardError(f"{where}: it is {value!r:.40}, not a JSON object. Write one object for each example.")
        yield where, value
