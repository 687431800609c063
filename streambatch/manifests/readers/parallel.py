"""Parallel text: two or more files whose lines belong together. Each becomes a field named after its suffix."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.formats.textfiles import aligned_lines
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.entry import Entry
from streambatch.manifests.paths import name_of

RANK = 95


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    return len(paths) > 1 and all(map(disk.is_file, paths))


def _field_names(paths: Sequence[Path]) -> list[str]:
    if len(paths) == 1:
        return ["text"]
    suffixes = [name_of(path).removesuffix(".txt").rpartition(".")[2] for path in paths]
    if len(set(suffixes)) == len(suffixes):
        return suffixes
    further = [f"target{number}" for number in range(2, len(paths))]
    return ["source", "target", *further]


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    names = _field_names(paths)
    files = list(map(context.disk.file, paths))
    context.report.fates |= {str(path): f"the field {name!r}" for path, name in zip(paths, names, strict=True)}
    for number, texts in enumerate(aligned_lines(files)):
        yield Entry(str(number), f"{paths[0]}:{number + 1}", dict(zip(names, texts, strict=True)))
