"""One example of a corpus, before its heavy values are loaded."""

from typing import Any, NamedTuple

from streambatch.convert.pending import Pending, cluster_of
from streambatch.errors import ExampleError


class Payload(NamedTuple):
    """What a path in a manifest turns out to hold."""

    field: str  # "audio" or "features".
    value: Pending


class Entry(NamedTuple):
    """If keys made up from file names clash, every entry goes by its `longer_key` instead."""

    key: str
    where: str  # File and line.
    values: dict[str, Any]  # Each is plain or `Pending`.
    longer_key: str | None = None

    def cluster(self) -> str | None:
        """Equal for entries that should share a shard."""
        for value in self.values.values():
            if cluster := cluster_of(value):
                return cluster
        return None

    def problem(self, error: ExampleError) -> str:
        return f"{self.where}: example {self.key!r}: {error}"

    def refusal(self, error: ExampleError) -> ExampleError:
        return ExampleError(f"{self.problem(error)} To leave out bad examples, add --skip-bad.")
