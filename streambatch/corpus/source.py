"""A source as the user describes it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import IO, NamedTuple, Union

import numpy as np

from streambatch.errors import OptionError, one_of, positive
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field
from streambatch.fields.binding import check_fields, reading, with_options_of
from streambatch.fields.derived import Derived
from streambatch.fields.infer import is_batch_entry
from streambatch.fields.inputs import is_foreign, with_inputs
from streambatch.fields.values import Value
from streambatch.formats.member_names import DOTS, Dots
from streambatch.manifests.options import Columns, CorpusFormat, Intake
from streambatch.plan.mix.weights import Weight, checked_weight
from streambatch.storage.files import Location, Locations

Stream = Iterable[Mapping[str, object]] | Callable[[], Iterable[Mapping[str, object]]] | IO[bytes]
Where = Callable[[Mapping[str, np.ndarray]], np.ndarray] | np.ndarray | Sequence[bool]
Joinable = Union[Locations, "Source"]
Join = Joinable | Mapping[str, Joinable] | Sequence[Joinable | Mapping[str, Joinable]]


class JoinEntry(NamedTuple):
    name: str | None
    files: object


def join_entries(join: object) -> Iterator[JoinEntry]:
    """`join` is a side, a dict of sides, or a list of those."""
    if isinstance(join, Mapping):
        yield from (JoinEntry(name, files) for name, files in join.items())
    elif isinstance(join, list | tuple):
        for inner in join:
            yield from join_entries(inner) if isinstance(inner, Mapping) else [JoinEntry(None, inner)]
    elif join is not None:
        yield JoinEntry(None, join)


@dataclass(frozen=True)
class Source:
    """One corpus or a group of them, and how to read it. Its `where`, `join`, `transforms` and field options add to
    the dataset's, for it alone.

    Args:
        shards: Shards, a manifest or a folder: a path, glob, brace pattern or URL, or several of those. On its own,
            also a stream. A list of Sources is a group, whose other options hold for all members.
        weight: Its share of the mix, which may be 0, or a function from the epoch to that. With no weights, each
            corpus comes once in an epoch.
        temperature: For a group whose members have no weights: they share it as size ** (1 / temperature).
        transforms: They run on its examples before the dataset's of the same stage.
        name: What plans and messages call it. By default, its first shard.
        fields: For a field of the dataset, this corpus's stored name, or a whole field.
        tags: Constants that each of its examples carries, as entries of the batch.
        where: A mask over its examples, or a function from the index table to one.
        join: Side files, shards, other corpora or Sources of them, matched by key. A dict names them.
        key: The column that holds the keys, in this corpus or in what is joined to it.
        dots: Where the inner dots of tar member names belong: to the "field", as in WebDataset, or to the "key".
        columns: The names of a table's columns, in order. Or a dict that gives some columns new names, as
            `{"text": "raw_text"}` does. Names decide roles, and `{"start": None}` gives a role to no column.
        split: Reads only the folders or files that are named for it.
        format: What the files are. By default it is detected.
        root: Where its relative paths start. By default, the dataset's.
    """

    shards: Locations | Stream | Sequence[Joinable]
    weight: Weight | None = None
    _: KW_ONLY
    temperature: float | None = None
    transforms: Sequence[Callable[..., object]] | None = None
    name: str | None = None
    fields: Mapping[str, str | Field] = field(default_factory=dict)
    tags: Mapping[str, object] = field(default_factory=dict)
    where: Where | None = None
    join: Join | None = None
    key: str | None = None
    dots: Dots = "auto"
    columns: Columns | None = None
    split: str | None = None
    format: CorpusFormat | None = None
    root: Location | None = None

    def __post_init__(self) -> None:
        if self.weight is not None and not callable(self.weight):
            checked_weight("weight", self.weight)
        if self.temperature is not None:
            positive("temperature", self.temperature)
            if not isinstance(self.shards, list | tuple):
                raise OptionError("A temperature shares out a group. Give it a list: sb.Source([a, b], temperature=2).")
        one_of("dots", self.dots, DOTS)
        Intake.of(self.format, self.root, self.split, self.columns)


def under_dataset(source: Source, join: Join | None, key: str | None) -> Source:
    """With the dataset's `join` before its own, and the dataset's `key` unless it has one."""
    entries = [*join_entries(join), *join_entries(source.join)]
    joins = [files if name is None else {name: files} for name, files in entries]
    return replace(source, join=joins or None, key=source.key or key)  # type: ignore[arg-type]


def untagged(source: Source, fields: Mapping[str, Field]) -> dict[str, Field]:
    """A tag stands in for a text or value of its name, and for nothing else."""
    for name in source.tags:
        if is_batch_entry(name, fields) or not isinstance(fields.get(name), Value | None):
            raise OptionError(f"The tag {name!r} would replace the batch's own {name!r}. Rename the tag.")
    return {name: own for name, own in fields.items() if name not in source.tags}


def _mapped_model(field: Field, shared: Mapping[str, Field], source: Source) -> str | None:
    """For an input or a field of a partner: the batch's field that reads the same, if this source maps that one."""
    if is_foreign(field) or isinstance(field, Derived) or not (field.hidden or field.partner is not None):
        return None
    for name, model in shared.items():
        if name not in source.fields or isinstance(source.fields[name], Derived) or model.partner is not None:
            continue
        is_the_audio = isinstance(field, Audio) and isinstance(model, Audio) and field.stored is None
        if field.stored == (model.stored or name) or (is_the_audio and model.stored is None):
            return name
    return None


def wanted_fields(source: Source, shared: Mapping[str, Field] | None) -> dict[str, Field] | None:
    """The dataset's `shared` fields as this corpus has them. None if they are to be inferred."""
    expanded = with_inputs(shared or {})
    fields = dict(expanded)
    for name, own in source.fields.items():
        if isinstance(own, str) and name not in fields:
            raise OptionError(f"A Source renames {name!r}, which is not among the dataset's fields {list(fields)}.")
        if isinstance(own, str):
            fields[name] = reading(fields[name], own)
        elif isinstance(own, Field) and name in fields:
            fields[name] = with_options_of(fields[name], own)
        else:
            fields[name] = own
    for name, own in expanded.items():
        if name not in source.fields and (model := _mapped_model(own, shared or {}, source)):
            fields[name] = reading(own, fields[model].stored or model)
    if fields or shared is not None:
        check_fields(fields)
    return untagged(source, with_inputs(fields)) or None
