"""Members of tar and zip files, as references."""

import functools
import os
import zipfile

from streambatch.convert.entry import FileBytes, Later, Pending
from streambatch.errors import ExampleError
from streambatch.formats.tar.headers import members
from streambatch.storage import bounds
from streambatch.storage.files import LocalFile


@functools.lru_cache(16)
def _tar_members(path: str, version: str) -> dict[str, Pending]:  # noqa: ARG001
    return {
        m.name: FileBytes(path, m.offset, m.size, m.checksum)
        for m in members(LocalFile.at(path).blob().read, path)
        if m.link is None
    }


def tar_members(path: str) -> dict[str, Pending]:
    return _tar_members(path, LocalFile.at(path).version)


@functools.lru_cache(4)
def _zip(file: tuple[str, int, str], process: int) -> zipfile.ZipFile:  # noqa: ARG001 (a fork must not share the offset)
    return zipfile.ZipFile(file[0])


def read_zipped(path: str, name: str) -> bytes:
    archive = _zip(LocalFile.at(path).identity, os.getpid())
    if archive.getinfo(name).file_size > bounds.INFLATED_BYTES:
        raise ExampleError(f"{name} inflates to over {bounds.INFLATED_BYTES:,} bytes. Unpack the zip first.")
    return archive.read(name)


def zip_members(path: str) -> dict[str, Pending]:
    with zipfile.ZipFile(path) as archive:
        return {info.filename: Later(read_zipped, (path, info.filename), info.file_size) for info in archive.infolist()}
