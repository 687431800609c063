"""Parallel text: two or more files whose lines belong together. Each becomes a field named after its suffix."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.convert.context import Context
from streambatch.convert.entry import Entry
from streambatch.convert.paths import local, name_of
from streambatch.formats.textfiles import aligned_lines

RANK = 95


def detect(paths: Sequence[Path]) -> bool:
    return len(paths) > 1 and all(path.is_file() for path in paths)


def _field_names(paths: Sequence[Path]) -> list[str]:
    if len(paths) == 1:
        return ["text"]
    suffixes = [name_of(path).removesuffix(".txt").rpartition(".")[2] for path in paths]
    if len(set(suffixes)) == len(suffixes):
        return suffixes
    further = [f"target{number}" for number in range(2, len(paths))]
    return ["source", "target", *further]


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:  # noqa: ARG001
    names = _field_names(paths)
    files = [local(path) for path in paths]
    for number, texts in enumerate(aligned_lines(files)):
        yield Entry(str(number), f"{paths[0]}:{number + 1}", dict(zip(names, texts, strict=True)))
