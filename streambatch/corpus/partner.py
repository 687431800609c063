"""A second example for each row, as the user describes it."""

import copy
import pickle
from collections.abc import Sequence
from typing import Any, Self, TypeVar

from streambatch.corpus.source import Source, Where
from streambatch.errors import OptionError
from streambatch.fields.base import Field
from streambatch.fields.derived import Derived
from streambatch.storage.files import Locations

F = TypeVar("F", bound=Field)


def _columns(option: str, names: str | Sequence[str] | None) -> list[str]:
    if names is None:
        return []
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, Sequence) or not all(isinstance(name, str) for name in listed):
        raise OptionError(f"{option}= names columns, such as 'speaker', but is {names!r:.60}.")
    return list(listed)


class Partner:
    """Draws one other example for each row, anew in each epoch. It is the row's own only if its group has no other.

    Args:
        shards: The corpus that it comes from. By default, the kept examples of the row's own source. If these are
            the dataset's own shards, `different="key"` keeps a row from getting itself.
        same: Columns in which it agrees with the row. With "key" it is a second view of the row's example.
        different: Columns in which it does not agree with the row, taken together.
        where: A mask over the examples that it comes from, or a function from their index table to one.
    """

    def __init__(
        self,
        shards: Locations | Source | None = None,
        *,
        same: str | Sequence[str] | None = None,
        different: str | Sequence[str] | None = None,
        where: Where | None = None,
    ) -> None:
        self.shards = shards
        self.is_foreign = shards is not None
        self.same = _columns("same", same)
        self.different = _columns("different", different)
        self.where = where
        self.is_whole = True

    def field(self, field: F) -> F:
        """That field of the partner. All fields of one Partner come from the same example."""
        if not isinstance(field, Field) or isinstance(field, Derived) or field.partner is not None:
            raise OptionError(
                f"A partner has stored fields, such as sb.Audio(), and not {field!r}. To compute something from it, "
                "give those to sb.Derived as inputs."
            )
        own = copy.copy(field)
        own.partner = self
        return own

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A `where` is often a lambda. It has been applied by the time that a worker is spawned."""
        try:
            pickle.dumps(vars(self))
        except (pickle.PicklingError, AttributeError, TypeError):
            return {**vars(self), "shards": None, "where": None, "is_whole": False}
        return vars(self)

    def __repr__(self) -> str:
        options = [f"{name}={value}" for name, value in (("same", self.same), ("different", self.different)) if value]
        return f"Partner({', '.join(options)})"
