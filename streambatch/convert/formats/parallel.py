"""Parallel text: two or more files whose lines belong together. Each becomes a field named after its suffix."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.convert.entry import Context, Entry, local, name_of
from streambatch.formats.textfiles import aligned_lines

RANK = 95


def detect(paths: Sequence[Path]) -> bool:
    return len(paths) > 1 and all(path.is_file() for path in paths)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:  # noqa: ARG001
    parts = [name_of(path).removesuffix(".txt").rpartition(".")[2] for path in paths]
    names = (
        ["text"]
        if len(paths) == 1
        else parts
        if len(set(parts)) == len(parts)
        else ["source", "target", *(f"target{n}" for n in range(2, len(paths)))]
    )
    for number, texts in enumerate(aligned_lines([local(path) for path in paths])):
        yield Entry(str(number), f"{paths[0]}:{number + 1}", dict(zip(names, texts, strict=True)))
