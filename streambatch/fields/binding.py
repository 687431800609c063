"""Checks the fields that a user names, and ties them to what shards hold."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from streambatch.errors import OptionError, choices
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field
from streambatch.fields.infer import is_batch_entry, stored_by_output
from streambatch.fields.subclasses import builtin_class, overrides
from streambatch.formats.listing import Column, Listing

F = TypeVar("F", bound=Field)

# What a Source's field takes from the dataset's: options that mean the same in any field, or only in one of its class.
_OPTIONS_OF_ANY = ("optional", "default", "pad_value", "pad_side", "pad_to", "pad_multiple")
_OPTIONS_OF_ONE_CLASS = ("rate", "channels", "dtype", "bins", "size", "mode")

PROVENANCE = "pieces"  # A field may have its name, as long as that option is off.

_GENERAL_NAMES = ("text", "tokens", "features")  # A field of such a name means the only thing of its kind.


def check_fields(fields: Any) -> None:
    if not isinstance(fields, Mapping) or not fields:
        raise OptionError("fields must be a dict such as {'audio': sb.Audio('flac'), 'text': sb.Text('txt')}.")
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise OptionError(
                f"fields[{name!r}] is {field!r}. Give a field, such as sb.Audio('flac') or sb.Array('x.npy')."
            )
        if isinstance(field, Audio) and overrides(field, "decode"):
            raise OptionError(
                f"fields[{name!r}] has a `decode` of its own, but audio is decoded straight into the batch. Change "
                "the waveform with sb.Transform(function, stage='waveform'), or subclass sb.SequenceField."
            )
        if is_batch_entry(name, fields) and name != PROVENANCE and not field.hidden:
            raise OptionError(f"A field cannot be called {name!r}: batches use that name themselves. Rename it.")


def reading(field: F, stored: str) -> F:
    """A copy of the field that reads `stored`."""
    field = copy.copy(field)
    field.stored = stored
    return field


def with_options_of(shared: Field, own: F) -> F:
    """A Source's `own` field, with the options that only the dataset's `shared` field was given."""
    only_shared = shared._given - own._given
    field = copy.copy(own)
    field.hidden = shared.hidden
    field.partner = shared.partner
    inherited = list(_OPTIONS_OF_ANY)
    if builtin_class(own) is builtin_class(shared):
        inherited += _OPTIONS_OF_ONE_CLASS
        field.inherit(cast(F, shared), only_shared)
    for name in inherited:
        if name in only_shared and name in vars(own):
            setattr(field, name, getattr(shared, name))
    return field


def column_of(field: Field, listing: Listing) -> Column | None:
    """What a field with a stored name reads in one shard."""
    return listing.column(field.stored or "", field.inputs.likeliest)


def bind(name: str, field: F, listings: Sequence[Listing]) -> F | None:
    """The field with its stored name settled, if these shards hold it."""
    named = reading(field, field.stored or name)
    if any(column_of(named, listing) for listing in listings):
        return named
    if field.stored is not None or not (isinstance(field, Audio) or name in _GENERAL_NAMES):
        return None
    # Such as {"features": sb.Fbank()}: the only audio there is.
    kinds = ("array", "lists") if field.inputs.likeliest == "array" else (field.inputs.likeliest,)
    fitting = {own.name for listing in listings for own in stored_by_output(listing).values() if own.kind in kinds}
    return reading(field, fitting.pop()) if len(fitting) == 1 else None


def unknown_field(name: str, field: Field, where: str, listings: Sequence[Listing]) -> OptionError:
    known = [name for listing in listings for name in (*listing.kinds, *listing.nested)]
    known += [f"json:{name}" for listing in listings for name in listing.json_names]
    stored = field.stored or name
    return OptionError(
        f"The field {name!r} asks for {stored!r}, which is not in {where}. {choices(stored, dict.fromkeys(known))}"
    )
