"""Names for NumPy arrays, by what they hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Octets = NDArray[np.uint8]  # Memory that has no type yet.
AnyArray = NDArray[Any]  # Of a type that the data decides, such as a field's frames.
