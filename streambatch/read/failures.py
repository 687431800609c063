"""The rows of one batch that cannot be read."""

from streambatch.errors import Error, ExampleError


class RowError(Exception):
    """Carries an error out of a loop, with the row that caused it."""

    def __init__(self, row: int, error: Error) -> None:
        self.row = row
        self.error = error


class Failures:
    """With `skip`, a bad row is noted and the batch goes on, so no sound row is decoded twice."""

    def __init__(self, *, skip: bool) -> None:
        self._skip = skip
        self.errors: dict[int, Error] = {}

    def add(self, row: int, error: Error) -> None:
        """Raises RowError unless the row may be skipped."""
        if not (self._skip and isinstance(error, ExampleError)):
            raise RowError(row, error) from None
        self.errors.setdefault(row, error)
