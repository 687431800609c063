"""Takes groups of sources apart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streambatch.arrays import Mask
from streambatch.corpus.selection import mask_of
from streambatch.corpus.source import Source, Where, under_dataset
from streambatch.errors import OptionError
from streambatch.plan.mix.weights import WeightTree

_INHERITED = ("columns", "split", "format", "root")


@dataclass(frozen=True)
class _Both:
    one: Where
    other: Where

    def __call__(self, table: Mapping[str, np.ndarray]) -> Mask:
        return mask_of(self.one, table) & mask_of(self.other, table)


def as_source(shards: Any) -> Source:
    return shards if isinstance(shards, Source) else Source(shards)


def is_group(source: Source) -> bool:
    if not isinstance(source.shards, list | tuple):
        return False
    return source.temperature is not None or any(isinstance(part, Source) for part in source.shards)


def _listed(transforms: Any) -> list[Any]:
    return [transforms] if callable(transforms) else list(transforms or ())


def _in_group(member: Source, group: Source) -> Source:
    where = group.where if member.where is None else member.where
    if member.where is not None and group.where is not None:
        where = _Both(group.where, member.where)
    inherited = {name: getattr(group, name) for name in _INHERITED if getattr(member, name) is None}
    return replace(
        under_dataset(member, group.join, group.key),
        fields={**group.fields, **member.fields},
        tags={**group.tags, **member.tags},
        where=where,
        transforms=[*_listed(member.transforms), *_listed(group.transforms)],
        dots=group.dots if member.dots == "auto" else member.dots,
        **inherited,
    )


def _tree(source: Source, leaves: list[Source]) -> WeightTree:
    if not is_group(source):
        leaves.append(source)
        return WeightTree(weight=source.weight, source=len(leaves) - 1)
    parts: Any = source.shards
    if not parts:
        raise OptionError("A group of Sources is empty. Check the list.")
    members = tuple(_tree(_in_group(as_source(part), source), leaves) for part in parts)
    return WeightTree(weight=source.weight, members=members, temperature=source.temperature)


def members_of(top: Source) -> tuple[list[Source], WeightTree]:
    """The sources that are no groups, with all options of those around them, and how they share the mix."""
    leaves: list[Source] = []
    tree = _tree(top, leaves)
    return leaves, tree if tree.members and tree.weight is None else WeightTree(members=(tree,))
