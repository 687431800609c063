"""The one writer behind `sb.write` and `convert`: entries go in, and a finished folder of indexed shards comes out."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from streambatch.convert.destination import DONE_SUFFIX, Destination
from streambatch.errors import ExampleError
from streambatch.formats.parquet.writer import write_parquet
from streambatch.formats.tar.writer import write_tar
from streambatch.formats.writing import Keyed, Notes
from streambatch.manifests.entry import Entry

Format = Literal["tar", "parquet"]
Summary = dict[str, Any]  # JSON data that is kept in the finished folder. Its `shards` lists their names.

FORMATS = {"tar": write_tar, "parquet": write_parquet}
SHARD_BYTES = 200 << 20
REPORT = "_skipped.txt"  # The underscore keeps Parquet readers from taking it for data.


class Placed(NamedTuple):
    """An entry, and the part of the corpus that its size puts it in."""

    part: int
    entry: Entry


class Lot(NamedTuple):
    """The entries of one shard."""

    number: int
    entries: Iterable[Entry]


@dataclass
class Written:
    """What went into one shard."""

    name: str
    entries: int = 0
    examples: int = 0
    skipped: list[str] = field(default_factory=list)
    bytes: int = 0


def lots(placed: Iterable[Placed]) -> Iterator[Lot]:
    """One for each part. Entries are not held, so a lot must be used up before the next is asked for."""
    parts = itertools.groupby(placed, key=lambda one: one.part)
    for number, (_, part) in enumerate(parts):
        yield Lot(number, (one.entry for one in part))


def _as_it_is(entry: Entry) -> Sequence[Keyed]:
    return [(entry.key, entry.values)]


@dataclass(frozen=True)
class Writer:
    destination: Destination
    format: Format
    notes: Notes
    examples_of: Callable[[Entry], Sequence[Keyed]] = _as_it_is
    skip_bad: bool = False
    job: str | None = None  # Names the data and the options, if the work can be continued after an interruption.

    def write(self, written: Iterable[Written], summarise: Callable[[list[Written]], Summary]) -> Summary:
        """Claims the folder, draws the results of `write_shard` from the lazy `written`, and marks it finished."""
        with self.destination.claim(self.job) as finished:
            if finished:
                return finished
            shards = list(written)
            self._report([problem for shard in shards for problem in shard.skipped])
            summary = summarise(shards)
            self.destination.finish(self.job, summary)
        return summary

    def write_shard(self, lot: Lot) -> Written:
        """Writes one shard and its index, unless an earlier run of this job did. It may run in another process."""
        name = f"{lot.number:05d}.{self.format}"
        if self.job is None:
            return self._write_shard(name, lot.entries, self.notes)
        marker = f".{name}{DONE_SUFFIX}"
        if done := self.destination.read_json(marker):
            return Written(**done)
        # A job's shard must not depend on which others this process wrote before it.
        written = self._write_shard(name, lot.entries, copy.deepcopy(self.notes))
        self.destination.write_json(marker, asdict(written))
        return written

    def _write_shard(self, name: str, entries: Iterable[Entry], notes: Notes) -> Written:
        written = Written(name)
        examples = self._examples(entries, written)
        write = FORMATS[self.format]
        written.bytes = self.destination.write_shard(name, lambda file: write(file, examples, notes))
        return written

    def _examples(self, entries: Iterable[Entry], written: Written) -> Iterator[Keyed]:
        for entry in entries:
            written.entries += 1
            try:
                examples = self.examples_of(entry)
            except ExampleError as error:
                if not self.skip_bad:
                    raise entry.refusal(error) from None
                written.skipped.append(entry.problem(error))
            else:
                written.examples += len(examples)
                yield from examples

    def _report(self, problems: Sequence[str]) -> None:
        lines = [" ".join(problem.splitlines()) + "\n" for problem in problems]
        if lines:
            self.destination.write(REPORT, "".join(lines).encode())
