"""Turns a text side file (JSON lines, CSV, TSV, RTTM or Kaldi text) into a cached Parquet shard, for joining."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from streambatch.corpus.cache import cached_name
from streambatch.errors import OptionError, ShardError
from streambatch.formats.dicts import plain_value
from streambatch.formats.locations import file_name
from streambatch.formats.names import KALDI_LABELS, SIDE_FILE_KEYS
from streambatch.formats.opening import is_shard, is_shard_name
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.parquet.writer import write_parquet
from streambatch.formats.shard import OwnFile
from streambatch.formats.tables import plain_name, table_rows
from streambatch.formats.textfiles import json_rows, keyed_lines, lines
from streambatch.formats.writing import Notes
from streambatch.storage.files import File, LocalFile
from streambatch.storage.settings import Storage, replacing

_DURATIONS = "utt2dur"
_COMPRESSED = (".bz2", ".xz", ".zst", ".zstd")  # Side files may only be gzipped.


def _plain_name(file: File) -> str:
    return file_name(file.location).lower().removesuffix(".gz")


def is_side_file(file: File) -> bool:
    name = file_name(file.location)
    return not (is_shard_name(name) or name.lower().endswith(_COMPRESSED) or is_shard(file))


def _rttm(file: File, column: str) -> list[dict[str, Any]]:
    turns = defaultdict(list)
    for where, line in lines(file):
        words = line.split()
        if words[0].upper() == "SPEAKER":
            try:
                turns[words[1]].append({"start": float(words[3]), "duration": float(words[4]), "speaker": words[7]})
            except (IndexError, ValueError):
                raise ShardError(
                    f"{where}: expected 'SPEAKER key 1 start duration <NA> <NA> speaker', found {line!r:.80}."
                ) from None
    return [{"key": key, column: segments} for key, segments in turns.items()]


def _kaldi(file: File, column: str | None) -> list[dict[str, Any]]:
    name = _plain_name(file)
    if name == _DURATIONS:
        return [{"key": key, column or "duration": float(text)} for _, key, text in keyed_lines(file)]
    usual = name.removeprefix("utt2") if name.startswith("utt2") else "text"
    column = column or KALDI_LABELS.get(name, usual)
    return [{"key": key, column: text} for _, key, text in keyed_lines(file)]


def _table(file: File, key: str | None) -> list[dict[str, Any]]:
    key_names = [key, *SIDE_FILE_KEYS] if key else list(SIDE_FILE_KEYS)
    lowered = list(map(plain_name, key_names))
    is_json = ".json" in _plain_name(file)
    rows = []
    for where, row in json_rows(file) if is_json else table_rows(file, lowered, [*lowered, "text", "speaker"]):
        spelt = {plain_name(name): name for name in row}
        key_name = next((spelt[name] for name in lowered if name in spelt), None)
        if key_name is None:
            raise OptionError(f"{where} has no key among {list(row)}. Call it 'key' or 'id', or name it with key=.")
        found = str(row.pop(key_name))
        rows.append({**row, "key": found})
    return rows


def _rows(file: File, key: str | None, column: str | None) -> list[dict[str, Any]]:
    name = _plain_name(file)
    if name.endswith(".rttm"):
        return _rttm(file, column or "supervisions")
    if name.endswith((".jsonl", ".json", ".csv", ".tsv")):
        return _table(file, key)
    return _kaldi(file, column)


class _SideFile(OwnFile):
    format = ParquetShard


def as_shard(file: File, storage: Storage, key: str | None, column: str | None) -> File:
    path: Path = storage.path("joins", cached_name([file.identity, key, column]))
    with storage.lock("join", path.name):
        if not path.exists():
            rows = _rows(file, key, column)
            with replacing(path) as out:
                plain = ((row.pop("key"), {name: plain_value(value) for name, value in row.items()}) for row in rows)
                write_parquet(out, plain, Notes())
    return _SideFile(LocalFile.at(str(path)), file.name)
