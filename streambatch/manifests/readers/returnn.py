"""RETURNN's HDF datasets and OggZip archives."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.errors import ShardError
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.zipped import ZIP_MAGIC
from streambatch.manifests.returnn.hdf import HDF_MAGIC, hdf_entries
from streambatch.manifests.returnn.zips import INDEX_SUFFIX, index_beside, zip_entries

RANK = 15

_IN_FOLDER = r".*\.(hdf(\.\d+)?|ogg\.zip)"
_BESIDE_THEM = re.compile(rf"{_IN_FOLDER}|.*\.(txt|txt\.gz|vocab|log|md)|(readme|licen[cs]e).*", re.IGNORECASE)


def _is_index(path: Path) -> bool:
    return path.name.endswith(INDEX_SUFFIX)


def _zip_beside(index: Path) -> Path:
    return index.with_name(index.name.removesuffix(INDEX_SUFFIX) + ".zip")


def _holds_only_datasets(path: Path, disk: Disk) -> bool:
    """Beside anything else, an HDF file is only a part of some other corpus."""
    if not disk.named_in(path, _IN_FOLDER):
        return False
    folder = disk.folder(str(path))
    return not folder.folders and all(map(_BESIDE_THEM.fullmatch, folder.files))


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    path = paths[0]
    if disk.is_folder(path):
        return _holds_only_datasets(path, disk)
    if _is_index(path):
        archive = _zip_beside(path)
        is_given = any(other.name == archive.name for other in paths)
        return is_given or (len(paths) == 1 and disk.is_file(archive))
    return disk.head(path, len(HDF_MAGIC)) in (HDF_MAGIC, ZIP_MAGIC)


def _files_of(source: Path, paths: Sequence[Path], context: Context) -> list[Path]:
    if context.disk.is_folder(source):
        return context.one_split(context.disk.named_in(source, _IN_FOLDER))
    if not _is_index(source):
        return [source]
    archive = _zip_beside(source)
    return [] if any(other.name == archive.name for other in paths) else [archive]


def _given_index(archive: Path, indexes: Sequence[Path]) -> Path | None:
    """RETURNN pairs them by name. Where several have that name, the folder decides."""
    beside = index_beside(archive)
    named = [index for index in indexes if index.name == beside.name]
    if beside in named or not named:
        return beside if named else None
    if len(named) > 1:
        raise ShardError(f"{named[0]} and {named[1]} could both be the index of {archive}. Put its own beside it.")
    return named[0]


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    indexes = list(filter(_is_index, paths))
    for source in paths:
        for path in _files_of(source, paths, context):
            if context.disk.head(path, len(HDF_MAGIC)) == HDF_MAGIC:
                yield from hdf_entries(path, context)
            else:
                yield from zip_entries(path, _given_index(path, indexes), context)
