"""Links to Kaldi's matrices. kaldiio decodes them; what it would unpickle or run never reaches it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError, need
from streambatch.fields.base import guarded
from streambatch.formats.refs import Ref
from streambatch.manifests.links.base import Link, LinkKind, held

BINARY = b"\0B"
INTEGERS = BINARY + b"\4"  # A count and then the items, each of four bytes with that size before it.

_EXTRA_ROWS = 3  # By which Kaldi lets a range overshoot.


def _within(matrix: AnyArray, ranges: str) -> AnyArray:
    """Applies ranges such as `0:9,3:5`, whose ends are inclusive."""
    for axis, part in enumerate(ranges.split(",")):
        if part.strip() in ("", ":"):
            continue
        first, last = map(int, part.split(":"))
        size = matrix.shape[axis]
        extra = _EXTRA_ROWS if axis == 0 else 0
        if not 0 <= first <= last < size + extra:
            raise ExampleError(f"the range [{ranges}] lies outside its matrix of {matrix.shape}. Correct it.")
        matrix = matrix.take(range(first, min(last + 1, size)), axis)
    return matrix


@dataclass(frozen=True)
class KaldiMatrix(Link):
    stored: Link
    ranges: str
    guessed_bytes: int

    def _load(self) -> AnyArray:
        matio = need("kaldiio.matio", "kaldi")
        data = self.stored.open().contents()
        if data.startswith(INTEGERS):
            matrix = matio.read_int32vector(io.BytesIO(data))
        elif data.startswith(BINARY):
            matrix = matio.read_matrix_or_vector(io.BytesIO(data))
        else:
            matrix = matio.read_ascii_mat(io.BytesIO(data))
        return _within(matrix, self.ranges)

    def open(self) -> Ref:
        return held(guarded(self._load))

    @property
    def files(self) -> Sequence[str]:
        return self.stored.files

    @property
    def kind(self) -> LinkKind:
        return "array"

    def written_bytes(self) -> int:
        return self.guessed_bytes
