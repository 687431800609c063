"""Lists a corpus of any format: finds its reader, and settles its keys and fields."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from streambatch.errors import OptionError, ShardError
from streambatch.formats.splits import no_such_split
from streambatch.manifests.columns import Columns
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.readers import Reader, detected, reader_called
from streambatch.manifests.spool import Sized, Spool, Standing
from streambatch.storage.progress import Progress

_SHOWN_FOLDERS = 3


def _corpora_below(top: Path, context: Context) -> dict[Path, Reader]:
    """The folders that describe themselves, as `data/train` and `data/test` do."""
    found = {}
    others = []
    for folder in context.disk.walk(str(top)):
        path = Path(folder.path)
        reader = detected([path], context, described_only=True) if folder.files else None
        if reader:
            found[path] = reader
            folder.folders.clear()
        elif folder.files and path != top:
            others.append(os.path.relpath(path, top))
    if found and others:
        shown = ", ".join(others[:_SHOWN_FOLDERS])
        context.report.notice(
            f"In {top}, only what the manifests list is read. {len(others):,} folder(s) have none, such as {shown}."
        )
    return found


def _parts_of(path: Path, context: Context) -> list[tuple[Reader, Path]]:
    """What a folder that does not describe itself stands for."""
    below = _corpora_below(path, context)
    if not below:
        return [(reader_called("folder"), path)]
    firsts = {_first_manifest(folder, context): folder for folder in below}
    return [(below[firsts[first]], firsts[first]) for first in context.one_split(list(firsts))]


def _first_manifest(folder: Path, context: Context) -> Path:
    """What stands for the folder when a split is chosen, and in the message that asks for one."""
    named = context.disk.named_in(folder, r"metadata\..*|wav\.scp")
    return named[0] if named else folder / "*"


def _runs(context: Context) -> list[tuple[Reader, Sequence[Path]]]:
    """Each reader with its paths."""
    paths = context.sources
    if context.intake.columns and not context.disk.is_folder(paths[0]) and not context.intake.format:
        return [(reader_called("table"), paths)]
    if context.intake.format not in (None, "folder") or not context.disk.is_folder(paths[0]):
        reader = reader_called(context.intake.format) if context.intake.format else detected(paths, context)
        if reader is None:
            raise OptionError(
                f"Cannot tell the format of {paths[0]}. Name it with --from or sb.Source(..., format=...). For a "
                "table with no header, name its columns with --columns or columns=."
            )
        return [(reader, paths)]
    runs: list[tuple[Reader, Sequence[Path]]] = []
    for path in paths:
        reader = reader_called("folder") if context.intake.format else detected([path], context, described_only=True)
        if reader is None and not context.disk.is_folder(path):
            raise OptionError(f"Cannot tell the format of {path}. Give it as a Source of its own.")
        parts = [(reader, path)] if reader else _parts_of(path, context)
        together = [part for own, part in parts if own.name == "lhotse"]  # Its cuts and recordings often lie apart.
        runs += [(own, [part]) for own, part in parts if own.name != "lhotse"]
        if together:
            runs.append((reader_called("lhotse"), together))
    if all(own.name == "folder" for own, _ in runs):  # So that their files are counted together.
        return [(reader_called("folder"), paths)]
    return runs


def find_entries(context: Context) -> tuple[str, Iterator[Entry]]:
    """The name of the sources' format, and their entries."""
    runs = _runs(context)
    names = dict.fromkeys(reader.name for reader, _ in runs)
    if context.intake.columns and "table" not in names:
        raise OptionError(f"Only a table has columns to name, but {context.sources[0]} is {' and '.join(names)}.")
    return " and ".join(names), (entry for reader, paths in runs for entry in reader.read(paths, context))


class Listed:
    """All of a corpus's entries, with keys that differ and values of settled names and types."""

    def __init__(
        self,
        context: Context,
        format: str,
        entries: Iterable[Entry],
        standing: Callable[[Entry], Standing] | None = None,
    ) -> None:
        self.format = format
        self.report = context.report
        self._context = context
        columns = Columns()
        self._spool = Spool(self._learnt(entries, columns), standing)
        if not self._spool.count:
            raise ShardError(
                f"{context.sources[0]} holds no examples, read as {format!r}. Check the path, or name its format "
                f"with --from or format=. {' '.join(self.report.notices)}".rstrip()
            )
        self.settled = columns.settled(context.renames)
        self.settled.notes.rates |= {self.settled.names.get(name, name): rate for name, rate in context.rates.items()}
        self.settled.notes.optional |= {self.settled.names.get(name, name) for name in context.may_be_null}
        self._report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.__exit__()

    def __len__(self) -> int:
        return self._spool.count

    def __iter__(self) -> Iterator[Sized]:
        return map(self._settled, self._spool)

    def sample(self, count: int) -> list[Sized]:
        """Some entries from all over the corpus."""
        return list(map(self._settled, self._spool.sample(count)))

    def _settled(self, sized: Sized) -> Sized:
        key, where, values, _ = sized.entry
        return Sized(sized.size, Entry(key, where, self.settled.values(values)))

    def _learnt(self, entries: Iterable[Entry], columns: Columns) -> Iterator[Entry]:
        context = self._context
        for entry in Progress(entries, "Listing", unit=" examples", delay=2, leave=False):
            if context.intake.split and not context.has_split:  # A reader chooses before its first entry.
                raise no_such_split(str(context.sources[0]), context.intake.split)
            columns.learn(entry)
            yield entry

    def _report(self) -> None:
        report = self.report
        if self._spool.notice:
            report.notice(self._spool.notice)
        for listed, name in self.settled.names.items():
            if listed != name and self._context.renames.get(name) != listed:
                report.notice(f"{listed!r} is served as {name!r}, since shards cannot keep that name.")
        served = self.settled.served
        has = {
            "audio": bool(self.settled.linked or self.settled.notes.arrays),
            "text": "text" in served or "supervisions" in served,
        }
        for what, why in self._context.why_none.items():
            if not has[what]:
                report.lacks.append(f"{self._context.sources[0]} gives no {what}: {why}")
