"""A table of any kind, as rows with named cells."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from streambatch.formats.tables import Rows
from streambatch.manifests.report import Report
from streambatch.manifests.tables.cells import names_clip
from streambatch.storage.files import File


@dataclass(frozen=True)
class Table:
    file: File
    rows: Callable[[], Rows]
    separator: str | None = None  # None where cells have types of their own, as in JSON.
    has_names: bool = True  # If not, its columns are called by their numbers.


@dataclass(frozen=True)
class Purpose:
    """What a table is opened for: as a manifest, or as a side, whose rows may name examples by their keys too."""

    report: Report = field(default_factory=Report)
    names_example: Callable[[Any], bool] = names_clip
