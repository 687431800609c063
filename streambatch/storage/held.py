"""Values in memory, addressed as if they lay in a file."""

import bisect
from typing import Any

from streambatch.storage.files import File, Memory

_APART = 1024  # Bytes between two values, so that no read spans both.
_ENDLESS = 2**62


class HeldFile(File):
    def __init__(self, name: str) -> None:
        super().__init__(name, _ENDLESS, "")
        self._starts = [0]
        self._values = [Memory(b"")]
        self._end = _APART

    def add(self, data: Any) -> int:
        """Gives the offset of these bytes, which are not copied."""
        start = self._end
        self._starts.append(start)
        self._values.append(Memory(data))
        self._end += len(data) + _APART
        return start

    def read(self, offset: int, size: int) -> Any:
        at = bisect.bisect_right(self._starts, offset) - 1
        return self._values[at].read(offset - self._starts[at], size)

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.read(offset, len(out))
