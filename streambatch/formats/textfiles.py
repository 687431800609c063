"""Lines of text, as people save them. Each row comes with its file and line, for messages."""

import gzip
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from streambatch.errors import ShardError
from streambatch.storage import bounds
from streambatch.storage.files import File
from streambatch.storage.inflate import DAMAGE, GZIP_MAGIC

_BUFFER_BYTES = 1 << 20
_PROMPT = re.compile(r'\(\s*(?P<key>[^\s"]+)\s*"(?P<text>.*)"\s*\)')
_ESCAPED = re.compile(r'\\(["\\])')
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


def is_festival(file: File) -> bool:
    """Whether it starts like the `txt.done.data` of CMU Arctic and other Festival voices."""
    return _PROMPT.fullmatch(next(_festival_lines(file), ("", ""))[1]) is not None


def _festival_lines(file: File) -> Iterator[tuple[str, str]]:
    return ((where, line) for where, line in lines(file) if not line.startswith(";"))


def festival_prompts(file: File) -> Iterator[tuple[str, str, str]]:
    """As `keyed_lines`, from lines such as `( key "text" )`."""
    for where, line in _festival_lines(file):
        prompt = _PROMPT.fullmatch(line)
        if prompt is None:
            raise ShardError(f"""{where}: expected ( key "text" ), but found {line!r:.100}. Correct it.""")
        yield where, prompt["key"], _ESCAPED.sub(r"\1", prompt["text"]).strip()
