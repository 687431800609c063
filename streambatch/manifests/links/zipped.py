"""Links to the members of zip files."""

import functools
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

from streambatch.errors import ExampleError
from streambatch.fields.base import guarded
from streambatch.formats.refs import Ref
from streambatch.manifests.links.base import Link, LinkKind
from streambatch.storage import bounds
from streambatch.storage.files import Blob, stamp_of


@functools.lru_cache(16)
def _zip(path: str, stamp: int, process: int) -> zipfile.ZipFile:  # noqa: ARG001 (a fork must not share the offset)
    return zipfile.ZipFile(path)


@dataclass(frozen=True)
class Zipped(Link):
    path: str
    member: str
    holds: LinkKind = "audio"

    def _archive(self) -> zipfile.ZipFile:
        return guarded(_zip, self.path, stamp_of(self.files), os.getpid())

    def open(self) -> Ref:
        if self.written_bytes() > bounds.INFLATED_BYTES:
            raise ExampleError(f"{self.member} inflates to over {bounds.INFLATED_BYTES:,} bytes. Unpack the zip first.")
        return Ref(Blob.of(guarded(self._archive().read, self.member)))

    @property
    def files(self) -> Sequence[str]:
        return (self.path,)

    @property
    def kind(self) -> LinkKind:
        return self.holds

    def written_bytes(self) -> int:
        return guarded(self._archive().getinfo, self.member).file_size
