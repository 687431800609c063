"""fairseq's wav2vec lists: a folder on line 1, then paths, with targets in `.wrd`, `.ltr`, `.phn` and `.km` files."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.errors import ShardError
from streambatch.formats.textfiles import aligned_lines, lines
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.paths import local, name_of, stem, without_suffix
from streambatch.storage.files import File

RANK = 40

_TARGETS = {".wrd": "text", ".ltr": "letters", ".phn": "phones", ".km": "units"}
_ROW = re.compile(r"(?P<path>.+\.\w+)(?::(?P<offset>\d+):(?P<size>\d+))?\s+\d+")


def detect(paths: Sequence[Path]) -> bool:
    if not paths[0].is_file() or not name_of(paths[0]).endswith(".tsv"):
        return False
    start = [line for _, line in itertools.islice(lines(local(paths[0])), 2)]
    if len(start) < 2:
        return False
    folder, row = start
    return "\t" not in folder and row.count("\t") == 1 and _ROW.fullmatch(row) is not None


def _targets(path: Path) -> dict[str, File]:
    """The files of targets beside a list, by field."""
    beside = {name: path.with_suffix(suffix) for suffix, name in _TARGETS.items()}
    return {name: local(file) for name, file in beside.items() if file.exists()}


def _entries(path: Path, context: Context) -> Iterator[Entry]:
    targets = _targets(path)
    rows = lines(local(path))
    _, folder = next(rows)
    count = sum(1 for _ in lines(local(path))) - 1
    labels = aligned_lines(list(targets.values()), count, str(path))
    for (where, line), texts in zip(rows, labels, strict=True):
        row = _ROW.fullmatch(line)
        if not row:
            raise ShardError(
                f"{where}: expected a path, a tab and a number of samples, but found {line!r:.80}. Correct it."
            )
        name = os.path.join(folder, row["path"].strip())
        if row["offset"]:  # A range of a zip.
            audio = context.file(name, path, int(row["offset"]), int(row["size"]))
            mark = f"-{row['offset']}"
        else:
            audio = context.file(name, path)
            mark = ""
        values = dict(zip(targets, texts, strict=True))
        if "letters" in values and "text" not in values:
            values["text"] = values["letters"].replace(" ", "").replace("|", " ").strip()
        yield Entry(stem(row["path"]) + mark, where, {"audio": audio, **values}, without_suffix(row["path"]) + mark)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    for path in paths:
        yield from _entries(path, context)
