"""The zips of RETURNN's OggZipDataset, and plain zips of clips or arrays."""

import ast
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.kinds import suffix_kind
from streambatch.formats.small import parse_text
from streambatch.formats.textfiles import raw_lines
from streambatch.manifests.archives import zip_members
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import FIELD_OF_KIND, Broken
from streambatch.manifests.links.zipped import Zipped
from streambatch.manifests.paths import stem, without_suffix

INDEX_SUFFIX = ".txt.gz"

_Members = Mapping[str, Zipped]

_FATES = {"file": "the field 'audio'", "seq_name": "the key"}
_NO_LITERAL = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


class _Index(NamedTuple):
    place: str  # For messages.
    name: str  # Which the folder of the clips has too.
    text: str


def index_beside(archive: Path) -> Path:
    return archive.with_name(archive.stem + INDEX_SUFFIX)


def _literals(text: str) -> Any:
    """literal_eval runs nothing. Its syntax tree is a hundred times the text, so it gets a line at a time if it can."""
    first, *inner, last = text.strip().split("\n") if "\n" in text.strip() else ("", "")
    rows = [line.strip().removesuffix(",") for line in inner]
    if (first.strip(), last.strip()) == ("[", "]") and all(row.startswith("{") and row.endswith("}") for row in rows):
        return [ast.literal_eval(row) for row in rows]
    return ast.literal_eval(text.strip())


def _rows(index: _Index) -> list[dict[str, Any]]:
    try:
        rows = json.loads(json.dumps(_literals(index.text)))  # So that tuples are lists, and sets are refused.
    except _NO_LITERAL as error:
        raise ShardError(f"{index.place} is no plain Python list ({error}). Write it again.") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ShardError(f"{index.place} is no list of dicts. Write it again.")
    return rows


def _own_index(path: Path, members: _Members) -> _Index | None:
    """It is named after the zip, unless that was renamed."""
    names = [name for name in members if "/" not in name and name.endswith(".txt")]
    for name in sorted(names, key=lambda name: without_suffix(name) != path.stem):
        data = members[name].contents()
        if data.lstrip().startswith(b"[") and data.lstrip(b"[ \t\r\n").startswith((b"{", b"]")):
            return _Index(f"{path}: {name}", without_suffix(name), parse_text(data))
    return None


def _index(path: Path, members: _Members, given: Path | None, context: Context) -> _Index | None:
    """As in RETURNN, a separate index replaces the zip's own only if it is given."""
    beside = index_beside(path)
    own = None if given else _own_index(path, members)
    if not given and not context.disk.is_file(beside):
        return own
    if own:
        context.report.notice(f"{beside} is not read, as the zip has its own index. To use it, give both files.")
        return own
    file = context.disk.file(given or beside)
    return _Index(file.name, path.stem, "".join(raw_lines(file)))


def _folder_of_clips(index: _Index, rows: list[dict[str, Any]], members: _Members) -> str:
    """With a slash. It is one for the whole zip, and may be none."""
    tops = {name.partition("/")[0] for name in members if "/" in name}
    folders = [f"{index.name}/", "", *(f"{top}/" for top in tops if len(tops) == 1)]
    holders = (folder for folder in folders if any(f"{folder}{row.get('file')}" in members for row in rows))
    return next(holders, folders[0])


def _listed_entries(path: Path, members: _Members, index: _Index, context: Context) -> Iterator[Entry]:
    rows = _rows(index)
    folder = _folder_of_clips(index, rows, members)
    columns = dict.fromkeys(name for row in rows for name in row)
    renamed = {} if "speaker" in columns else {"speaker_name": "speaker"}
    context.report.fates |= {name: _FATES.get(name) or f"the field {renamed.get(name, name)!r}" for name in columns}
    context.why_none["audio"] = "its index names no 'file'."
    context.why_none["text"] = "its index has no 'text'."
    for number, row in enumerate(rows):
        values: dict[str, Any] = {}
        if "file" in row:
            member = f"{folder}{row['file']}"
            values["audio"] = members.get(member) or Broken(f"{path} has no member {member!r}. Write it again.")
        values |= {renamed.get(name, name): value for name, value in row.items() if name not in ("file", "seq_name")}
        key = row.get("seq_name") or row.get("file") or number
        yield Entry(str(key), f"{index.place}: entry {number + 1}", values)


def _unlisted_entries(path: Path, members: _Members, context: Context) -> Iterator[Entry]:
    """A plain zip of clips or arrays, as fairseq makes."""
    shown = [name for name in sorted(members) if not stem(name).startswith(".")]
    names = [name for name in shown if suffix_kind(name) in FIELD_OF_KIND]
    if len(names) < len(shown):
        other = next(name for name in shown if suffix_kind(name) not in FIELD_OF_KIND)
        context.report.notice(
            f"{len(shown) - len(names):,} member(s) of {path} are left out, such as {other}, as they are no clips or "
            "arrays. To read those too, unpack it."
        )
    context.why_none["text"] = "it has no index as RETURNN writes one."
    folders = dict.fromkeys(path / os.path.dirname(name) for name in names)
    chosen = set(context.one_split(list(folders)))
    for name in names:
        if path / os.path.dirname(name) in chosen:
            field = FIELD_OF_KIND[members[name].kind]
            context.report.fates[f"*{os.path.splitext(name)[1]}"] = f"the field {field!r}"
            yield Entry(stem(name), f"{path}: {name}", {field: members[name]}, longer_key=without_suffix(name))


def zip_entries(path: Path, given_index: Path | None, context: Context) -> Iterator[Entry]:
    try:
        members = zip_members(context.disk.file(path))
        index = _index(path, members, given_index, context)
    except (zipfile.BadZipFile, ExampleError, ValueError) as error:
        raise ShardError(f"{path} is damaged ({error}). Copy it again.") from error
    if index is None:
        return _unlisted_entries(path, members, context)
    return _listed_entries(path, members, index, context)
