"""Links to the members of zip files. Each says where its member lies, so no reader has to hold the zip's directory."""

import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError
from streambatch.fields.array import array_or_bytes
from streambatch.fields.base import guarded
from streambatch.formats.refs import Ref
from streambatch.manifests.links.base import Link, LinkKind
from streambatch.manifests.links.stored import Stored
from streambatch.storage import bounds
from streambatch.storage.files import Blob

ZIP_MAGIC = b"PK\x03\x04"

_HEADER = struct.Struct("<4s2xH18xHH")  # The magic, the flags, and the sizes of the name and of the extra field.
_ENCRYPTED = 1


@dataclass(frozen=True)
class Zipped(Link):
    path: str
    offset: int  # Of the member's header.
    packed_bytes: int
    size: int
    method: int
    crc: int
    holds: LinkKind = "audio"

    @staticmethod
    def of(path: str, member: zipfile.ZipInfo, holds: LinkKind) -> "Zipped":
        return Zipped(
            path, member.header_offset, member.compress_size, member.file_size, member.compress_type, member.CRC, holds
        )

    def _packed(self) -> Stored:
        header = Stored(self.path, self.offset, _HEADER.size).open().data.read()
        magic, flags, name_bytes, extra_bytes = _HEADER.unpack(header)
        if magic != ZIP_MAGIC or flags & _ENCRYPTED:
            raise ExampleError(f"the member at byte {self.offset:,} of {self.path} is damaged or locked. Zip it again.")
        return Stored(self.path, self.offset + _HEADER.size + name_bytes + extra_bytes, self.packed_bytes, self.holds)

    def contents(self) -> bytes:
        """Checked against the zip's checksum."""
        if self.size > bounds.INFLATED_BYTES:
            raise ExampleError(f"it inflates to over {bounds.INFLATED_BYTES:,} bytes. Unpack {self.path} first.")
        member = zipfile.ZipInfo(self.path)
        member.compress_size = self.packed_bytes
        member.file_size = self.size
        member.compress_type = self.method
        member.CRC = self.crc
        with self._packed().open().data.open() as stream:
            return guarded(lambda: zipfile.ZipExtFile(stream, "r", member).read(self.size))

    def open(self) -> Ref:
        return self._packed().open() if self.method == zipfile.ZIP_STORED else Ref(Blob.of(self.contents()))

    def reduced(self) -> Link:
        return self._packed() if self.method == zipfile.ZIP_STORED else self

    def load(self) -> bytes | AnyArray:
        return array_or_bytes(self.contents())

    @property
    def files(self) -> Sequence[str]:
        return (self.path,)

    @property
    def kind(self) -> LinkKind:
        return self.holds

    def written_bytes(self) -> int:
        return self.size
