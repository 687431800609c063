"""All that a schedule is planned on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.identity import Identity
from streambatch.plan.length import Remember
from streambatch.plan.recipe import Recipe
from streambatch.plan.table import Table


@dataclass(frozen=True)
class Stock:
    sources: Sequence[Identity]
    recipe: Recipe
    fingerprint: Mapping[str, str] = field(default_factory=dict)  # A hash of each option that must not change.
    name: Callable[[int], str] = "example {}".format  # Describes an example.
    remember: Remember | None = None

    @cached_property
    def tables(self) -> list[Table]:
        return [source.table for source in self.sources]

    @cached_property
    def saved_sources(self) -> list[str]:
        return [str(source.saved) for source in self.sources]

    @cached_property
    def _firsts(self) -> Ints:
        return np.array([table.origins[0].first for table in self.tables])

    def sources_of(self, examples: Ints) -> Ints:
        return np.searchsorted(self._firsts, examples, "right") - 1

    def source_name(self, source: int) -> str:
        return self.sources[source].name or f"Source {source}"
