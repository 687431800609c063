"""fairseq's wav2vec lists: a folder on line 1, then paths, with targets in `.wrd`, `.ltr`, `.phn` and `.km` files."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.convert.entry import Context, Entry, each, local, name_of, stem
from streambatch.errors import ShardError
from streambatch.formats.textfiles import aligned_lines, lines

RANK = 40

_TARGETS = {"wrd": "text", "ltr": "letters", "phn": "phones", "km": "units"}
_ROW = re.compile(r"(.+\.\w+)(?::(\d+):(\d+))?\s+\d+")


def detect(paths: Sequence[Path]) -> bool:
    if not (paths[0].is_file() and name_of(paths[0]).endswith(".tsv")):
        return False
    first = [line for _, line in itertools.islice(lines(local(paths[0])), 2)]
    return len(first) == 2 and "\t" not in first[0] and first[1].count("\t") == 1 and bool(_ROW.fullmatch(first[1]))


def _read(path: Path, context: Context) -> Iterator[Entry]:
    targets = {name: own for suffix, name in _TARGETS.items() if (own := path.with_suffix(f".{suffix}")).exists()}
    rows = lines(local(path))
    folder = next(rows)[1]
    count = sum(1 for _ in lines(local(path))) - 1
    labels = aligned_lines([local(own) for own in targets.values()], count, str(path))
    for (where, line), texts in zip(rows, labels, strict=True):
        if not (row := _ROW.fullmatch(line)):
            raise ShardError(
                f"{where}: expected a path, a tab and a number of samples, but found {line!r:.80}. Correct it."
            )
        audio = context.file(
            os.path.join(folder, row[1].strip()), path, *(map(int, row.groups()[1:]) if row[2] else ())
        )
        values = dict(zip(targets, texts, strict=True))
        if "letters" in values and "text" not in values:
            values["text"] = values["letters"].replace(" ", "").replace("|", " ").strip()
        inside = f"-{row[2]}" if row[2] else ""
        yield Entry(stem(row[1]) + inside, where, {"audio": audio, **values}, os.path.splitext(row[1])[0] + inside)


read = each(_read)
