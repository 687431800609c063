"""Turns paths, folders, globs, braces and URLs into a list of files."""

import glob
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from braceexpand import braceexpand

from streambatch.errors import OptionError, ShardError
from streambatch.formats.folders import (
    FINISHED,
    in_subfolders,
    one_split_of,
    refuse_other_than_written,
    without_leftovers,
)
from streambatch.formats.ipc.saved import refuse_several_splits, saved_only, warn_of_caches
from streambatch.formats.opening import is_shard_name
from streambatch.formats.splits import of_split
from streambatch.storage import bounds
from streambatch.storage.files import File, LocalFile, is_url, public_name
from streambatch.storage.remote import RefusedError, RemoteFile, retrying
from streambatch.storage.settings import Storage
from streambatch.storage.transports import CONNECTIONS, transport

UNFINISHED = ".streambatch-unfinished"  # Lies in a folder for as long as shards are being written to it.
SAMPLED_SHARDS = 4  # From which the names in a corpus are learnt.
INDEX_SUFFIX = ".sbindex"

_MARKER_BYTES = 512


def file_name(location: str) -> str:
    return public_name(location).rpartition("/")[2]


def sibling(location: str, name: str) -> str:
    path = location.partition("?")[0] if is_url(location) else location
    query = location.removeprefix(path)
    return f"{path.rpartition('/')[0]}/{name}{query}"


def index_location(location: str) -> str:
    """Hidden, so that globs and other libraries see only shards in the folder."""
    return sibling(location, f".{file_name(location)}{INDEX_SUFFIX}")


def find_file(location: str, storage: Storage) -> File | None:
    try:
        return RemoteFile.at(location, storage) if is_url(location) else LocalFile.at(location)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ShardError(f"Cannot open {location}: {error.strerror}. Check the path and its permissions.") from error


def find_companion(location: str, storage: Storage) -> File | None:
    """A file that may lie beside a shard. Stores answer 403 for what is missing, and a signed URL has no neighbours."""
    if is_url(location) and "?" in location:
        return None
    try:
        return find_file(location, storage)
    except RefusedError:
        return None


def natural_order(location: str) -> list[tuple[str, int]]:
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", location)]


def expand(pattern: str) -> list[str]:
    """A pattern with its braces spelt out. A file whose name merely holds braces is left alone."""
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    too_many = OptionError(f"{public_name(pattern)!r} names over {bounds.SHARDS:,} shards. Check the numbers in it.")
    for first, last in re.findall(r"\{(\d+)\.\.(\d+)", pattern):
        if abs(int(last) - int(first)) > bounds.SHARDS:
            raise too_many
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), bounds.SHARDS + 1))
    except ValueError:
        raise OptionError(f"The braces in {public_name(pattern)!r} do not pair up.") from None
    if len(names) > bounds.SHARDS:
        raise too_many
    return names


def _listed(pattern: str, storage: Storage) -> dict[str, File]:
    link = transport(pattern, storage)
    try:
        found = retrying(pattern, link, lambda: link.glob(pattern))
    except FileNotFoundError:
        return {}
    return {name: RemoteFile(name, *stat, storage) for name, stat in found.items()}


def _local_files(names: Iterable[str], storage: Storage) -> list[File]:
    return [find_file(name, storage) or _missing(name) for name in names if not os.path.isdir(name)]


def _in_folder(folder: str, storage: Storage) -> list[File]:
    """Subfolders count only if the folder itself holds no shard, so that train/ never takes in train/old/."""
    for depth in ("*", "**"):
        if is_url(folder):
            listed = _listed(f"{folder.rstrip('/')}/{depth}", storage)
            files = [listed[name] for name in without_leftovers(folder, _shards_among(listed, named=False))]
        else:
            names = _shards_among(glob.glob(f"{glob.escape(folder)}/{depth}", recursive=True), named=False)
            files = _local_files(without_leftovers(folder, names), storage)
        if files:
            return files
    return []


def _records_below(folder: str, storage: Storage) -> list[str]:
    """The records of written subfolders. One that has lost all its shards still has its record."""
    if is_url(folder):
        return list(_listed(f"{folder.rstrip('/')}/**/{FINISHED}", storage))
    return glob.glob(f"{glob.escape(folder)}/**/{FINISHED}", recursive=True)


def _whole_folder(folder: str, storage: Storage, split: str | None, *, one_split: bool) -> list[File]:
    if not is_url(folder):
        refuse_unfinished(f"{folder}/", storage)
    files = _in_folder(folder, storage)
    if one_split or split:
        files = one_split_of(folder, files, split)

    def beside(location: str, name: str) -> File | None:
        return find_companion(sibling(location, name), storage)

    files = saved_only(files, beside)
    if one_split and not split:
        refuse_several_splits(folder, files, beside)
    by_record: dict[str, list[File]] = defaultdict(list)
    for file in files:
        by_record[sibling(file.location, FINISHED)].append(file)
    if in_subfolders(folder, files):
        for location in _records_below(folder, storage):
            if not split or of_split([location.removeprefix(folder)], split):
                by_record.setdefault(location, [])
    records = {record: held for location, held in by_record.items() if (record := find_companion(location, storage))}
    if records:
        refuse_other_than_written(folder, files, records, storage)
    return files


def _matches(pattern: str, storage: Storage, split: str | None, *, one_split: bool) -> list[File]:
    """The files of one path, folder or glob."""
    if not is_url(pattern):
        path = os.path.abspath(os.path.expanduser(pattern.removeprefix("file://")))
        if os.path.isdir(path):
            return _whole_folder(path, storage, split, one_split=one_split)
        names = [path] if os.path.exists(path) else _shards_among(glob.glob(path, recursive=True), named=True)
        return _named(_local_files(names, storage), split)
    web = pattern.lower().startswith("http")
    if not web and glob.has_magic(pattern):
        listed = _listed(pattern, storage)
        return _named([listed[name] for name in _shards_among(listed, named=True)], split)
    if file := find_file(pattern, storage):
        return _named([file], split)
    if web and "*" not in pattern:
        return []
    return _whole_folder(pattern, storage, split, one_split=one_split)


def common_folder(files: Sequence[File]) -> str:
    folder = files[0].location.rpartition("/")[0]
    while not all(file.location.startswith(f"{folder}/") for file in files):
        folder = folder.rpartition("/")[0]
    return folder


def _named(files: list[File], split: str | None) -> list[File]:
    """Files that were named are taken as given, unless a split is asked for."""
    warn_of_caches(files)
    if not split or not files:
        return files
    return one_split_of(common_folder(files), files, split)


def holds_shards(folder: str, *, unless_beside: tuple[str, ...]) -> bool:
    """Whether there are shards below a local folder, leaving aside folders with a file whose name starts so."""
    seen = set()
    for path, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(path)
        if real in seen or any(name.lower().startswith(unless_beside) for name in names):
            folders.clear()
        elif any(map(is_shard_name, names)) or FINISHED in names or UNFINISHED in names:
            return True
        seen.add(real)
        folders[:] = [name for name in folders if not name.startswith(".")]
    return False


def _shards_among(names: Iterable[str], *, named: bool) -> list[str]:
    """The shards among these files. If a glob `named` them and none looks like a shard, all of them."""
    visible = sorted((name for name in names if not file_name(name).startswith(".")), key=natural_order)
    shards = [name for name in visible if is_shard_name(file_name(name))]
    return visible if named and not shards else shards


def _missing(pattern: str) -> File:
    where = "" if is_url(pattern) or os.path.isabs(pattern) else f" from {os.getcwd()}"
    why = "" if glob.has_magic(pattern) or os.path.exists(pattern) else ": it does not exist"
    raise ShardError(
        f"No shards match {public_name(pattern)!r}{where}{why}. Give .tar, .parquet or .arrow files, a folder of "
        "them, a glob, a brace pattern, or a local manifest or corpus."
    )


def refuse_unfinished(location: str, storage: Storage) -> None:
    marker = find_companion(sibling(location, UNFINISHED), storage)
    if marker and marker.size < _MARKER_BYTES:  # Some servers answer every path with a page.
        raise ShardError(
            f"{public_name(location).rpartition('/')[0]} is unfinished: writing it was interrupted or still runs. "
            "Run the same conversion again to complete it."
        )


def _patterns(shards: object) -> Iterator[str]:
    if isinstance(shards, str | os.PathLike):
        yield from expand(os.fspath(shards).removeprefix("file://"))
    elif isinstance(shards, Iterable) and not isinstance(shards, bytes | dict):
        # The order of a set differs between processes, and ranks must agree.
        for item in sorted(shards, key=str) if isinstance(shards, Set) else shards:
            yield from _patterns(item)
    else:
        raise OptionError(f"A shard is a path or URL, not {type(shards).__name__}. Pass paths, or Sources only.")


def patterns_of(shards: object) -> list[str]:
    """The paths, folders, globs and URLs, with their braces spelt out."""
    patterns = list(_patterns(shards))
    if not patterns:
        raise ShardError("No shards were given: the list is empty. Check the glob that made it.")
    return patterns


def find_shards(shards: object, storage: Storage, *, one_split: bool = True, split: str | None = None) -> list[File]:
    """The files that `shards` names, in a fixed order. Every pattern must match, and no file may come twice.

    Unless `one_split`, a folder may hold several splits, which is harmless where their examples are not mixed.
    """
    patterns = patterns_of(shards)
    if command := next((pattern for pattern in patterns if pattern.startswith("pipe:")), None):
        raise OptionError(
            f"{command[:12]!r}... is a shell command, which streambatch never runs. Give the URL itself, or start "
            "the command yourself and pass its stdout as a stream."
        )

    def files_of(pattern: str) -> list[File]:
        return _matches(pattern, storage, split, one_split=one_split) or [_missing(pattern)]

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        run = pool.map if any(map(is_url, patterns)) else map
        matches = list(run(files_of, patterns))
    files: dict[str, File] = {}
    for file in itertools.chain.from_iterable(matches):
        if files.setdefault(file.location, file) is not file:
            raise OptionError(f"{file.name} is listed twice, which would repeat its examples. Use sb.Source weights.")
    for location in {sibling(location, ""): location for location in files}.values():
        refuse_unfinished(location, storage)
    return list(files.values())


def spread_over(files: Sequence[File], count: int) -> list[int]:
    """The numbers of up to `count` files, from the first to the last."""
    return sorted({int(number) for number in np.linspace(0, len(files) - 1, count)})
