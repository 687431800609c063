"""Gives the paths that JSON nests in objects and lists a column of their own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from streambatch.formats.tables import Rows
from streambatch.manifests.tables.cells import holds_clips, names_clips
from streambatch.manifests.tables.table import Table
from streambatch.manifests.tables.times import names_time

_PATH_NAMES = ("path", "file", "files", "audio_filepath")  # Under these, an object has the clip that it stands for.

_Columns = Iterator[tuple[str, Any]]


def _own_clip(nest: Any) -> str | None:
    return next((name for name in _PATH_NAMES if names_clips(nest.get(name))), None) if type(nest) is dict else None


def _inner_cells(name: str, nest: dict[str, Any]) -> _Columns:
    own = _own_clip(nest)
    return ((name if inner == own else f"{name}_{inner}", value) for inner, value in nest.items())


def _clips_in(name: str, value: Any) -> _Columns:
    """Each with the times beside it, which cut it."""
    if names_clips(value):
        yield name, value
    elif isinstance(value, list) and holds_clips(value):
        for number, item in enumerate(value):
            yield from _clips_in(f"{name}_{number}", item)
    elif isinstance(value, dict) and holds_clips(value):
        for column, cell in _inner_cells(name, value):
            if names_time(column.removeprefix(f"{name}_")):
                yield column, cell
            else:
                yield from _clips_in(column, cell)


def _columns(name: str, value: Any) -> _Columns:
    """{"file": "a.wav", "start": 0} under `wav` becomes `wav` and `wav_start`. Any other nest stays as well."""
    if _own_clip(value):
        yield from _inner_cells(name, value)
        return
    yield name, value
    if isinstance(value, list | dict) and not names_clips(value):
        yield from _clips_in(name, value)


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in row.items():
        for column, cell in _columns(name, value):
            while column != name and (column in row or column in flat):
                column += "_"
            flat[column] = cell
    return flat


def _flat_rows(rows: Callable[[], Rows]) -> Rows:
    for where, row in rows():
        types = set(map(type, row.values()))
        yield where, _flat(row) if dict in types or list in types else row


def flattened(table: Table) -> Table:
    return table if table.separator else replace(table, rows=partial(_flat_rows, table.rows))
