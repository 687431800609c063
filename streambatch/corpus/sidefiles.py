"""Turns a text side file (JSON lines, CSV, TSV, RTTM or Kaldi text) into a cached Parquet shard, for joining."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from streambatch.corpus.cache import cached_name
from streambatch.errors import OptionError, ShardError
from streambatch.formats.locations import file_name
from streambatch.formats.memory import KEY_NAMES, plain_value
from streambatch.formats.textfiles import json_rows, keyed_lines, lines, table_rows
from streambatch.formats.writers import Notes, write_parquet
from streambatch.storage.files import File, LocalFile
from streambatch.storage.inflate import is_plain_tar
from streambatch.storage.settings import Storage, replacing

_KALDI_NAMES = {"utt2spk": "speaker", "utt2lang": "language", "utt2category": "category", "utt2dur": "duration"}
_KEY_NAMES = (*KEY_NAMES, "utt_id", "utt", "uttid", "utterance_id")


def is_side_file(file: File) -> bool:
    head = file.blob().read(0, 512)
    archive = (
        file_name(file.location).lower().removesuffix(".gz").endswith((".tar", ".tgz", ".bz2", ".xz", ".zst", ".zstd"))
    )
    return not (archive or head.startswith(b"PAR1") or is_plain_tar(head))


def _rttm(file: File) -> list[dict[str, Any]]:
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
    return [{"key": key, "supervisions": segments} for key, segments in turns.items()]


def _rows(file: File, key: str | None, column: str | None) -> list[dict[str, Any]]:
    name = file_name(file.location).lower().removesuffix(".gz")
    if name.endswith(".rttm"):
        return [{"key": row["key"], column or "supervisions": row["supervisions"]} for row in _rttm(file)]
    if not name.endswith((".jsonl", ".json", ".csv", ".tsv")):
        column = column or _KALDI_NAMES.get(name, name.removeprefix("utt2") if name.startswith("utt2") else "text")
        return [
            {"key": found, column: float(text) if name == "utt2dur" else text} for _, found, text in keyed_lines(file)
        ]
    wanted, rows = [key, *_KEY_NAMES] if key else _KEY_NAMES, []
    for where, row in (
        json_rows(file)
        if ".json" in name
        else table_rows(file, [name.lower() for name in wanted], [*wanted, "text", "speaker"])
    ):
        named = {found.lower(): found for found in row}
        if (found := next((named[name.lower()] for name in wanted if name.lower() in named), None)) is None:
            raise OptionError(f"{where} has no key among {list(row)}. Call it 'key' or 'id', or name it with key=.")
        rows.append({"key": str(row.pop(found)), **{name: value for name, value in row.items() if name != "key"}})
    return rows


class SideFile(LocalFile):
    """A cached shard that messages call by the name of the text it came from."""

    origin = ""

    @property
    def name(self) -> str:
        return self.origin


def as_shard(file: File, storage: Storage, key: str | None, column: str | None) -> File:
    path: Path = storage.path("joins", cached_name([file.identity, key, column]))
    with storage.lock("join", path.name):
        if not path.exists():
            rows = _rows(file, key, column)
            with replacing(path) as out:
                plain = ((row.pop("key"), {name: plain_value(value) for name, value in row.items()}) for row in rows)
                write_parquet(out, plain, Notes())
    shard = SideFile.at(str(path))
    shard.origin = file.name
    return shard
