"""Chooses fields for shards when the user names none."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from streambatch.errors import OptionError
from streambatch.fields.array import Array
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.supervisions import Supervisions
from streambatch.fields.values import Bytes, Text, Value
from streambatch.fields.visual import Image, Video
from streambatch.formats.kinds import SMALL_KINDS, Kind, output_name
from streambatch.formats.listing import Listing

RESERVED = ("keys", "starts", "whole_lengths", "chunk_layout", "repeated", "pieces", "rows", "cu_seqlens")

_SEQUENCE_KINDS: tuple[Kind, ...] = ("audio", "array", "lists", "video")
_BY_KIND: dict[Kind, Callable[..., Field]] = {
    "audio": Audio,
    "array": Array,
    "lists": Array,
    "text": Text,
    "image": Image,
    "video": Video,
    "bytes": Bytes,
}


class StoredName(NamedTuple):
    name: str
    kind: Kind


def is_batch_entry(name: str, fields: Mapping[str, Field]) -> bool:
    """Whether a batch with these fields uses the name itself."""
    owner = name.removesuffix("_lens")
    return name in RESERVED or (owner != name and isinstance(fields.get(owner), SequenceField))


def sequence_names(batch: Mapping[str, Any]) -> list[str]:
    """The fields that have lengths, the lead first."""
    names = [name for name in batch if f"{name}_lens" in batch]
    if not names:
        raise OptionError(f"This needs a sequence field, but the batch has only {list(batch)}.")
    return names


def small_names(listings: Sequence[Listing]) -> list[str]:
    """The names of the text and metadata in these shards."""
    names: list[str] = []
    for listing in listings:
        kinds = {**listing.kinds, **listing.nested}
        # A struct may hold payload, and its other members are listed by themselves.
        structs = {name.rpartition(".")[0] for name in listing.nested}
        names += [name for name, kind in kinds.items() if kind in SMALL_KINDS and name not in structs]
        outside_json = replace(listing, json_names={})
        names += [name for name in listing.json_names if not outside_json.column(name)]
    return names


def _with_other_suffixes(output: str, own: StoredName, other: StoredName | None) -> StoredName:
    """`x.wav` here and `x.flac` there are both read as `x`."""
    is_other_suffix = other is not None and other.kind == own.kind and other.name != own.name
    return StoredName(output, own.kind) if is_other_suffix else own


def _members_by_output(listing: Listing, kinds: Mapping[str, Kind]) -> dict[str, StoredName]:
    """Members with one output name are one field (wav here, flac there), unless an example has several of them."""
    held = Counter[tuple[str, Kind]]()
    for name, kind in kinds.items():
        held[output_name(name), kind] += listing.counts[name]
    kinds_of_output = Counter(output for output, _ in held)
    found: dict[str, StoredName] = {}
    for name, kind in kinds.items():
        output = output_name(name)
        if held[output, kind] > len(listing) or kinds_of_output[output] > 1:
            found[name] = StoredName(name, kind)
        else:
            own = StoredName(name if "." in name else output, kind)
            found[output] = _with_other_suffixes(output, own, found.get(output))
    if listing.ours and "json" in found:
        del found["json"]
        found |= {name: StoredName(name, kind) for name, kind in listing.json_names.items()}
    return found


def stored_by_output(listing: Listing) -> dict[str, StoredName]:
    """All that a shard holds, by the names that a batch would give it."""
    kinds = dict(listing.kinds)
    for name in kinds:
        if f"{name}.sampling_rate" in listing.nested:
            kinds[name] = "audio"
    if listing.is_table:
        return {name: StoredName(name, kind) for name, kind in kinds.items() if name != listing.key_column}
    return _members_by_output(listing, kinds)


def infer_fields(listings: Sequence[Listing]) -> dict[str, Field]:
    found: dict[str, StoredName] = {}
    for listing in reversed(listings):
        for output, own in stored_by_output(listing).items():
            found[output] = _with_other_suffixes(output, own, found.get(output))
    counts = Counter(own.kind for own in found.values())
    has_one_sequence = sum(counts[kind] for kind in _SEQUENCE_KINDS) == 1
    fields: dict[str, Field] = {}
    for name, (stored, kind) in found.items():
        make = _BY_KIND.get(kind, Value)
        if name == "supervisions" and kind in Supervisions.inputs.kinds:
            make = Supervisions
        is_the_audio = kind == "audio" and counts["audio"] == 1
        if is_the_audio and "audio" not in found and name != stored:
            name = "audio"
        if name in RESERVED or (name.endswith("_lens") and name.removesuffix("_lens") in found):
            name = f"{name}_"
        # An example may lack any field but its only sequence, or in Parquet a null list.
        is_needed = is_the_audio or (kind in ("array", "video") and has_one_sequence)
        may_lack = any(name in listing.optional for listing in listings)
        fields[name] = make(stored, optional=may_lack or not is_needed)
    return fields
