"""The columns of a table that name audio or arrays."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from streambatch.errors import ExampleError
from streambatch.formats.tables import plain_name
from streambatch.manifests.context import Context
from streambatch.manifests.links.base import Broken, Link
from streambatch.manifests.links.cuts import ALL, Cut, Stacked, measured
from streambatch.manifests.tables.channels import ChannelColumn, settle_channel
from streambatch.manifests.tables.files import ClipFiles, find_files
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.stretches import Evidence, Seen
from streambatch.manifests.tables.times import Times
from streambatch.manifests.tables.timing import Timing, refuse_unnamed_times, settle_times

_SHARD_COLUMN = "shard_id"  # NeMo's.
_NEMO_AUDIO = "audio_filepath"
_CHANNEL_LISTS = ("_filepath", "wav")  # Under names that end so, NeMo and SpeechBrain list a file for each channel.
_SEEN_ROWS = 48


def paths_in(cells: Iterable[Any]) -> list[str]:
    lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
    return [str(path) for paths in lists for path in paths if isinstance(path, str | int)]


def files_of(columns: Sequence[str], profile: Profile, context: Context, *, search: bool = False) -> ClipFiles:
    """Where the clips that some columns name lie."""
    cells = paths_in(cell for column in columns for cell in profile.cells_of(column))
    shards = profile.cells_of(_SHARD_COLUMN) if _SHARD_COLUMN in profile.columns else []
    return find_files(Path(profile.name), cells, shards, context, search=search)


@dataclass(frozen=True)
class Clips:
    """How one column's cells become links."""

    column: str
    files: ClipFiles
    lists_clips: bool = False  # Whether a list in a cell is of several clips, and not of the channels of one.
    times: Times | None = None
    channel: ChannelColumn | None = None

    def whole(self, cell: Any, cells: Mapping[str, Any]) -> Link:
        if isinstance(cell, str | int):
            return self.files.link(str(cell), cells.get(_SHARD_COLUMN))
        if not isinstance(cell, list) or len(paths_in(cell)) < len(cell):
            return Broken(f"its {self.column} is {cell!r:.80}, which is no path. Correct it.")
        parts = tuple(self.whole(path, cells) for path in cell)
        return parts[0] if len(parts) == 1 else Stacked(parts)

    def link(self, cell: Any, cells: Mapping[str, Any]) -> Link:
        """`cells` is the whole row, with its numbers as numbers."""
        whole = self.whole(cell, cells)
        try:
            span = self.times.span(cells) if self.times else None
        except ExampleError as error:
            return Broken(str(error))
        picked = self.channel.picked(cells) if self.channel else None
        if whole.kind != "audio" or isinstance(whole, Broken) or (span is None and picked is None):
            return whole
        return Cut(whole, span or ALL, picked)

    @property
    def fate(self) -> str:
        parts = []
        if self.times:
            columns = (f"{column.name} in {column.unit.name}" for column in self.times.columns)
            parts.append(f"cut by {' and '.join(columns)}")
        if self.channel:
            parts.append(f"in the channel that {self.channel.name} names")
        return ", ".join([f"files in {self.files.root.folder}", *parts])


def _seen(clips: Clips, profile: Profile, context: Context) -> list[Seen]:
    """Rows from all over the table, as far as their audio can be read."""
    found = []
    for row in profile.sample[:: len(profile.sample) // _SEEN_ROWS + 1]:
        if not (cell := row.cells.get(clips.column)):
            continue
        link = clips.whole(cell, row.cells)
        context.disk.watch(link.files)
        try:
            audio = measured(link) if link.kind == "audio" else None
        except ExampleError:
            continue
        if audio:
            found.append(Seen(row, audio.length / audio.form.rate, audio.form.rate, audio.form.shape[0]))
    return found


def _own_prefixes(column: str) -> list[str]:
    """`prompt_start` belongs to `prompt`, and also to `prompt_path`."""
    name = plain_name(column)
    return list(dict.fromkeys([f"{name}_", f"{name.rpartition('_')[0] or name}_"]))


def _are_as_long(one: Sequence[Seen], other: Sequence[Seen]) -> bool:
    seconds = {seen.row.where: seen.seconds for seen in one}
    pairs = [(seconds[seen.row.where], seen.seconds) for seen in other if seen.row.where in seconds]
    return bool(pairs) and all(abs(first - second) < 0.01 for first, second in pairs)


class ClipColumns:
    """Settles how the columns of one table are read. The user has `barred` some roles, and `others` have none."""

    def __init__(self, profile: Profile, context: Context, barred: Collection[str], others: Sequence[str]) -> None:
        self._profile = profile
        self._context = context
        self._barred = barred
        self._others = others
        self._seen: dict[str, list[Seen]] = {}

    def _whole(self, column: str, files: ClipFiles) -> Clips:
        has_lists = self._profile.columns[column].clip_lists > 0
        return Clips(column, files, lists_clips=has_lists and not plain_name(column).endswith(_CHANNEL_LISTS))

    def _evidence(self, clips: Clips) -> Evidence:
        def seen() -> list[Seen]:
            if clips.column not in self._seen:
                self._seen[clips.column] = _seen(clips, self._profile, self._context)
            return self._seen[clips.column]

        return seen

    def _timing(self, clips: Clips, prefixes: Sequence[str]) -> Timing | None:
        evidence = self._evidence(clips)
        for prefix in prefixes:
            is_nemo = plain_name(clips.column) == _NEMO_AUDIO and not prefix
            if timing := settle_times(self._profile, evidence, prefix, self._barred, self._others, is_nemo=is_nemo):
                return timing
        return None

    def _cut(self, clips: Clips, timing: Timing) -> Clips:
        if not timing.are_of_source:
            return replace(clips, times=timing.times)
        names = " and ".join(map(repr, timing.times.names))
        self._context.report.notice(
            f"In {self._profile.name}, each clip is as long as {names} say, so it is read whole and they are only "
            "columns."
        )
        return clips

    def lead(self, column: str, files: ClipFiles) -> Clips:
        clips = self._whole(column, files)
        if clips.lists_clips:
            return clips
        evidence = self._evidence(clips)
        if timing := self._timing(clips, [*_own_prefixes(column), ""]):
            clips = self._cut(clips, timing)
        elif "start" not in self._barred:
            refuse_unnamed_times(column, self._profile, evidence, self._others)
        if "channel" in self._barred:
            return clips
        return replace(clips, channel=settle_channel(self._profile, evidence))

    def further(self, column: str, files: ClipFiles, lead: Clips) -> Clips:
        """With no times of its own it is cut by the lead's, if its files are as long."""
        clips = self._whole(column, files)
        if clips.lists_clips:
            return clips
        if timing := self._timing(clips, _own_prefixes(column)):
            return self._cut(clips, timing)
        if lead.times and _are_as_long(self._evidence(lead)(), self._evidence(clips)()):
            return replace(clips, times=lead.times)
        return clips
