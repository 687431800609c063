"""Parallel text: two or more files whose lines belong together. Each becomes a field named after its suffix."""

import itertools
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


def _suffix(path: Path) -> str:
    return name_of(path).removesuffix(".txt").rpartition(".")[2]


def _field_names(paths: Sequence[Path]) -> list[str]:
    if len(paths) == 1:
        return ["text"]
    suffixes = list(map(_suffix, paths))
    if len(set(suffixes)) == len(suffixes):
        return suffixes
    further = [f"target{number}" for number in range(2, len(paths))]
    return ["source", "target", *further]


def _parts(paths: Sequence[Path]) -> list[Sequence[Path]]:
    """`a.de a.en b.de b.en` is two parts of a corpus with two fields, and not one with four."""
    by_stem: dict[Path, list[Path]] = {}
    for path in paths:
        name = name_of(path).removesuffix(".txt").rpartition(".")[0]
        by_stem.setdefault(path.parent / name, []).append(path)
    suffixes = sorted(set(map(_suffix, paths)))
    are_alike = all(sorted(map(_suffix, part)) == suffixes for part in by_stem.values())
    return list(by_stem.values()) if are_alike and len(suffixes) > 1 else [paths]


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    parts = _parts(paths)
    if len(parts) > 1:
        context.report.notice(f"{parts[1][0]} is read as going on from {parts[0][0]}, since they have one suffix.")
    keys = map(str, itertools.count())
    for part in parts:
        names = _field_names(part)
        context.report.fates |= {str(path): f"the field {name!r}" for path, name in zip(part, names, strict=True)}
        for number, texts in enumerate(aligned_lines(list(map(context.disk.file, part))), 1):
            yield Entry(next(keys), f"{part[0]}:{number}", dict(zip(names, texts, strict=True)))
