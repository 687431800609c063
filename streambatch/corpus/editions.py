"""The cache's listings of manifests. Each is an edition: a folder whose parts never change."""

import itertools
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from streambatch.corpus.cache import cached_name
from streambatch.corpus.inquiries import save_inquiries, still_hold
from streambatch.corpus.parts import FAULTS_SUFFIX, Part
from streambatch.formats.kinds import Kind
from streambatch.formats.parquet.writer import write_parquet
from streambatch.formats.writing import Keyed
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import Link
from streambatch.manifests.links.saving import save_link
from streambatch.manifests.options import Intake
from streambatch.manifests.reading import Listed, find_entries
from streambatch.manifests.report import Report
from streambatch.manifests.schema import WHERE
from streambatch.storage.files import LocalFile
from streambatch.storage.settings import Storage, replacing

_READING_VERSION = 2  # Raise it when a reader gives something else for the same files.

# No block spans two parts, so other sizes would give other plans, and break saved states.
_LINKED_ROWS = 1024
_PLAIN_ROWS = 32_768

_WATCHED_EXAMPLES = 256  # Whose files are looked at on every start. Those of the others are as they are read.
_KEPT_EDITIONS = 4  # A job that is running goes on with its own, until so many newer ones have been made.
_ABOUT = "about.json"  # It is written last.
_INQUIRIES = "inquiries"


@dataclass(frozen=True)
class Edition:
    folder: Path
    format: str
    parts: Sequence[Part]
    report: Report

    @staticmethod
    def load(folder: Path) -> "Edition":
        """Raises OSError or ValueError if it is unfinished or damaged."""
        about = json.loads((folder / _ABOUT).read_bytes())
        linked: dict[str, Kind] = about["linked"]
        files = (LocalFile.at(_part_path(folder, number)) for number in range(about["parts"]))
        parts = [Part(file, about["name"], linked) for file in files]
        return Edition(folder, about["format"], parts, Report(**about["report"]))


def _part_path(folder: Path, number: int) -> str:
    return f"{folder}/{number:05d}.parquet"


def _saved(entry: Entry) -> Keyed:
    values = {name: save_link(value) if isinstance(value, Link) else value for name, value in entry.values.items()}
    return entry.key, {**values, WHERE: entry.where}


def _in_parts(entries: Iterable[Entry], rows: int) -> Iterator[list[Entry]]:
    rest = iter(entries)
    while part := list(itertools.islice(rest, rows)):
        yield part


def _write_parts(folder: Path, listed: Listed) -> int:
    schema = listed.schema
    notes = replace(schema.notes, types={**schema.notes.types, **dict.fromkeys(schema.linked, "str")})
    rows = _LINKED_ROWS if schema.linked else _PLAIN_ROWS
    count = 0
    for part in _in_parts((entry for _, entry in listed), rows):
        with replacing(Path(_part_path(folder, count))) as out:
            write_parquet(out, map(_saved, part), notes)
        count += 1
    return count


def _write(folder: Path, sources: Sequence[Path], intake: Intake) -> None:
    context = Context(sources, intake)
    with Listed(context, *find_entries(context)) as listed:
        for _, entry in listed.sample(_WATCHED_EXAMPLES):
            links = (value for value in entry.values.values() if isinstance(value, Link))
            context.disk.watch(path for link in links for path in link.files)
        folder.mkdir()
        about: dict[str, Any] = {
            "name": str(sources[0]) if len(sources) == 1 else f"{sources[0]} and {len(sources) - 1} more",
            "format": listed.format,
            "parts": _write_parts(folder, listed),
            "linked": listed.schema.linked,
            "report": asdict(listed.report),
        }
    save_inquiries(folder / _INQUIRIES, context.disk.answers)
    with replacing(folder / _ABOUT) as out:
        out.write(json.dumps(about).encode())


class Editions:
    """Those of one corpus, read in one way."""

    def __init__(self, sources: Sequence[Path], intake: Intake, storage: Storage) -> None:
        self._sources = sources
        self._intake = intake
        self._storage = storage
        # Forgetting a corpus must reach every way of reading it.
        self._corpus = storage.folder / "manifests" / cached_name(list(map(str, sources)))
        self._way = cached_name([_READING_VERSION, intake])

    def _folders(self) -> list[Path]:
        """The newest first."""
        return sorted(self._corpus.glob(f"{self._way}-*"), reverse=True)

    def current(self) -> Edition | None:
        """The newest whose files are still as they were."""
        for folder in self._folders():
            try:
                faults = [folder / name for name in os.listdir(folder) if name.endswith(FAULTS_SUFFIX)]
                if all(map(still_hold, [folder / _INQUIRIES, *faults])):
                    return Edition.load(folder)
            except (OSError, ValueError):
                continue
        return None

    def listed(self) -> Edition:
        """A current edition. One process on a machine makes it, and the others wait."""
        with self._storage.lock("manifest", self._corpus.name):
            if edition := self.current():
                return edition
            self._storage.path(f"manifests/{self._corpus.name}", "")
            for old in self._folders()[_KEPT_EDITIONS - 1 :]:
                shutil.rmtree(old, ignore_errors=True)
            folder = self._corpus / f"{self._way}-{time.time_ns():020d}"
            _write(folder, self._sources, self._intake)
            return Edition.load(folder)

    def forget(self) -> None:
        """Jobs that run keep their parts."""
        for inquiries in self._corpus.glob(f"*/{_INQUIRIES}"):
            inquiries.unlink(missing_ok=True)
