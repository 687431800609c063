"""Gives every input of a derived field a name, and makes a hidden field of each that the batch lacks."""

import copy
import graphlib
import itertools
from collections.abc import Collection, Iterator, Mapping

from streambatch.errors import OptionError
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.binding import reading
from streambatch.fields.derived import Derived
from streambatch.fields.values import Value
from streambatch.formats.kinds import output_name

KEY = "key"


class Named(Value):
    """An input that is only a name. It is read as what the shards hold under it."""


def lens_owner(name: str, fields: Mapping[str, Field]) -> str | None:
    """The sequence whose `<name>_lens` this is."""
    owner = name.removesuffix("_lens")
    return owner if owner != name and isinstance(fields.get(owner), SequenceField) else None


def _hidden(field: Field) -> Field:
    field = copy.copy(field)
    field.hidden = True
    return field


def _free_name(field: Field, taken: Collection[str]) -> str:
    """What `length=` and transforms call it."""
    wish = output_name(field.stored) if field.stored else type(field).__name__.lower()
    if field.partner is not None:
        wish = f"partner_{wish}"
    names = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _names_taken(field: Field) -> Iterator[str]:
    """The inputs that are given by name, at any depth. No field object may come to have such a name."""
    for own in field.takes if isinstance(field, Derived) else ():
        yield from [own] if isinstance(own, str) else _names_taken(own)


class _Expansion:
    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = dict(fields)
        self._names = {id(field): name for name, field in fields.items()}  # Of the objects that the user gave.
        self._asked = {KEY, *(name for field in fields.values() for name in _names_taken(field))}
        for name, field in fields.items():
            self._name_objects(name, field)
        for field in list(self.fields.values()):
            for name in field.takes if isinstance(field, Derived) else ():
                if name != KEY and name not in self.fields and not lens_owner(name, self.fields):
                    self.fields[name] = _hidden(Named())

    def _name(self, given: str | Field) -> str:
        if isinstance(given, str):
            return given
        if id(given) not in self._names:
            name = _free_name(given, {*self.fields, *self._asked})
            self._names[id(given)] = name
            self.fields[name] = _hidden(given)
            self._name_objects(name, self.fields[name])
        return self._names[id(given)]

    def _name_objects(self, name: str, field: Field) -> None:
        if not isinstance(field, Derived):
            return
        named = field.with_names(list(map(self._name, field.takes)), field.like and self._name(field.like))
        self.fields[name] = named
        for other, companion in named.companions(name).items():
            self.fields.setdefault(other, _hidden(companion) if field.hidden else companion)


def with_inputs(fields: Mapping[str, Field]) -> dict[str, Field]:
    """The same fields with their inputs as names, and then the hidden ones. Doing it twice changes nothing."""
    return hidden_last(_Expansion(fields).fields)


def hidden_last(fields: Mapping[str, Field]) -> dict[str, Field]:
    return dict(sorted(fields.items(), key=lambda item: item[1].hidden))


def as_stored(name: str, field: Field, inferred: Mapping[str, Field]) -> Field:
    """A `Named` input as the field that would be inferred for it, if that is more than a plain value."""
    found = inferred.get(field.stored or name)
    if found is None or type(found) is Value:
        found = Value()
    return _hidden(reading(found, field.stored or name))


def _needs(field: Derived, fields: Mapping[str, Field]) -> Iterator[str]:
    for name in [*field.takes, field.like]:
        if name is not None:
            yield lens_owner(name, fields) or name


def derived_in_order(fields: Mapping[str, Field]) -> dict[str, Derived]:
    """Each comes after those that it is made from."""
    derived = {name: field for name, field in fields.items() if isinstance(field, Derived)}
    graph = {name: list(_needs(field, fields)) for name, field in derived.items()}
    try:
        return {name: derived[name] for name in graphlib.TopologicalSorter(graph).static_order() if name in derived}
    except graphlib.CycleError as error:
        name = error.args[1][0]
        raise OptionError(
            f"{name!r} is derived from itself. For the stored value of that name, give a field as the input, such as "
            f"sb.Audio({name!r}) or sb.Text({name!r})."
        ) from None


def laid_out(fields: Mapping[str, Field]) -> dict[str, Field]:
    """With each `like` field shaped as its model is."""
    shaped = dict(fields)
    for name, field in derived_in_order(fields).items():
        if field.like is None:
            continue
        model = shaped.get(field.like)
        if not isinstance(model, SequenceField):
            raise OptionError(f"{name!r} is like {field.like!r}, which is no sequence among the fields or its inputs.")
        shaped[name] = field.shaped_like(model)
    return shaped


def origins(name: str, fields: Mapping[str, Field]) -> list[str]:
    """All that a derived field's values depend on, through other derived fields too."""
    field = fields.get(name)
    if not isinstance(field, Derived):
        return []
    found = (own for taken in field.takes for own in [taken, *origins(taken, fields)])
    return list(dict.fromkeys(found))


def is_foreign(field: Field) -> bool:
    """Whether it is read from another corpus."""
    return field.partner is not None and bool(field.partner.is_foreign)
