"""Tables and manifests with one row per example: CSV, TSV, pipes and JSON lines.

That covers Common Voice, LJSpeech, SpeechBrain, WeNet, NeMo (plain and tarred), fairseq's speech-to-text tables and
Hugging Face audio folders.
"""

import functools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from streambatch.convert.archives import tar_members
from streambatch.convert.context import Context
from streambatch.convert.cuts import Cut
from streambatch.convert.entry import Entry, Payload
from streambatch.convert.paths import head, local, name_of, named_in, stem, without_suffix
from streambatch.convert.pending import Pending, file_of
from streambatch.errors import ExampleError, ShardError
from streambatch.formats.dicts import plain_value
from streambatch.formats.kinds import suffix_kind
from streambatch.formats.names import AUDIO_NAMES, SPEAKER_NAMES, TABLE_KEYS, TEXT_NAMES
from streambatch.formats.refs import Ref
from streambatch.formats.textfiles import cell_rows, column_name, find_header, json_rows, lines, table_rows

RANK = 60

_Row = Mapping[str, Any]

_KNOWN = (*AUDIO_NAMES, *TEXT_NAMES, *SPEAKER_NAMES, *TABLE_KEYS)
_SUFFIXES = (".csv", ".tsv", ".psv", ".jsonl", ".json", ".list")
_BARE_CELLS = 3  # The most that a row can have without a header.
_SAME_SECONDS = 0.02
_NPY = b"\x93NUMPY"

_FIRST_CELL = re.compile(r'"?(?P<cell>[^|\t,;"]+)"?\s*(?P<separator>[|\t,;])')
_PLACEHOLDER = re.compile(r"^(\$\{?\w+\}?|\{\w+\})[/\\]")  # SpeechBrain's $data_folder and {data_root}.
_RANGED = re.compile(r"(?P<path>.+):(?P<start>\d+):(?P<count>\d+)")  # fairseq's bytes of a zip, or samples of audio.


class _Roles(NamedTuple):
    """Which column holds what."""

    audio: str | None
    text: str | None
    speaker: str | None
    key: str | None


class _Span(NamedTuple):
    """The part of a recording that a row means."""

    start: float
    end: float | None
    in_samples: bool = False

    def mark(self) -> str:
        """For keys: samples or milliseconds."""
        scale = 1 if self.in_samples else 1000
        times = [self.start] if self.end is None else [self.start, self.end]
        return "".join(f"-{round(time * scale):08d}" for time in times)


def _tables_in(folder: Path) -> list[Path]:
    tables = named_in(folder, r"(metadata\.(csv|tsv|jsonl)|validated\.tsv)(\.gz)?")
    if tables:
        return [tables[0]]
    return named_in(folder, r"manifest_\d+\.json")


def _first_line(path: Path) -> str:
    _, line = next(lines(local(path)), ("", ""))
    return line


def _bare_separator(path: Path) -> str | None:
    """The separator of a table whose rows start with an audio path, or with the id of a file in `wavs`."""
    first = _FIRST_CELL.match(_first_line(path))
    if not first:
        return None
    cell = first["cell"].strip()
    separator = first["separator"]
    if separator == "|" and column_name(cell) not in _KNOWN:
        return separator
    if suffix_kind(cell) == "audio" or os.path.exists(path.parent / "wavs" / f"{cell}.wav"):
        return separator
    return None


def detect(paths: Sequence[Path]) -> bool:
    path = paths[0]
    if path.is_dir():
        return bool(_tables_in(path))
    if name_of(path).endswith(_SUFFIXES):
        return True
    if len(paths) > 1 or b"\0" in head(path, 512):
        return False
    if _first_line(path).startswith("{") or _bare_separator(path):
        return True
    return find_header(local(path), AUDIO_NAMES) is not None


def _bare_row(name: str, rest: Sequence[str]) -> _Row:
    if suffix_kind(name) == "audio":  # path|text, or path|speaker|text
        labels = dict(zip(("text", "speaker"), reversed(rest), strict=False))
        return {"audio": name, **labels}
    if len(rest) == 2:  # LJSpeech: id|text as written|text as spoken
        written, spoken = rest
        return {"audio": f"{name}.wav", "text": spoken or written, "raw_text": written}
    return {"audio": f"{name}.wav", "text": "".join(rest)}


def _bare_rows(path: Path, separator: str) -> Iterator[tuple[str, _Row]]:
    width = None
    for where, cells in cell_rows(local(path), separator):
        if width is None:
            width = min(len(cells), _BARE_CELLS)
        too_few = len(cells) < width and separator in ",;"  # Both occur in texts.
        if too_few or any(cells[width:]):
            raise ShardError(
                f"{where}: the row has {len(cells)} cells, and with no header they cannot be told apart. Add a header."
            )
        yield where, _bare_row(cells[0], cells[1:_BARE_CELLS])


def _rows(path: Path) -> Iterator[tuple[str, _Row]]:
    line = _first_line(path)
    if line.startswith(("{", "[")):
        return json_rows(local(path))
    if separator := _bare_separator(path):
        starts_with_audio = suffix_kind(line.partition(separator)[0]) == "audio"
        if starts_with_audio or find_header(local(path), _KNOWN) is None:
            return _bare_rows(path, separator)
    return table_rows(local(path), _KNOWN, _KNOWN)


@functools.lru_cache(64)
def _roles(columns: tuple[str, ...]) -> _Roles:
    spelt = {column_name(column): column for column in columns}

    def first(names: Sequence[str]) -> str | None:
        return next((spelt[name] for name in names if name in spelt), None)

    return _Roles(first(AUDIO_NAMES), first(TEXT_NAMES), first(SPEAKER_NAMES), first(TABLE_KEYS))


def _time(row: _Row, *names: str) -> float | None:
    """The first of these columns that is filled in."""
    for name in names:
        value = row.get(name)
        if value is None or value == "":
            continue
        try:
            time = float(value)
        except (TypeError, ValueError):
            time = math.nan
        if not math.isfinite(time):
            raise ExampleError(
                f"its {name} is {value!r}, which is not a plain number. Write it with a decimal point and no unit."
            )
        return time
    return None


def _speechbrain_span(start: float, stop: float, duration: float | None) -> _Span:
    """SpeechBrain counts in samples, unless the numbers have fractions or match the duration."""
    has_fractions = start % 1 != 0 or stop % 1 != 0
    matches = bool(duration and abs(stop - start - duration) < _SAME_SECONDS)
    return _Span(start, stop if stop > start else None, in_samples=not has_fractions and not matches)


def _span(given: _Row) -> _Span | None:
    """Raises ExampleError if a time is no number."""
    row = {name.lower(): value for name, value in given.items()}
    if "wav_opts" in row:
        options = re.findall(r"(start|stop):(\d+)", str(row["wav_opts"]))
        row = dict(options) or row
    start = _time(row, "offset", "start", "start_time", "begin")
    if start is None:
        return None
    stop = _time(row, "stop")
    if stop is not None:
        return _speechbrain_span(start, stop, _time(row, "duration"))
    end = _time(row, "end", "end_time")
    if end is not None:
        return _Span(start, end if end > 0 else None)
    duration = _time(row, "duration")
    return _Span(start, start + duration if duration else None)


def _tarred(name: str, shard: object, table: Path, context: Context) -> Pending:
    """NeMo keeps the audio in audio_<shard>.tar, and calls the parts of one recording name-sub1.wav and so on."""
    tar_name = f"audio_{shard}.tar"
    tar = context.find(tar_name, table)
    if tar is None:
        return context.missing(tar_name, table)
    members = tar_members(tar)
    whole = re.sub(r"-sub\d+(\.\w+)?$", r"\1", name)
    member = members.get(name) or members.get(whole)
    return member or ExampleError(f"{tar} has no member {name!r}. Use the manifest made with it.")


def _ranged(name: str, start: int, count: int, table: Path, context: Context) -> Payload:
    if not name.lower().endswith(".zip"):
        cut = Cut(context.file(name, table), start, start + count, in_samples=True)
        return Payload("audio", cut.pending())
    member = context.file(name, table, start, count)
    if isinstance(member, Ref) and file_of(member).blob().read(start, len(_NPY)) == _NPY:
        return Payload("features", member)
    return Payload("audio", member)


def _payload(name: str, row: _Row, table: Path, context: Context) -> Payload:
    name = _PLACEHOLDER.sub("", name)
    if ranged := _RANGED.fullmatch(name):
        return _ranged(ranged["path"], int(ranged["start"]), int(ranged["count"]), table, context)
    value: Pending = context.file(name, table)
    if isinstance(value, ExampleError) and "shard_id" in row:
        value = _tarred(name, row["shard_id"], table, context)
    return Payload("features" if suffix_kind(name) == "array" else "audio", value)


def _with_recording(entry: Entry, row: _Row, column: str, table: Path, context: Context) -> Entry:
    """The entry with the audio or features that a column holds or names, and with keys made from that name."""
    cell = row[column]
    times = row
    if isinstance(cell, dict):
        times = cell
        cell = cell.get("path") or cell.get("file")
    if isinstance(cell, list) and column == "features":
        return Entry(entry.key, entry.where, {"features": plain_value(cell), **entry.values})
    name = cell.strip() if isinstance(cell, str) else ""
    field, value = _payload(name, row, table, context)
    mark = ""
    try:
        span = _span(times) if field == "audio" else None
    except ExampleError as error:
        value = error
    else:
        if span is not None:
            value = Cut(value, span.start, span.end, span.in_samples).pending()
            mark = span.mark()
    key = stem(name) or entry.key
    longer_key = without_suffix(name) or entry.key
    return Entry(key + mark, entry.where, {field: value, **entry.values}, longer_key + mark)


def _small_values(row: _Row, roles: _Roles) -> dict[str, Any]:
    values = {}
    for column, value in row.items():
        if column not in roles and not column.endswith(("_format", "_opts")):
            values[column] = plain_value(value)
    for field, holder in (("text", roles.text), ("speaker", roles.speaker)):
        if holder is not None:
            values[field] = None if row[holder] is None else str(row[holder])
    return values


def _refuse_unknown_audio(where: str, row: _Row) -> None:
    for column, value in row.items():
        if isinstance(value, str) and "." in value and suffix_kind(value) == "audio":
            raise ShardError(
                f"{where}: the column {column!r} names audio, but is not known as such. Call it 'audio' or 'path'."
            )


def _entries(table: Path, context: Context) -> Iterator[Entry]:
    prefix = stem(name_of(table))
    has_audio = False
    for number, (where, row) in enumerate(_rows(table)):
        roles = _roles(tuple(row))
        entry = Entry(f"{prefix}-{number}", where, _small_values(row, roles))
        if roles.audio is not None:
            has_audio = True
            entry = _with_recording(entry, row, roles.audio, table, context)
        else:
            _refuse_unknown_audio(where, row)
            if has_audio:
                fault = ExampleError("it names no audio, as other rows do. Add the path.")
                entry = Entry(entry.key, where, {"audio": fault})
        if roles.key is not None and row[roles.key] not in (None, ""):
            entry = Entry(str(row[roles.key]), where, entry.values)
        yield entry


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    for path in paths:
        if not path.is_dir():
            yield from _entries(path, context)
            continue
        for table in _tables_in(path):
            yield from _entries(table, context)
            if table.name.lower() == "validated.tsv":
                context.notices.append(f"Converted {table}. For one split, name its table instead of the folder.")
