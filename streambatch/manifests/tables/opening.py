"""Opens a table of any kind as rows with named cells."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from streambatch.errors import OptionError, ShardError
from streambatch.formats.names import AUDIO_NAMES, SPEAKER_NAMES, TABLE_KEYS, TEXT_NAMES
from streambatch.formats.tables import (
    SEPARATORS,
    SPACES,
    TITLE_LINES,
    Layout,
    Rows,
    cell_rows,
    cells_of,
    find_header,
    named_rows,
    plain_name,
    rows_under_header,
)
from streambatch.formats.textfiles import json_rows, raw_lines
from streambatch.manifests.tables.cells import names_clip
from streambatch.storage.files import File

KNOWN = frozenset([*AUDIO_NAMES, *TEXT_NAMES, *SPEAKER_NAMES, *TABLE_KEYS])
YAML = (".yaml", ".yml")

_JUDGED_LINES = 200
_TITLE = re.compile(r"[^\W\d][\w ()/-]{0,63}")
_NUMBER = re.compile(r"-?[\d.]+")
_PATH_NAMES = ("path", "file", "files", "audio_filepath")  # In a cell that is a JSON object.
_OPTIONS = re.compile(r"(start|stop):(\d+)")  # In SpeechBrain's `wav_opts`.


@dataclass(frozen=True)
class Table:
    file: File
    rows: Callable[[], Rows]
    separator: str | None = None  # None for JSON.
    has_names: bool = True  # If not, its columns are called by their numbers.


def is_json(file: File) -> bool:
    if file.name.lower().removesuffix(".gz").endswith((".json", ".jsonl")):
        return True
    first = next((line for line in raw_lines(file) if line.strip()), "")
    return re.match(r"""\s*(\{\s*($|["}])|\[\s*($|[{\]]))""", first) is not None


def _start(file: File) -> list[str]:
    return list(itertools.islice(raw_lines(file), _JUDGED_LINES))


def _has_clip(line: str, separator: str) -> bool:
    return any(map(names_clip, cells_of(line, separator)))


def separator_of(file: File, width: int = 0) -> str | None:
    """For a file in which no header shows it. It is in most lines, and best of all it sets off a path."""
    filled = [line for line in _start(file) if line.strip() and not line.startswith("# ")]

    def holds_in_most(test: Callable[[str], bool]) -> bool:
        return 2 * sum(map(test, filled)) >= len(filled) > 0

    def merit(separator: str) -> tuple[bool, bool, int]:
        has_width = holds_in_most(lambda line: len(cells_of(line, separator)) == width)
        sets_off_path = holds_in_most(lambda line: _has_clip(line, separator))
        return has_width, sets_off_path, -SEPARATORS.index(separator)

    found = [mark for mark in SEPARATORS if holds_in_most(lambda line, mark=mark: mark in line)]  # type: ignore[misc]
    best = max(found, key=merit, default=None)
    if best and any(merit(best)[:2]):
        return best
    if width == 1 or (not width and holds_in_most(lambda line: names_clip(line.strip()))):
        return SEPARATORS[0]  # Each line is one cell.
    if holds_in_most(lambda line: _has_clip(line, SPACES)) or (width and not best):
        return SPACES
    return best


def _first_clip_line(file: File, separator: str) -> int | None:
    start = _start(file)[: TITLE_LINES + 1]
    return next((number for number, line in enumerate(start) if _has_clip(line, separator)), None)


def _header_above_clips(file: File, separator: str) -> Layout | None:
    """A line with no path, right above the first that has one, names the columns if it has as many cells."""
    first = _first_clip_line(file, separator)
    if first is None:
        return None
    start = [cells_of(line, separator) for line in _start(file)[: first + 1]]
    above = [number for number in range(first) if any(start[number])]
    if not above or any(any(cells) and len(cells) == len(start[first]) > 1 for cells in start[: above[-1]]):
        return None
    titles = start[above[-1]]
    are_titles = all(len(title) < 64 and not _NUMBER.fullmatch(title) for title in titles)
    is_comment = len(titles) == 1 and titles[0].startswith("# ")
    is_filled = not is_comment and all(titles[1:]) and len(titles) == len(start[first])
    return Layout(separator, above[-1]) if are_titles and is_filled else None


def _has_several_cells(lines: Sequence[str], separator: str) -> bool:
    """Whether the first line with a path holds more than that."""
    first = next((line for line in lines if _has_clip(line, separator)), "")
    return len(cells_of(first, separator)) > 1


def _header_above_numbers(file: File, separator: str) -> Layout | None:
    """A first line of words names the columns, if one of them has only numbers below it."""
    start = [(number, cells_of(line, separator)) for number, line in enumerate(_start(file)) if line.strip()]
    (number, titles), *rows = start
    if not rows or len(titles) < 2 or not all(map(_TITLE.fullmatch, titles)) or any(map(names_clip, titles)):
        return None
    columns = zip(*(cells for _, cells in rows), strict=False)
    return Layout(separator, number) if any(all(map(_NUMBER.fullmatch, cells)) for cells in columns) else None


def header_of(file: File, named: Iterable[str] = ()) -> Layout | None:
    """The user has `named` some of its columns."""
    known = find_header(file, KNOWN.union(map(plain_name, named)))
    separator = separator_of(file)
    if known:
        first_clip = _first_clip_line(file, known.separator)
        start = _start(file)
        is_one_column = known.separator not in start[known.skipped_lines]
        is_above_rows = first_clip is None or first_clip > known.skipped_lines
        is_title = is_one_column and separator and _has_several_cells(start, separator)
        if is_above_rows and not is_title:
            return known._replace(separator=SEPARATORS[0]) if is_one_column else known
    if separator is None or separator == SPACES:
        return None
    return _header_above_clips(file, separator) or _header_above_numbers(file, separator)


def _below_title(file: File, separator: str) -> Layout:
    """Comments are a title. So are single cells above the first row with a path, if rows have several."""
    comments = len(list(itertools.takewhile(lambda line: line.startswith("# ") or not line.strip(), _start(file))))
    first = _first_clip_line(file, separator) or 0
    start = [cells_of(line, separator) for line in _start(file)[: first + 1]]
    is_title = separator != SPACES and len(start[-1]) > 1 and all(sum(map(bool, row)) < 2 for row in start[:-1])
    return Layout(separator, first if is_title else comments)


def _under_names(file: File, names: Sequence[str]) -> Table:
    """The user's names replace a header, if there is one."""
    header = header_of(file)
    layout = header or _below_title(file, separator_of(file, len(names)) or SEPARATORS[0])
    _, first = next(cell_rows(file, layout, len(names)), ("", []))
    if header or list(map(plain_name, first)) == list(map(plain_name, names)):
        titles = max((number for number, title in enumerate(first, 1) if title), default=0)
        if titles != len(names):
            raise OptionError(f"{file.name} has the {titles} columns {first}, but {len(names)} are named. Name each.")
        return Table(file, partial(rows_under_header, file, layout, names), layout.separator)
    widths = Counter(len(cells) for _, cells in itertools.islice(cell_rows(file, layout, len(names)), _JUDGED_LINES))
    if widths and max(widths) < len(names):
        raise OptionError(f"{file.name} has rows such as {first}, but {len(names)} columns are named. Name each once.")
    return Table(file, lambda: named_rows(cell_rows(file, layout, len(names)), names), layout.separator)


def _numbered_rows(file: File, layout: Layout, width: int = 2) -> Rows:
    """With no header, only rows of one width show that no text holds the separator."""
    first: tuple[str, list[str]] | None = None
    for where, cells in cell_rows(file, layout, width):
        if first is None and len(cells) > 1:
            first = where, cells
        if first and len(cells) not in (1, len(first[1])):
            raise ShardError(
                f"{where} has the {len(cells)} cells {cells!r:.200}, but {first[0]} has the {len(first[1])} cells "
                f"{first[1]!r:.200}. Quote cells that hold {layout.separator!r}. Add a header, or name the columns "
                "with --columns or columns=."
            )
        yield where, {str(number): cell for number, cell in enumerate(cells)}


def split_at_spaces(table: Table) -> Table:
    """For lines such as `speaker path.wav`, which at first look like a path with a space in it."""
    return Table(table.file, partial(_numbered_rows, table.file, Layout(SPACES), 0), SPACES, has_names=False)


def _segments(row: dict[str, Any]) -> list[dict[str, Any]]:
    """GigaSpeech and WenetSpeech list recordings, each with the segments that are the examples."""
    segments = row.get("segments")
    if not isinstance(segments, list) or "aid" not in row:
        return [row]
    shared = {name: value for name, value in row.items() if name != "segments"}
    return [shared | segment if isinstance(segment, dict) else shared for segment in segments]


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """A cell such as {"file": "a.wav", "start": 0} under `wav` becomes the columns `wav` and `wav_start`."""
    if dict not in map(type, row.values()):
        return row
    flat = {}
    for name, value in row.items():
        inner = next((inner for inner in _PATH_NAMES if _holds_clips(value, inner)), None)
        if inner is None:
            flat[name] = value
            continue
        flat[name] = value[inner]
        flat |= {f"{name}_{other}": item for other, item in value.items() if other != inner}
    return flat


def _holds_clips(value: Any, name: str) -> bool:
    if not isinstance(value, dict):
        return False
    inner = value.get(name)
    return names_clip(inner[0] if isinstance(inner, list) and inner else inner)


def _json_rows(file: File) -> Rows:
    for where, row in json_rows(file):
        for own in _segments(row):
            yield where, _flattened(own)


def _with_options(rows: Callable[[], Rows]) -> Rows:
    for where, row in rows():
        if options := row.get("wav_opts"):
            row |= {f"wav_{name}": number for name, number in _OPTIONS.findall(options)}
        yield where, row


def open_table(file: File, names: Sequence[str], named: Iterable[str] = ()) -> Table:
    """The user has given all columns new `names`, or has `named` some by their own."""
    if file.name.lower().endswith(YAML):
        raise OptionError(f"{file.name} is YAML, which is not read. Write its rows as JSON lines or as a table.")
    if is_json(file):
        if names:
            raise OptionError(f"{file.name} is JSON, which has names. To change one, use --field NAME=COLUMN.")
        return Table(file, partial(_json_rows, file))
    if names:
        return _under_names(file, names)
    if header := header_of(file, named):
        return Table(file, partial(_with_options, partial(rows_under_header, file, header)), header.separator)
    layout = _below_title(file, separator_of(file) or SEPARATORS[0]) if any(_start(file)) else Layout(SPACES)
    return Table(file, partial(_numbered_rows, file, layout), layout.separator, has_names=False)


def _renamed_rows(rows: Callable[[], Rows], names: Mapping[str, str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, row in rows():
        yield where, {new: value for name, value in row.items() if (new := names.get(name, name))}


def _spoken_rows(rows: Callable[[], Rows]) -> Rows:
    for where, row in rows():
        yield where, row | {"text": row.get("text") or row.get("raw_text")}


def as_spoken(table: Table) -> Table:
    """In LJSpeech's form, an empty second text means the first."""
    return Table(table.file, partial(_spoken_rows, table.rows), table.separator)


def renamed(table: Table, names: Mapping[str, str]) -> Table:
    """`names` has the new name of some columns, or "" for one that holds nothing."""
    return Table(table.file, partial(_renamed_rows, table.rows, names), table.separator) if names else table
