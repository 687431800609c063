"""Lists a corpus of any format: finds its reader, and settles its keys and fields."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from streambatch.errors import OptionError, ShardError
from streambatch.formats.splits import no_such_split
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.readers import CorpusReader, detected, reader_called
from streambatch.manifests.schema import SchemaLearner
from streambatch.manifests.spool import Sized, Spool, Standing
from streambatch.storage.progress import Progress

_SHOWN_FOLDERS = 3
_JUDGED_TOGETHER = ("folder", "parallel", "returnn")  # Some of their files would be something else alone.


class _Run(NamedTuple):
    reader: CorpusReader
    paths: Sequence[Path]


def _corpora_below(top: Path, context: Context) -> dict[Path, CorpusReader]:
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


def _parts_of(path: Path, context: Context) -> list[tuple[CorpusReader, Path]]:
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


def _unknown_format(path: Path) -> OptionError:
    return OptionError(
        f"Cannot tell the format of {path}. Name it with --from or sb.Source(..., format=...). For a table with no "
        "header, name its columns with --columns or columns=."
    )


def _runs_of_files(paths: Sequence[Path], context: Context) -> list[_Run]:
    if context.intake.columns:
        return [_Run(reader_called("table"), paths)]
    first = detected(paths, context)
    if first is None:
        raise _unknown_format(paths[0])
    if first.name in _JUDGED_TOGETHER:
        return [_Run(first, paths)]
    by_reader = itertools.groupby(paths, lambda path: detected([path], context) or first)
    return [_Run(reader, list(own)) for reader, own in by_reader]


def _runs_of_folder(path: Path, context: Context) -> list[_Run]:
    reader = detected([path], context, described_only=True)
    parts = [(reader, path)] if reader else _parts_of(path, context)
    runs = [_Run(own, [part]) for own, part in parts if own.name != "lhotse"]
    if together := [part for own, part in parts if own.name == "lhotse"]:  # Its cuts and recordings often lie apart.
        runs.append(_Run(reader_called("lhotse"), together))
    return runs


def _runs(context: Context) -> list[_Run]:
    if context.intake.format:
        return [_Run(reader_called(context.intake.format), context.sources)]
    runs = []
    for are_folders, paths in itertools.groupby(context.sources, context.disk.is_folder):
        if are_folders:
            runs += [run for path in paths for run in _runs_of_folder(path, context)]
        else:
            runs += _runs_of_files(list(paths), context)
    plain = [run for run in runs if run.reader.name == "folder"]
    described = [run for run in runs if run.reader.name != "folder"]
    if plain and described:
        raise OptionError(
            f"{described[0].paths[0]} is read as {described[0].reader.name!r}, and {plain[0].paths[0]} is plain audio "
            "that it may list, so examples could come twice. Give only the first, or each as an sb.Source of its own."
        )
    return described or [_Run(plain[0].reader, context.sources)]  # So that their files are counted together.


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
        learner = SchemaLearner()
        self._spool = Spool(self._learnt(entries, learner), standing)
        if not self._spool.count:
            raise ShardError(
                f"{context.sources[0]} holds no examples, read as {format!r}. Check the path, or name its format "
                f"with --from or format=. {' '.join(self.report.notices)}".rstrip()
            )
        self.schema = learner.schema(context.renames)
        self.schema.notes.rates |= {self.schema.names.get(name, name): rate for name, rate in context.rates.items()}
        self.schema.notes.optional |= {self.schema.names.get(name, name) for name in context.may_be_null}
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
        return Sized(sized.size, Entry(key, where, self.schema.values(values)))

    def _learnt(self, entries: Iterable[Entry], learner: SchemaLearner) -> Iterator[Entry]:
        context = self._context
        for entry in Progress(entries, "Listing", unit=" examples", delay=2, leave=False):
            if context.intake.split and not context.has_split:  # A reader chooses before its first entry.
                raise no_such_split(str(context.sources[0]), context.intake.split)
            yield learner.learn(entry)

    def _report(self) -> None:
        report = self.report
        if self._spool.notice:
            report.notice(self._spool.notice)
        for listed, name in self.schema.names.items():
            if listed != name and self._context.renames.get(name) != listed:
                report.notice(f"{listed!r} is served as {name!r}, since shards cannot keep that name.")
        served = self.schema.served
        has = {
            "audio": bool(self.schema.linked or self.schema.notes.arrays),
            "text": "text" in served or "supervisions" in served,
        }
        for what, why in self._context.why_none.items():
            if not has[what]:
                report.lacks.append(f"{self._context.sources[0]} gives no {what}: {why}")
