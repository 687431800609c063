"""Lhotse's cuts, recordings with supervisions, and Shar. Only mixed, transformed and padding cuts need Lhotse."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from streambatch.formats.records import json_rows
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.entry import Entry
from streambatch.manifests.lhotse.cuts import Manifest, cut_from, whole_cut
from streambatch.manifests.lhotse.doubles import Doubles
from streambatch.manifests.lhotse.entries import CutValues, Remarks
from streambatch.manifests.lhotse.files import Chosen, is_lhotse, leave_out, of_files, of_folder, series_of, shown
from streambatch.manifests.lhotse.linker import Linker
from streambatch.manifests.lhotse.shar import Filler, SharFolder
from streambatch.manifests.links.base import Broken
from streambatch.manifests.lookup import Lookup

RANK = 30

_CutOf = Callable[[Manifest], Manifest]  # From a row to the cut that it stands for.
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)  # What a malformed manifest raises.


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    return is_lhotse(paths[0], disk)


def _supervised(supervision: Manifest, recording: Manifest) -> Manifest:
    cut = cut_from(recording, supervision["start"], supervision["duration"], supervision.get("channel", 0))
    return {**cut, "supervisions": [{**supervision, "start": 0}]}


class _Reading:
    def __init__(self, context: Context, doubles: Doubles | None) -> None:
        self._context = context
        self._disk = context.disk
        self._doubles = doubles
        self._remarks = Remarks(context)
        self._shars: dict[Path, SharFolder] = {}
        self.sides: set[Path] = set()

    def _rows(self, path: Path, fate: str) -> Iterator[tuple[str, Manifest]]:
        self._remarks.fate(series_of(path), fate)
        return json_rows(self._disk.file(path))

    def _entry(self, where: str, path: Path, row: Manifest, linker: Linker, cut_of: _CutOf) -> Entry:
        try:
            key = str(row["id"])
            cut = cut_of(row)
            values = CutValues(row, cut, linker, self._remarks).all()
        except _DAMAGE as error:
            damaged = Broken(f"it is not a whole Lhotse manifest ({error!r}). Write it again.")
            return Entry(str(row.get("id", where)), where, {"audio": damaged})
        if self._doubles:
            self._doubles.note(cut, linker, series_of(path), where)
        return Entry(key, where, values)

    def _filler(self, path: Path) -> Filler:
        if path.parent not in self._shars:
            self._shars[path.parent] = SharFolder(path.parent, self._disk)
        sides = self._shars[path.parent].sides(path)
        self.sides.update(sides.values())
        for field, side in sides.items():
            self._remarks.fate(series_of(side), f"the cuts' {field!r}")
        return Filler(sides, self._disk)

    def _of_file(self, path: Path, cut_of: _CutOf) -> Iterator[Entry]:
        linker = Linker(path, self._context)
        for where, row in self._rows(path, "an example for each row"):
            yield self._entry(where, path, row, linker, cut_of)

    def _recordings(self, paths: Sequence[Path]) -> Iterator[tuple[str, str, str]]:
        """Each with the number of its file, by which its paths go."""
        for number, path in enumerate(paths):
            for where, recording in self._rows(path, "the supervisions' audio"):
                yield where, str(recording.get("id")), json.dumps([number, recording])

    def _of_supervisions(self, chosen: Chosen) -> Iterator[Entry]:
        linkers = [Linker(path, self._context) for path in chosen.recordings]
        used = set()
        with Lookup(self._recordings(chosen.recordings)) as by_id:
            count = by_id.unused()
            for path in chosen.paths:
                for where, row in self._rows(path, "an example for each row"):
                    wanted = str(row.get("recording_id"))
                    found = by_id.get(wanted)
                    if found is None:
                        lost = Broken(f"its recording {wanted!r} is not in {shown(chosen.recordings)}. Add it.")
                        yield Entry(str(row.get("id", where)), where, {"audio": lost})
                        continue
                    used.add(hash(wanted))
                    number, recording = json.loads(found)
                    yield self._entry(where, path, row, linkers[number], partial(_supervised, recording=recording))
        if unused := count - len(used):
            self._context.report.notice(
                f"{unused:,} recording(s) in {shown(chosen.recordings)} have no supervision, and are left out."
            )

    def entries(self, chosen: Chosen) -> Iterator[Entry]:
        if chosen.kind == "supervisions":
            yield from self._of_supervisions(chosen)
            return
        for path in chosen.paths:
            yield from self._of_file(path, self._filler(path).filled if chosen.kind == "cuts" else whole_cut)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    folders = list(filter(context.disk.is_folder, paths))
    for folder in folders:
        SharFolder(folder, context.disk).refuse_lost_cuts()
    others: list[Path] = []
    found = [chosen for folder in folders for chosen in of_folder(folder, context, others)]
    named = of_files([path for path in paths if not context.disk.is_folder(path)], context)
    context.why_none["audio"] = "its cuts have neither a recording nor features."
    context.why_none["text"] = "it has no supervisions."
    files = [path for chosen in found for path in chosen.paths]
    is_joined = len(set(map(series_of, files))) > 1
    if is_joined:
        context.report.notice(f"{shown(files)} are read as one corpus. To read only some, name them.")
    with Doubles() as doubles:
        reading = _Reading(context, doubles if is_joined else None)
        for chosen in [*found, *named]:
            yield from reading.entries(chosen)
        doubles.refuse_any()
    leave_out([path for path in others if path not in reading.sides], "it holds none of Lhotse's manifests", context)
