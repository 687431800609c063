"""Gets a column from an option that may be a function of a table of columns."""

from collections.abc import Mapping

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import Error, OptionError


def column_from(subject: str, given: object, table: Mapping[str, np.ndarray], advice: str) -> AnyArray:
    """If the function fails, the message starts with `subject` and ends in `advice`."""
    try:
        return np.asarray(given(table) if callable(given) else given)
    except Error:
        raise
    except Exception as error:
        raise OptionError(f"{subject} failed with {error!r}. It gets whole NumPy columns, {advice}.") from error
