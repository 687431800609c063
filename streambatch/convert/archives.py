"""The members of tar and zip files, as pending values."""

import functools
import os
import zipfile

from streambatch.convert.pending import Computed
from streambatch.errors import ExampleError
from streambatch.formats.refs import Ref
from streambatch.formats.tar.headers import members
from streambatch.storage import bounds
from streambatch.storage.files import Blob, LocalFile


@functools.lru_cache(16)
def _tar_members(path: str, version: str) -> dict[str, Ref]:  # noqa: ARG001 (it is part of the cache's key)
    file = LocalFile.at(path)
    return {
        member.name: Ref(Blob(file, member.offset, member.size), checksum=member.checksum)
        for member in members(file.blob().read, path)
        if member.link is None
    }


def tar_members(path: str) -> dict[str, Ref]:
    return _tar_members(path, LocalFile.at(path).version)


@functools.lru_cache(4)
def _zip(path: str, identity: object, process: int) -> zipfile.ZipFile:  # noqa: ARG001 (a fork must not share the offset)
    return zipfile.ZipFile(path)


def _unzip(path: str, name: str) -> bytes:
    archive = _zip(path, LocalFile.at(path).identity, os.getpid())
    if archive.getinfo(name).file_size > bounds.INFLATED_BYTES:
        raise ExampleError(f"{name} inflates to over {bounds.INFLATED_BYTES:,} bytes. Unpack the zip first.")
    return archive.read(name)


def zip_members(path: str) -> dict[str, Computed]:
    with zipfile.ZipFile(path) as archive:
        return {
            member.filename: Computed(_unzip, (path, member.filename), member.file_size, source=path)
            for member in archive.infolist()
        }
