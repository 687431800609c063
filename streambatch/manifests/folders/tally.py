"""Counts what becomes of every file of some folders, by suffix, and reports it."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from streambatch.formats.splits import of_split
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Folder
from streambatch.manifests.folders.clips import suffix_of
from streambatch.manifests.folders.shelf import Shelf

_LEFT_OUT = "left out"
_OTHER_SPLIT = "of another split"
_SHOWN_SUFFIXES = 12
_TABLES = (".csv", ".tsv", ".jsonl")


@dataclass
class _Some:
    count: int = 0
    first: str = ""  # An example, for messages.

    def add(self, example: str, count: int = 1) -> None:
        self.first = self.first or example
        self.count += count


def _pattern(suffix: str) -> str:
    return f"*{suffix}" if suffix else "files with no suffix"


class Tally:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._uses: dict[str, str] = {}  # By path, until its folder is counted.
        self._fates: dict[str, dict[str, _Some]] = defaultdict(lambda: defaultdict(_Some))  # By suffix and fate.
        self._tables = _Some()
        self._unused_lines = _Some()
        self._textless = _Some()
        self._clips = 0
        self._layouts = Counter[str]()
        self._tops = [f"{source}/" for source in context.sources if context.disk.is_folder(source)]

    def note_use(self, path: str, fields: Iterable[str]) -> None:
        self._uses.setdefault(path, f"read as {', '.join(map(repr, fields))}")

    def note_clip(self, path: str, field: str, *, has_text: bool) -> None:
        self._uses[path] = f"read as {field!r}"
        self._clips += 1
        if not has_text:
            self._textless.add(path)

    def note_shelf(self, whole: Shelf, chosen: Shelf) -> None:
        for name in set(whole.names) - set(chosen.names):
            self._uses[os.path.join(whole.path, name)] = _OTHER_SPLIT
        if chosen.layout and chosen.names:
            self._layouts[chosen.layout.name] += len(chosen.names)

    def note_unused_lines(self, path: str, count: int) -> None:
        """Transcripts outside the source or its split are also those of other clips."""
        split = self._context.intake.split
        is_inside = count and any(map(path.startswith, self._tops))
        if is_inside and (not split or of_split([path], split)):
            self._unused_lines.add(path, count)

    def count(self, folder: Folder, *, is_of_split: bool, is_top: bool) -> None:
        """Once all clips that its files may belong to have been labelled."""
        for name in folder.files:
            path = os.path.join(folder.path, name)
            fate = self._uses.pop(path, _LEFT_OUT if is_of_split else _OTHER_SPLIT)
            self._fates[suffix_of(name)][fate].add(path)
            if is_top and fate == _LEFT_OUT and suffix_of(name) in _TABLES:
                self._tables.add(path)

    def _report_fates(self) -> None:
        for path, fate in self._uses.items():  # They lie outside the source.
            self._fates[suffix_of(path)][fate].add(path)
        fates = self._context.report.fates
        ranked = sorted(self._fates.items(), key=lambda item: -sum(some.count for some in item[1].values()))
        rest = Counter[str]()
        for rank, (suffix, own) in enumerate(ranked):
            counts = Counter({fate: some.count for fate, some in own.items()})
            if rank < _SHOWN_SUFFIXES:
                fates[_pattern(suffix)] = _counted(counts)
            else:
                rest += counts
        if rest:
            fates["other files"] = _counted(rest)
        for name, count in self._layouts.items():
            fates[f"{count:,} clip(s)"] = f"labelled as in {name}"

    def _report_left_out(self, remedy: str) -> None:
        left = {suffix: own[_LEFT_OUT] for suffix, own in self._fates.items() if _LEFT_OUT in own}
        if not left:
            return
        ranked = sorted(left.items(), key=lambda item: -item[1].count)
        shown = [f"{some.count:,} {_pattern(suffix)} ({some.first})" for suffix, some in ranked[:_SHOWN_SUFFIXES]]
        if rest := sum(some.count for _, some in ranked[_SHOWN_SUFFIXES:]):
            shown.append(f"{rest:,} more")
        self._context.report.notice(
            f"Files that are neither a clip nor its labels are left out: {', '.join(shown)}.{remedy}"
        )

    def report(self, *, lacks_ffmpeg: bool) -> None:
        self._report_fates()
        self._report_left_out(" To look for audio in MP4 and WebM, install streambatch[video]." if lacks_ffmpeg else "")
        notice = self._context.report.notice
        if self._tables.count:
            notice(f"{self._tables.first} is not read. To keep its columns, give that table instead of the folder.")
        if self._unused_lines.count:
            unused = self._unused_lines
            notice(f"{unused.count:,} line(s) of transcripts have no clip and are left out, as in {unused.first}.")
        if 0 < self._textless.count < self._clips:
            textless = self._textless
            notice(
                f"{textless.count:,} of {self._clips:,} clips have no text, such as {textless.first}. They are kept."
            )
        known = f"no transcripts were found where {' or '.join(self._layouts)} has any, and " if self._layouts else ""
        self._context.why_none["text"] = (
            f"{known}no clip has a .txt or .lab of its own name beside it. If a table has the text, give or join that."
        )


def _counted(counts: Counter[str]) -> str:
    return "; ".join(f"{count:,} {fate}" for fate, count in sorted(counts.items(), reverse=True))
