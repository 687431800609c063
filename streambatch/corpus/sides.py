"""What is joined to a source, and what its columns are called."""

from collections.abc import Mapping
from functools import cached_property

from streambatch.corpus.shards import StoredShards
from streambatch.errors import OptionError
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.binding import reading
from streambatch.fields.infer import infer_fields
from streambatch.fields.supervisions import Supervisions
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Value
from streambatch.formats.kinds import output_name


def _plain_name(stored: str) -> str:
    """What a side file calls the shards' `txt` or `json:text`."""
    return output_name(stored).removeprefix("json:")


class Side:
    """With a `name`, its lead goes by that name, and each other column by `<name>_<column>`."""

    def __init__(
        self, name: str | None, shards: StoredShards, key: str | None, *, is_text: bool, is_timed: bool
    ) -> None:
        """`is_text` holds for side files, and `is_timed` for those whose one column has segments."""
        self.name = name
        self.shards = shards
        self.key = key
        self._is_text = is_text
        self._is_timed = is_timed

    def _lead(self, fields: Mapping[str, Field]) -> str | None:
        if self.name in fields:
            return self.name
        sequences = {name: field for name, field in fields.items() if isinstance(field, SequenceField)}
        candidates = list(sequences or (name for name in fields if name != self.key))
        if len(candidates) == 1:
            return candidates[0]
        if not sequences:
            return None
        index = self.shards.index(0, list(sequences.values()))
        return max(sequences, key=lambda name: int(index.refs[sequences[name]].length.sum()))

    @cached_property
    def fields(self) -> dict[str, Field]:
        """All that it holds, by the names that it is joined under."""
        fields = infer_fields(self.shards.listings)
        if self._is_timed:
            fields = {name: Supervisions(field.stored) for name, field in fields.items()}
        if self.name is None:
            return fields
        lead = self._lead(fields)
        return {self.name if name == lead else f"{self.name}_{name}": field for name, field in fields.items()}

    def bind(self, name: str, wanted: Field, in_main: Field | None) -> Field | None:
        """The field, if this side holds it by name. `in_main` is what the shards themselves hold for it."""
        stored = wanted.stored or name
        replaced = _plain_name(in_main.stored or name) if in_main else None
        if self.name is None:
            if in_main and wanted.inputs.likeliest == "audio" and self._is_text:
                return None  # A column of that name holds only the paths.
            found = self.shards.bind(name, reading(wanted, stored))
            if not found and replaced and isinstance(wanted, Value | Tokens):
                found = self.shards.bind(name, reading(wanted, replaced))
            return found
        for joined in (stored, replaced):
            if joined in self.fields:
                return reading(wanted, self.fields[joined].stored or "")
        if name not in self.fields:
            return None
        if found := self.shards.bind(name, wanted):
            return found
        raise OptionError(
            f"The field {name!r} has the name of what is joined from {self.shards.name}, which has no {stored!r}. "
            "Leave out the stored name, or rename the field."
        )
