"""The columns of a table that name audio or arrays."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from streambatch.errors import ExampleError
from streambatch.formats.tables import plain_name
from streambatch.manifests.context import Context
from streambatch.manifests.links.base import Broken, Link
from streambatch.manifests.links.cuts import ALL, Cut, Stacked, measured
from streambatch.manifests.tables.channels import ChannelColumn, settle_channel
from streambatch.manifests.tables.files import Files
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.times import Seen, Times, refuse_unnamed_times, settle_times

SHARD_COLUMN = "shard_id"  # NeMo's.

_NEMO_AUDIO = "audio_filepath"
_CHANNEL_LISTS = ("_filepath", "wav")  # Under names that end so, NeMo and SpeechBrain list a file for each channel.
_SEEN_ROWS = 48


def paths_in(cells: Iterable[Any]) -> list[str]:
    lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
    return [str(path) for paths in lists for path in paths if isinstance(path, str | int)]


@dataclass(frozen=True)
class Clips:
    """How one column's cells become links."""

    column: str
    files: Files
    lists_clips: bool = False  # Whether a list in a cell is of several clips, and not of the channels of one.
    times: Times | None = None
    channel: ChannelColumn | None = None

    def whole(self, cell: Any, cells: Mapping[str, Any]) -> Link:
        if isinstance(cell, str | int):
            return self.files.link(str(cell), cells.get(SHARD_COLUMN))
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
            parts.append(f"cut by {' and '.join(self.times.columns)} in {self.times.unit.name}")
        if self.channel:
            parts.append(f"in the channel that {self.channel.name} names")
        return ", ".join([f"files in {self.files.root.folder}", *parts])


def _seen(clips: Clips, profile: Profile, context: Context) -> list[Seen]:
    """Pairs of rows from all over the table, as far as their audio can be read."""
    step = len(profile.sample) // _SEEN_ROWS + 1
    found = []
    for row in (row for number, row in enumerate(profile.sample) if number // 2 % step == 0):
        if not (cell := row.cells.get(clips.column)):
            continue
        link = clips.whole(cell, row.cells)
        context.disk.watch(link.files)
        try:
            audio = measured(link) if link.kind == "audio" else None
        except ExampleError:
            continue
        if audio:
            found.append(Seen(row, str(cell), audio.length / audio.form.rate, audio.form.rate, audio.form.shape[0]))
    return found


def _own_prefixes(column: str) -> list[str]:
    """`prompt_start` belongs to `prompt`, and also to `prompt_path`."""
    name = plain_name(column)
    return list(dict.fromkeys([f"{name}_", f"{name.rpartition('_')[0] or name}_"]))


def _are_as_long(one: Sequence[Seen], other: Sequence[Seen]) -> bool:
    seconds = {seen.row.where: seen.seconds for seen in one}
    pairs = [(seconds[seen.row.where], seen.seconds) for seen in other if seen.row.where in seconds]
    return bool(pairs) and all(abs(first - second) < 0.01 for first, second in pairs)


def settle_clips(
    columns: Mapping[str, Files],
    profile: Profile,
    context: Context,
    barred: Collection[str],
    others: Collection[str],
) -> list[Clips]:
    """The first of `columns` leads. Its times also cut those others that have none, if their files are as long."""
    settled: list[Clips] = []
    lead_evidence = None
    for column, files in columns.items():
        has_lists = profile.columns[column].clip_lists > 0
        clips = Clips(column, files, lists_clips=has_lists and not plain_name(column).endswith(_CHANNEL_LISTS))
        evidence = cache(partial(_seen, clips, profile, context))
        lead_evidence = lead_evidence or evidence
        if clips.lists_clips:
            settled.append(clips)
            continue
        is_lead = not settled
        is_nemo = plain_name(column) == _NEMO_AUDIO
        times = None
        notice = ""
        for prefix in [*_own_prefixes(column), *([""] if is_lead else [])]:
            if not times and not notice:
                times, notice = settle_times(profile, evidence, prefix, barred, is_nemo=is_nemo and not prefix)
        if notice:
            context.report.notice(f"In {profile.sample[0].where.rpartition(':')[0]}, {notice}")
        if is_lead and not times and not notice and "start" not in barred:
            refuse_unnamed_times(profile, evidence, others)
        if not is_lead and not times and settled[0].times and _are_as_long(lead_evidence(), evidence()):
            times = settled[0].times
        channel = settle_channel(profile, evidence) if is_lead and "channel" not in barred else None
        settled.append(replace(clips, times=times, channel=channel))
    return settled
