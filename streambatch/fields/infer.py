"""Chooses fields for a shard when the user names none, and binds named ones to what is stored."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streambatch.errors import OptionError, choices
from streambatch.fields.array import Array
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.supervisions import Supervisions
from streambatch.fields.values import Bytes, Text, Value
from streambatch.fields.visual import Image, Video
from streambatch.formats.part import Part
from streambatch.formats.shard import SMALL_KINDS, output_name, resolve

RESERVED = ("keys", "starts", "repeated", "pieces", "rows", "cu_seqlens")

_BY_KIND: dict[str, Callable[..., Field]] = {
    "audio": Audio, "array": Array, "lists": Array, "text": Text, "image": Image, "video": Video, "bytes": Bytes
}  # fmt: skip


def stored_names(bases: Sequence[Part]) -> list[str]:
    """Every name that a field could ask these shards for."""
    names = [name for base in bases for name in (*base.meta["stored"], *base.meta.get("nested", ()))]
    return list(dict.fromkeys([*names, *(f"json:{name}" for base in bases for name in base.meta.get("json", ()))]))


def small_names(bases: Sequence[Part]) -> list[str]:
    """The names of the text and metadata in these shards."""
    names: list[str] = []
    for base in bases:
        kinds = {**base.meta["stored"], **base.meta.get("nested", {})}
        # A struct may hold payload, and its other members are listed by themselves.
        structs = {name.rpartition(".")[0] for name in base.meta.get("nested", ())}
        names += [name for name, kind in kinds.items() if kind in SMALL_KINDS and name not in structs]
        names += [name for name in base.meta.get("json", ()) if not resolve(name, (), {**base.meta, "json": ()})]
    return names


def _inferred(base: Part) -> dict[str, tuple[str, str]]:
    """Stored name and kind, by output name."""
    about = base.meta
    kinds = {
        name: "audio" if f"{name}.sampling_rate" in about.get("nested", ()) else kind
        for name, kind in about["stored"].items()
    }
    if about["format"] == "parquet":
        return {name: (name, kind) for name, kind in kinds.items() if name != about["key"]}
    # Members with one output name are one field (wav here, flac there), unless an example has several of them.
    held = Counter[tuple[str, str]]()
    for name, kind in kinds.items():
        held[output_name(name), kind] += about["counts"][name]
    found = {}
    for name, kind in kinds.items():
        short = output_name(name)
        clash = held[short, kind] > len(base["key"]) or sum(other == short for other, _ in held) > 1
        found[name if clash else short] = (name if clash or "." in name else short, kind)
    if about["ours"] and found.pop("json", None):
        found |= {name: (name, kind) for name, kind in about["json"].items()}
    return found


def infer_fields(bases: Sequence[Part]) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    found = {name: entry for base in reversed(bases) for name, entry in _inferred(base).items()}
    several = sum(kind == "audio" for _, kind in found.values()) > 1
    for name, (stored, kind) in found.items():
        make = Supervisions if name == "supervisions" and kind in Supervisions.reads else _BY_KIND.get(kind, Value)
        if kind == "audio" and not several and "audio" not in found and name != stored:
            name = "audio"
        taken = name in RESERVED or (name.endswith("_lens") and name[:-5] in found)
        # An example may lack any field but its only sequence, or in Parquet a null list.
        alone = sum(other in ("audio", "array", "lists", "video") for _, other in found.values()) == 1
        needed = kind in ("audio", "array", "video") and (alone or (kind == "audio" and not several))
        fields[f"{name}_" if taken else name] = make(stored, optional=not needed)
    return fields


def is_batch_entry(name: str, fields: Mapping[str, Field]) -> bool:
    """Whether a batch with these fields uses the name itself."""
    return name in RESERVED or (name.endswith("_lens") and isinstance(fields.get(name[:-5]), SequenceField))


def sequence_names(batch: Mapping[str, Any]) -> list[str]:
    """The fields that have lengths, the lead first."""
    names = [name for name in batch if f"{name}_lens" in batch]
    if not names:
        raise OptionError(f"This needs a sequence field, but the batch has only {list(batch)}.")
    return names


def check_fields(fields: Any) -> None:
    if not isinstance(fields, Mapping) or not fields:
        raise OptionError("fields must be a dict such as {'audio': sb.Audio('flac'), 'text': sb.Text('txt')}.")
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise OptionError(
                f"fields[{name!r}] is {field!r}. Give a field, such as sb.Audio('flac') or sb.Array('x.npy')."
            )
        if isinstance(field, Audio) and field.overrides("decode"):
            raise OptionError(
                f"fields[{name!r}] has a `decode` of its own, but audio is decoded straight into the batch. Change "
                "the waveform with sb.Transform(function, stage='waveform'), or subclass sb.SequenceField."
            )
        if is_batch_entry(name, fields):
            raise OptionError(f"A field cannot be called {name!r}: batches use that name themselves. Rename it.")


def bind(name: str, field: Field, bases: Sequence[Part]) -> Field | None:
    """The field with its stored name settled, if these shards hold it."""
    stored = field.stored or name
    if any(resolve(stored, field.reads, base.meta) for base in bases):
        return field.renamed(stored)
    if field.stored is None and field.reads:  # Such as {"features": sb.Fbank()}: the only audio there is.
        kinds = ("array", "lists") if field.reads[0] == "array" else field.reads[:1]
        fitting = {found for base in bases for found, kind in _inferred(base).values() if kind in kinds}
        if len(fitting) == 1 and (isinstance(field, Audio) or name in ("text", "tokens", "features")):
            return field.renamed(fitting.pop())
    return None


def unknown_field(name: str, field: Field, where: str, bases: Sequence[Part]) -> OptionError:
    stored = field.stored or name
    return OptionError(
        f"The field {name!r} asks for {stored!r}, which is not in {where}. {choices(stored, stored_names(bases))}"
    )
