"""Lhotse's pointers into the tars of a Shar, such as `recording.000000.tar?o=0&e=5120`."""

import bisect
import re
from urllib.parse import unquote

from streambatch.errors import ExampleError
from streambatch.manifests.links.stored import Stored

POINTED_AUDIO = "shar_ptr"  # The type of a source.
POINTED_ARRAY = "shar_ptr_array"
POINTER = re.compile(r"(?P<tar>[^?]+)\?o=(?P<start>\d+)&e=(?P<end>\d+)(?:&n=(?P<name>[^&]*)(?P<strict>&s=1)?)?")


class PointedTar:
    def __init__(self, path: str, members: dict[str, Stored]) -> None:
        self._path = path
        self._members = members
        self._names = sorted(members, key=self._offset)

    def _offset(self, name: str) -> int:
        return self._members[name].offset

    def _first_within(self, start: int, end: int) -> str | None:
        at = bisect.bisect_right(self._names, start, key=self._offset)
        return self._names[at] if at < len(self._names) and self._offset(self._names[at]) < end else None

    def member(self, pointer: re.Match[str]) -> tuple[str, Stored]:
        """The first in its range. As in Lhotse, a name counts for more, unless the pointer is strict."""
        first = self._first_within(int(pointer["start"]), int(pointer["end"]))
        name = unquote(pointer["name"]) if pointer["name"] else first
        is_misplaced = pointer["strict"] and name != first
        if name is None or name not in self._members or is_misplaced or name.endswith((".json", ".nodata", ".nometa")):
            raise ExampleError(f"{pointer[0]} points at no data in {self._path}. Write the cuts again from the Shar.")
        return name, self._members[name]
