"""Makes the rows of a table into entries, once its roles are settled."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from streambatch.errors import ShardError
from streambatch.formats.textfiles import whole_text
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import Broken, Link
from streambatch.manifests.links.cuts import ALL, Cut
from streambatch.manifests.paths import name_of, stem, without_suffix
from streambatch.manifests.tables.cells import file_in, file_kind
from streambatch.manifests.tables.clips import Clips, paths_in
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.roles import Roles
from streambatch.manifests.tables.table import Table

_SKIP = "_skipme"  # NeMo leaves out the rows in which this is true, or gives a reason.
_LONGEST_SUFFIX = len(".flac")
_FALSE = ("", "0", "false", "none", "null")


def _first(cells: Mapping[str, Any], columns: Sequence[str]) -> Any:
    for column in columns:
        if column in cells:
            return cells[column]
    return None


def _mark(link: Link | None) -> str:
    """What tells a part of a recording from its others in a key: samples or milliseconds."""
    if not isinstance(link, Cut):
        return ""
    span = link.span
    channel = f"-{link.channels[0]}" if isinstance(link.channels, tuple) else ""
    if span == ALL:
        return channel
    scale = 1 if span.in_samples else 1000
    times = [span.start] if span.stop is None else [span.start, span.stop]
    return "".join(f"-{round(time * scale):08d}" for time in times) + channel


class Entries:
    def __init__(self, path: Path, profile: Profile, roles: Roles, context: Context) -> None:
        self._path = path
        self._profile = profile
        self._roles = roles
        self._context = context
        self._prefix = stem(name_of(path))
        self._lead_field = self._lead_name() if roles.clips else ""
        fields = {self._lead_field, *(role for role in ("text", "speaker") if getattr(roles, role))}
        used = {*roles.key, *roles.lead, *roles.text, *roles.speaker, *(clips.column for clips in roles.clips)}
        # A column that is called like a field, but did not get that role, must not be lost under it.
        self._plain = {name: f"{name}_" if name in fields else name for name in profile.columns if name not in used}
        self._report()

    def _lead_name(self) -> str:
        lead = self._roles.clips[0]
        if not self._roles.is_lead_named or lead.lists_clips:
            return lead.column
        paths = paths_in(self._profile.cells_of(lead.column))
        is_array = bool(paths) and lead.whole(paths[0], self._profile.sample[0].cells).kind == "array"
        return "features" if is_array else "audio"

    def _report(self) -> None:
        roles = self._roles
        report = self._context.report
        fates = {name: f"the field {field!r}" for name, field in self._plain.items()}
        nulls = [name for name in self._plain if self._profile.columns[name].is_null]
        fates |= dict.fromkeys(nulls, "left out, as it is null in every row")
        fates |= dict.fromkeys(roles.key, "the key")
        for field, columns in (("text", roles.text), ("speaker", roles.speaker), (self._lead_field, roles.lead)):
            fates |= dict.fromkeys(columns, f"the field {field!r}")
            report.aliases |= {column: field for column in columns if column != field and column not in roles.key}
        for clips in roles.clips:
            field = self._lead_field if clips is roles.clips[0] else clips.column
            fields = f"the fields '{field}_0', '{field}_1' and so on" if clips.lists_clips else f"the field {field!r}"
            key = "the key, and " if clips.column in roles.key else ""
            fates[clips.column] = f"{key}{fields}: {clips.fate}"
        if roles.text_files:
            fates[roles.text[0]] += f": files in {roles.text_files.root.folder}"
        report.fates |= {f"column {name!r}": fates[name] for name in self._profile.columns}
        self._profile.tell_spoilers(self._plain, report)
        columns = ", ".join(map(repr, self._profile.columns))
        self._context.why_none |= {
            "audio": f"none of its columns {columns} names audio files that were found. If one holds their names, "
            "give it as --field audio=COLUMN, and their folder as --root.",
            "text": f"none of its columns {columns} is known as text. If one is, give it as --field text=COLUMN.",
        }

    def _text(self, where: str, cell: Any) -> str | None:
        files = self._roles.text_files
        if cell is None or files is None or cell == "":
            return None if cell is None else str(cell)
        path = files.root.path(file_in(str(cell)))
        if not self._context.disk.is_file(path):
            raise ShardError(f"{where}: its transcript {path} does not exist. Restore it, or remove the row.")
        return whole_text(self._context.disk.file(path))

    def _links(self, clips: Clips, field: str, cell: Any, typed: Mapping[str, Any]) -> dict[str, Link]:
        if cell is None or cell in ("", []):
            return {}
        if not clips.lists_clips:
            return {field: clips.link(cell, typed)}
        listed = cell if isinstance(cell, list) else [cell]
        return {f"{field}_{number}": clips.link(own, typed) for number, own in enumerate(listed)}

    def _payload(self, cells: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Link]:
        if not self._roles.clips:
            return {}
        lead, *further = self._roles.clips
        links = self._links(lead, self._lead_field, _first(cells, self._roles.lead), typed)
        if not links and self._roles.is_lead_named and not lead.lists_clips:
            why = f"its {lead.column} is empty, unlike in other rows. Fill it in."
            links[self._lead_field] = Broken(why, "array" if self._lead_field == "features" else "audio")
        for clips in further:
            links |= self._links(clips, clips.column, cells.get(clips.column), typed)
        return links

    def _entry(self, number: int, where: str, cells: dict[str, Any]) -> Entry:
        roles = self._roles
        typed = self._profile.typed(cells)
        values: dict[str, Any] = self._payload(cells, typed)
        for column, name in self._plain.items():
            values[name] = typed.get(column)
        if roles.text:
            values["text"] = self._text(where, _first(cells, roles.text))
        if roles.speaker:
            speaker = _first(cells, roles.speaker)
            values["speaker"] = None if speaker is None else str(speaker)
        key = _first(cells, roles.key)
        if key is not None and key != "":
            return Entry(str(key), where, values)
        key, longer_key = self._made_up_keys(number, cells, values.get(self._lead_field))
        return Entry(key, where, values, longer_key)

    def _made_up_keys(self, number: int, cells: Mapping[str, Any], lead: Link | None) -> tuple[str, str]:
        """A short and a longer one. They go by the row's clip and its times, or with no clip by its number."""
        paths = paths_in([_first(cells, self._roles.lead)])
        path = file_in(paths[0]) if paths else ""
        if not path:
            key = f"{self._prefix}-{number}"
            return key, f"{self._path.parent.name}/{key}"
        if file_kind(path) or "." in path[-_LONGEST_SUFFIX:]:
            path = without_suffix(path)
        times = self._roles.clips[0].times
        has_start = times is None or (times.start is not None and cells.get(times.start.name) not in (None, ""))
        mark = _mark(lead) if has_start else ""
        name = path.replace("\\", "/").rpartition("/")[2]
        return name + mark, path + mark

    def of(self, table: Table) -> Iterator[Entry]:
        skipped = 0
        for number, (where, cells) in enumerate(table.rows()):
            if cells.get(_SKIP) and str(cells[_SKIP]).lower() not in _FALSE:
                skipped += 1
            else:
                yield self._entry(number, where, cells)
        if skipped:
            self._context.report.notice(f"In {self._path}, {skipped:,} row(s) are left out, as their {_SKIP} says.")
