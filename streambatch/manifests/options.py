"""What a user says about how to read a corpus."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from streambatch.errors import OptionError, one_of
from streambatch.storage.files import Location

CorpusFormat = Literal["fairseq", "folder", "kaldi", "lhotse", "parallel", "returnn", "shards", "table"]
Columns = Sequence[str] | Mapping[str, str | None]


@dataclass(frozen=True, kw_only=True)
class Intake:
    format: str | None = None  # None detects it.
    root: str | None = None  # Where relative paths start.
    split: str | None = None
    columns: tuple[str, ...] = ()  # The names of a table's columns, in order.
    renames: Mapping[str, str | None] = field(default_factory=dict)  # By new name. None means that no column has it.
    allow_commands: bool = False

    def __post_init__(self) -> None:
        names: dict[str, str] = {}
        for name, column in self.renames.items():
            if column is not None and names.setdefault(column, name) != name:
                raise OptionError(f"{column!r} cannot be both {names[column]!r} and {name!r}. Give it one name.")

    @staticmethod
    def of(
        format: str | None = None,
        root: Location | None = None,
        split: str | None = None,
        columns: Columns | None = None,
    ) -> "Intake":
        """From the options of a Source."""
        if format is not None:
            one_of("format", format, get_args(CorpusFormat))
        if split is not None and (not isinstance(split, str) or not split):
            raise OptionError(f"split must be a name such as 'train', not {split!r}.")
        renames = dict(columns) if isinstance(columns, Mapping) else {}
        names = () if isinstance(columns, Mapping) else _checked_names(columns)
        folder = None if root is None else os.path.abspath(os.path.expanduser(root))
        return Intake(format=format, root=folder, split=split, columns=names, renames=renames)


def _checked_names(columns: Sequence[str] | None) -> tuple[str, ...]:
    names = tuple(columns or ())
    if isinstance(columns, str) or not all(isinstance(name, str) and name for name in names):
        raise OptionError(f"columns must be a list of names such as ['audio', 'text'], not {columns!r}.")
    if len(set(names)) < len(names):
        raise OptionError(f"columns has a name twice: {list(names)}. Give each column its own.")
    return names
