"""The rows of one batch that cannot be read."""

from collections.abc import Callable

from streambatch.errors import Error, ExampleError


class RowError(Exception):
    """Carries an error out of a loop, with the row that caused it."""

    def __init__(self, row: int, error: Error) -> None:
        self.row = row
        self.error = error


class Failures:
    """With `skip`, a bad row is noted and the batch goes on, so no sound row is decoded twice."""

    def __init__(self, *, skip: bool, blame: Callable[[int], str] | None = None) -> None:
        """`blame` names what is at fault in a row, if that is not its own example."""
        self._skip = skip
        self._blame = blame
        self.errors: dict[int, Error] = {}

    def blaming(self, blame: Callable[[int], str]) -> "Failures":
        """Another way to add to the same errors."""
        failures = Failures(skip=self._skip, blame=blame)
        failures.errors = self.errors
        return failures

    def add(self, row: int, error: Error) -> None:
        """Raises RowError unless the row may be skipped."""
        if self._blame:
            error = type(error)(f"{self._blame(row)}: {error}")
        if not (self._skip and isinstance(error, ExampleError)):
            raise RowError(row, error) from None
        self.errors.setdefault(row, error)
