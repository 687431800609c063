"""One example of a corpus, before its payload is loaded."""

from typing import Any, NamedTuple

from streambatch.errors import ExampleError


class Entry(NamedTuple):
    """Only a key that was made up has a `longer_key`. If such keys clash, every entry goes by that instead."""

    key: str
    where: str  # File and line.
    values: dict[str, Any]  # Each is a Link, text, a number or JSON data. None stands for a missing one.
    longer_key: str | None = None

    def problem(self, error: ExampleError) -> str:
        return f"{self.where}: example {self.key!r}: {error}"

    def refusal(self, error: ExampleError) -> ExampleError:
        return ExampleError(f"{self.problem(error)} To leave out bad examples, add --skip-bad.")
