"""Gets a column from an option that may be a function of the index table."""

from collections.abc import Mapping

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import Error, OptionError


def column_from(option: str, given: object, table: Mapping[str, np.ndarray], advice: str) -> AnyArray:
    try:
        return np.asarray(given(table) if callable(given) else given)
    except Error:
        raise
    except Exception as error:
        raise OptionError(f"{option}= failed with {error!r}. It gets whole NumPy columns, {advice}.") from error
