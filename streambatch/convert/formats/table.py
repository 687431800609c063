"""Tables and manifests with one row per example: CSV, TSV, pipes and JSON lines.

That covers Common Voice, LJSpeech, SpeechBrain, WeNet, NeMo (plain and tarred), fairseq's speech-to-text tables and
Hugging Face audio folders.
"""

import functools
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streambatch.convert.archives import tar_members
from streambatch.convert.entry import (
    Broken,
    Context,
    Cut,
    Entry,
    FileBytes,
    Pending,
    each,
    local,
    name_of,
    named_in,
    stem,
)
from streambatch.errors import ShardError
from streambatch.formats.memory import plain_value
from streambatch.formats.shard import suffix_kind
from streambatch.formats.textfiles import cell_rows, column_name, find_header, json_rows, lines, table_rows

RANK = 60

ROLES = {
    "audio": (
        "audio_filepath",
        "audio",
        "wav",
        "path",
        "audio_path",
        "wav_path",
        "wav_filename",
        "audio_file",
        "file_name",
        "filename",
        "file_path",
        "filepath",
        "file",
        "features",
    ),
    "text": ("text", "sentence", "transcript", "transcription", "txt", "tgt_text", "wrd", "words", "normalized_text"),
    "speaker": ("speaker", "speaker_id", "spk_id", "spk", "speaker_name", "client_id"),
    "key": ("key", "id", "utt_id", "uttid", "utterance_id", "utt"),
}
_KNOWN = tuple(itertools.chain.from_iterable(ROLES.values()))
_SUFFIXES = (".csv", ".tsv", ".psv", ".jsonl", ".json", ".list")


def _in_folder(path: Path) -> list[Path]:
    return named_in(path, r"(metadata\.(csv|tsv|jsonl)|validated\.tsv)(\.gz)?")[:1] or named_in(
        path, r"manifest_\d+\.json"
    )


def _start(path: Path) -> list[str]:
    return [line for _, line in itertools.islice(lines(local(path)), 5)]


def _without_header(path: Path) -> str | None:
    """The separator of a table whose rows start with an audio path, or with the id of a file in `wavs`."""
    first = "".join(_start(path)[:1])
    if not (split := re.match(r'"?([^|\t,;"]+)"?\s*([|\t,;])', first)):
        return None
    name, mark = split[1].strip(), split[2]
    is_id = (mark == "|" and column_name(name) not in _KNOWN) or os.path.exists(path.parent / "wavs" / f"{name}.wav")
    return mark if is_id or suffix_kind(name) == "audio" else None


def detect(paths: Sequence[Path]) -> bool:
    path = paths[0]
    if path.is_dir():
        return bool(_in_folder(path))
    if name_of(path).endswith(_SUFFIXES):
        return True
    return (
        len(paths) == 1
        and b"\0" not in local(path).blob().read(0, 512)
        and bool(
            "".join(_start(path)).startswith("{") or _without_header(path) or find_header(local(path), ROLES["audio"])
        )
    )


def _bare_rows(path: Path, mark: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    width = 0
    for where, cells in cell_rows(local(path), mark):
        width = width or len(cells)
        if any(cells[min(width, 3) :]) or (len(cells) < min(width, 3) and mark in ",;"):  # Both occur in texts.
            raise ShardError(
                f"{where}: the row has {len(cells)} cells, and with no header they cannot be told apart. Add a header."
            )
        name, *rest = cells[:3]
        if suffix_kind(name) == "audio":  # path|text, or path|speaker|text
            yield where, {"audio": name, **dict(zip(("text", "speaker"), reversed(rest), strict=False))}
        else:  # LJSpeech: id|text as written|text as spoken
            yield (
                where,
                {
                    "audio": f"{name}.wav",
                    "text": next(filter(None, reversed(rest)), ""),
                    **dict(zip(["raw_text"], rest[:-1], strict=False)),
                },
            )


def _rows(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if "".join(_start(path)).startswith(("{", "[")):
        return json_rows(local(path))
    if (mark := _without_header(path)) and (
        suffix_kind(_start(path)[0].split(mark)[0]) == "audio" or not find_header(local(path), _KNOWN)
    ):
        return _bare_rows(path, mark)
    return table_rows(local(path), _KNOWN, _KNOWN)


@functools.lru_cache(64)
def _roles(names: tuple[str, ...]) -> dict[str, str]:
    spelt = {column_name(name): name for name in names}
    return {
        role: spelt[found]
        for role, known in ROLES.items()
        if (found := next((name for name in known if name in spelt), None))
    }


def _time(row: Mapping[str, Any], name: str) -> float | None:
    if (value := row.get(name)) is None:
        return None
    try:
        if value == "" or math.isfinite(float(value)):
            return None if value == "" else float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"its {name} is {value!r}, which is not a plain number. Write it with a decimal point and no unit."
    )


def _span(row: Mapping[str, Any]) -> tuple[float, float | None, bool] | None:
    """The part of the recording that a row means: start, end, and whether those are samples."""
    row = {name.lower(): value for name, value in row.items()}
    if "wav_opts" in row and (options := re.findall(r"(start|stop):(\d+)", str(row["wav_opts"]))):
        row = dict(options)
    start = next(
        (time for name in ("offset", "start", "start_time", "begin") if (time := _time(row, name)) is not None), None
    )
    if start is None:
        return None
    if (stop := _time(row, "stop")) is not None:  # SpeechBrain's, in samples unless they have fractions.
        duration = _time(row, "duration")
        return (
            start,
            stop if stop > start else None,
            not (start % 1 or stop % 1 or (duration and abs(stop - start - duration) < 0.02)),
        )
    end = next((time for name in ("end", "end_time") if (time := _time(row, name)) is not None), None)
    duration = _time(row, "duration") if end is None else None
    return start, start + duration if duration else end if end is None or end > 0 else None, False


def _tarred(name: str, shard: object, path: Path, context: Context) -> Pending:
    """NeMo keeps the audio in audio_<shard>.tar, and calls the parts of one recording name-sub1.wav and so on."""
    if (tar := context.find(f"audio_{shard}.tar", path)) is None:
        return context.file(f"audio_{shard}.tar", path)
    held = tar_members(tar)
    return (
        held.get(name)
        or held.get(re.sub(r"-sub\d+(\.\w+)?$", r"\1", name))
        or Broken(f"{tar} has no member {name!r}. Use the manifest made with it.")
    )


def _recording(name: str, row: Mapping[str, Any], path: Path, context: Context) -> tuple[str, Pending]:
    name = re.sub(r"^(\$\{?\w+\}?|\{\w+\})[/\\]", "", name)  # SpeechBrain's $data_folder and {data_root}.
    if ranged := re.fullmatch(r"(.+):(\d+):(\d+)", name):  # fairseq: bytes of a zip, or samples of a recording.
        name, start, count = ranged[1], int(ranged[2]), int(ranged[3])
        if not name.lower().endswith(".zip"):
            return "audio", Cut(context.file(name, path), start, start + count, in_samples=True)
        found = context.file(name, path, start, count)
        return "features" if isinstance(found, FileBytes) and replace(
            found, count=6
        ).blob().read() == b"\x93NUMPY" else "audio", found
    found = context.file(name, path)
    if isinstance(found, Broken) and "shard_id" in row:
        found = _tarred(name, row["shard_id"], path, context)
    return "features" if suffix_kind(name) == "array" else "audio", found


def _entry(where: str, row: Mapping[str, Any], number: int, path: Path, context: Context) -> Entry:
    roles = _roles(tuple(row))
    values = {
        name: plain_value(value)
        for name, value in row.items()
        if name not in roles.values() and not name.endswith(("_format", "_opts"))
    }
    values |= {
        role: None if row[roles[role]] is None else str(row[roles[role]])
        for role in ("text", "speaker")
        if role in roles
    }
    key, longer = f"{stem(name_of(path))}-{number}", None
    if "audio" in roles:
        given = row[roles["audio"]]
        given = given.get("path") or given.get("file") if isinstance(given, dict) else given
        if isinstance(given, list) and roles["audio"] == "features":
            return Entry(str(row.get(roles.get("key", ""), key)), where, {"features": plain_value(given), **values})
        name = given.strip() if isinstance(given, str) else ""
        field, value = _recording(name, row, path, context)
        key, longer = stem(name) or key, os.path.splitext(name)[0] or key
        try:
            times = row[roles["audio"]] if isinstance(row[roles["audio"]], dict) else row
            if field == "audio" and (span := _span(times)):
                value, marks = (
                    Cut(value, *span),
                    "".join(f"-{round(time * (1 if span[2] else 1000)):08d}" for time in span[:2] if time is not None),
                )
                key, longer = key + marks, longer + marks
        except ValueError as error:
            value = Broken(str(error))
        values = {field: value, **values}
    if "key" in roles and row[roles["key"]] not in (None, ""):
        key, longer = str(row[roles["key"]]), None
    return Entry(key, where, values, longer)


def _read(source: Path, context: Context) -> Iterator[Entry]:
    for path in _in_folder(source) if source.is_dir() else [source]:
        with_audio = None
        for number, (where, row) in enumerate(_rows(path)):
            has_audio = "audio" in _roles(tuple(row))
            if not has_audio and (
                hidden := [n for n, v in row.items() if isinstance(v, str) and "." in v and suffix_kind(v) == "audio"]
            ):
                raise ShardError(
                    f"{where}: the column {hidden[0]!r} names audio, but is not known as such. "
                    "Call it 'audio' or 'path'."
                )
            entry, with_audio = _entry(where, row, number, path, context), with_audio or has_audio
            yield (
                entry
                if has_audio or not with_audio
                else entry._replace(values={"audio": Broken("it names no audio, as other rows do. Add the path.")})
            )
        if source.is_dir() and path.name.lower() == "validated.tsv":
            context.notices.append(f"Converted {path}. For one split, name its table instead of the folder.")


read = each(_read)
