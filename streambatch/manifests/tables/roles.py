"""Which columns of a table hold the key, the audio, the text and the speaker."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from streambatch.errors import OptionError
from streambatch.formats.names import AUDIO_NAMES, SPEAKER_NAMES, TABLE_KEYS, TEXT_FILE_NAMES, TEXT_NAMES
from streambatch.formats.tables import plain_name
from streambatch.manifests.context import Context
from streambatch.manifests.roots import AUDIO_FOLDERS, Root
from streambatch.manifests.tables.clips import ClipColumns, Clips, files_of, paths_in
from streambatch.manifests.tables.files import ClipFiles, files_by_id
from streambatch.manifests.tables.profile import Profile

_GENERAL_NAMES = ("path", "file_name", "filename", "file_path", "filepath", "file")  # These may name anything.


@dataclass(frozen=True, kw_only=True)
class Roles:
    """Each role has the columns that hold it. There are several where rows of JSON spell it in several ways."""

    key: Sequence[str]
    text: Sequence[str]
    speaker: Sequence[str]
    lead: Sequence[str]  # The audio or features that every row must have.
    clips: Sequence[Clips]  # The lead's first.
    is_lead_named: bool  # Whether it is known to be *the* audio, and is not merely the first of several.
    text_files: ClipFiles | None  # If the cells of `text` are paths.


class _Choice:
    def __init__(self, table: Path, profile: Profile, context: Context, barred: Collection[str]) -> None:
        self._table = table
        self._profile = profile
        self._context = context
        self._barred = barred

    def named(self, role: str, names: Sequence[str], among: Collection[str]) -> list[str]:
        """The first column with one of these names, and those that stand in for it in other rows."""
        if role in self._barred:
            return []
        found = [column for name in (role, *names) for column in among if plain_name(column) == name]
        found.sort(key=lambda column: not self._profile.columns[column].filled)
        chosen: list[str] = []
        for column in dict.fromkeys(found):
            if not any(self._profile.come_together(column, other) for other in chosen):
                chosen.append(self._profile.preferred(column, role, found))
        return chosen

    def _cells(self, columns: Sequence[str]) -> list[str]:
        return paths_in(cell for column in columns for cell in self._profile.cells_of(column))

    def _files(self, columns: Sequence[str]) -> ClipFiles:
        intake = self._context.intake
        search = bool(intake.root or "audio" in intake.renames or "audio" in intake.columns)
        return files_of(columns, self._profile, self._context, search=search)

    def lead(self, by_content: Sequence[str], key: Sequence[str]) -> tuple[list[str], ClipFiles | None]:
        """By name and content, else by name, else by content, else the keys if clips are called by them."""
        columns = self._profile.columns
        if "audio" in self._barred:
            return [], None
        is_chosen = "audio" in self._context.intake.renames
        if not is_chosen and (named := self.named("audio", AUDIO_NAMES, by_content)):
            return named, self._files(named)
        plain = [
            name for name, column in columns.items() if column.filled and (not column.nested or name in by_content)
        ]
        if named := self.named("audio", AUDIO_NAMES, [name for name in plain if name != "features"]):
            files = self._files(named)
            is_general = plain_name(named[0]) in _GENERAL_NAMES and not is_chosen
            is_other = columns[named[0]].names_texts or (by_content and not is_chosen and not files.are_found)
            if not is_other and (files.are_found or not is_general):
                return named, files
        candidates = [([name], self._files([name])) for name in by_content]
        if candidates:
            return next((found for found in candidates if found[1].are_found), candidates[0])
        by_id = files_by_id(self._table, self._cells(key), self._context) if key else None
        return (list(key), by_id) if by_id else ([], None)

    def with_files(self, columns: Sequence[str], files: ClipFiles) -> dict[str, ClipFiles]:
        """Those whose files are there. The others may only say where a clip came from."""
        places = [files]
        above, folder = os.path.split(files.root.folder)
        if folder in AUDIO_FOLDERS:  # The lead's names are bare, and the root is really the folder above.
            places.append(ClipFiles(Root(above), self._context))
        kept = {}
        for column in columns:
            if found := next((place for place in places if place.holds_any(self._cells([column]))), None):
                kept[column] = found
            else:
                self._context.report.notice(
                    f"In {self._table}, the column {column!r} names audio that is not in {files.root.folder}, so it "
                    "stays text."
                )
        return kept

    def refuse_unfit(self, role: str, chosen: Sequence[str], wanted: str) -> None:
        """A column that the user has named for a role must not be served as something else."""
        if self._context.intake.renames.get(role) and not chosen:
            cell = next(iter(self._profile.cells_of(role)), None)
            raise OptionError(
                f"In {self._table}, {self._context.intake.renames[role]!r} holds values such as {cell!r:.80}, not "
                f"{wanted}. Write a table with one row for each example, and that in a column."
            )

    def text_files(self, text: Sequence[str], files: ClipFiles | None) -> ClipFiles | None:
        if not text or not self._profile.columns[text[0]].names_texts:
            return None
        cells = self._cells(text)
        if files and files.holds_any(cells):
            return ClipFiles(files.root, self._context)
        own = ClipFiles(self._context.root_of(self._table, cells), self._context)
        return own if own.are_found or not self._profile.columns[text[0]].spaced else None


def settle_roles(table: Path, profile: Profile, context: Context, barred: Collection[str]) -> Roles:
    """The user has `barred` some roles from every column."""
    choice = _Choice(table, profile, context, barred)
    flat = [name for name, column in profile.columns.items() if not column.nested]
    key = choice.named("key", TABLE_KEYS, flat)
    by_content = [name for name, column in profile.columns.items() if column.names_clips]
    by_content.sort(key=lambda name: name in key)
    lead, files = choice.lead(by_content, key)
    free = [name for name in flat if name not in lead and name not in by_content]
    text = choice.named("text", [*TEXT_NAMES, *TEXT_FILE_NAMES], free)
    speaker = choice.named("speaker", SPEAKER_NAMES, free)
    choice.refuse_unfit("audio", lead, "a path")
    choice.refuse_unfit("text", text, "a text")
    clips: list[Clips] = []
    if files:
        further = choice.with_files([name for name in by_content if name not in lead and name not in key], files)
        others = [name for name in free if name not in (*key, *text, *speaker)]
        columns = ClipColumns(profile, context, barred, others)
        first = columns.lead(lead[0], files)
        clips = [first, *(columns.further(name, own, first) for name, own in further.items())]
    return Roles(
        key=key,
        text=text,
        speaker=speaker,
        lead=lead,
        clips=clips,
        is_lead_named=len(clips) == 1 or (bool(lead) and plain_name(lead[0]) in (*AUDIO_NAMES, *TABLE_KEYS)),
        text_files=choice.text_files(text, files),
    )
