"""fairseq's wav2vec lists: a folder on line 1, then paths, with targets in `.wrd`, `.ltr`, `.phn` and `.km` files."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from streambatch.errors import ShardError
from streambatch.formats.textfiles import lines, raw_lines
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.entry import Entry
from streambatch.manifests.lined import labels_beside
from streambatch.manifests.links.base import FIELD_OF_KIND, link_kind
from streambatch.manifests.links.stored import Stored
from streambatch.manifests.paths import name_of, stem, without_suffix
from streambatch.manifests.roots import Root
from streambatch.storage.files import File

RANK = 40

_LISTS = r".*\.tsv(\.gz)?"
_ROW = re.compile(r"(?P<path>[^\t]+\.\w+)(?::(?P<offset>\d+):(?P<size>\d+))?\s+\d+")
_TRIED_LISTS = 16  # A folder may hold a table for each clip.


def _is_list(path: Path, disk: Disk) -> bool:
    try:
        start = [line.strip() for line in itertools.islice(raw_lines(disk.file(path)), 2)]
    except ShardError:  # The reader of tables says what is wrong.
        return False
    if len(start) < 2:
        return False
    folder, row = start
    return "\t" not in folder and row.count("\t") == 1 and _ROW.fullmatch(row) is not None


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    if disk.is_folder(paths[0]):
        return any(_is_list(path, disk) for path in disk.named_in(paths[0], _LISTS)[:_TRIED_LISTS])
    return name_of(paths[0]).endswith(".tsv") and _is_list(paths[0], disk)


def _rows(file: File) -> Iterator[tuple[str, re.Match[str]]]:
    has_folder = bool(next(raw_lines(file), "").strip())
    for where, line in itertools.islice(lines(file), int(has_folder), None):
        row = _ROW.fullmatch(line)
        if not row:
            raise ShardError(
                f"{where}: expected a path, a tab and a number of samples, but found {line!r:.80}. Correct it."
            )
        yield where, row


def _root(path: Path, file: File, context: Context) -> Root:
    """Line 1 often names a folder of another machine. Then a given root stands for it, or for one of its parents."""
    folder = next(raw_lines(file), "").strip().replace("\\", "/")
    folders = [folder]
    if context.intake.root:
        parts = PurePosixPath(folder.lstrip("/")).parts
        folders = [*("/".join(parts[start:]) for start in range(len(parts) + 1)), folder]
    for inner in folders:
        root = context.root_of(path, (os.path.join(inner, row["path"].strip()) for _, row in _rows(file)))
        if root.is_found:
            return Root(os.path.join(root.folder, inner))
    if context.intake.root and os.path.isabs(folder):
        return Root(context.intake.root, is_found=False)
    return Root(os.path.join(root.folder, folder), is_found=False)


def _entries(path: Path, context: Context) -> Iterator[Entry]:
    file = context.disk.file(path)
    count = sum(1 for _ in _rows(file))
    root = _root(path, file, context)
    context.report.fates[path.name] = f"the field 'audio', from {root.folder}. Lengths are taken from the files"
    context.why_none["text"] = f"there is no .wrd or .ltr file beside {path.name}."
    labels = labels_beside(path, count, ["audio"], context)
    for (where, row), values in zip(_rows(file), labels, strict=True):
        name = row["path"].strip()
        if row["offset"]:  # A range of a zip.
            audio = Stored(root.path(name), int(row["offset"]), int(row["size"]))
            mark = f"-{row['offset']}"
        else:
            audio = Stored(root.path(name), holds=link_kind(name))
            mark = ""
        if "letters" in values and "text" not in values:
            values["text"] = values["letters"].replace(" ", "").replace("|", " ").strip()
        yield Entry(stem(name) + mark, where, {FIELD_OF_KIND[audio.kind]: audio, **values}, without_suffix(name) + mark)


def _lists_in(folder: Path, context: Context) -> list[Path]:
    tables = context.disk.named_in(folder, _LISTS)
    lists = [path for path in tables if _is_list(path, context.disk)]
    if others := [path for path in tables if path not in lists]:
        context.report.notice(
            f"{len(others):,} table(s) such as {others[0]} are left out, as they are no fairseq lists."
        )
    return context.one_split(lists)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    for source in paths:
        for path in _lists_in(source, context) if context.disk.is_folder(source) else [source]:
            yield from _entries(path, context)
