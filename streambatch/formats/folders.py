"""What a folder of shards must be to count as one whole corpus. Globs and lists are taken as given."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from streambatch.errors import ShardError
from streambatch.formats.member_names import NameRule
from streambatch.formats.opening import scan_shard
from streambatch.formats.splits import no_such_split, of_split, several_splits, two_splits
from streambatch.storage.files import File, public_name
from streambatch.storage.identity import SMALL_BYTES, content_hash, ends_hash
from streambatch.storage.settings import Storage
from streambatch.storage.transports import CONNECTIONS

log = logging.getLogger("streambatch")

FINISHED = ".streambatch-finished"  # Lists the shards that were written to a folder.

_AS_GIVEN = "A glob or a list is taken as given"
_PARQUET = (".parquet", ".parq", ".pq")


def _inside(folder: str, location: str) -> str:
    # A store may spell the scheme in its own way.
    return public_name(location).split("://")[-1].removeprefix(public_name(folder).split("://")[-1]).lstrip("/")


def in_subfolders(folder: str, files: Sequence[File]) -> bool:
    return any("/" in _inside(folder, file.location) for file in files)


def _is_leftover(path: str) -> bool:
    """Spark, Hive and pyarrow pass over names such as `_temporary`, where failed tasks leave copies."""
    hidden = any(name.startswith(("_", ".")) and "=" not in name for name in path.split("/"))
    return hidden and path.lower().endswith(_PARQUET)


def without_leftovers(folder: str, locations: Sequence[str]) -> list[str]:
    leftovers = {location for location in locations if _is_leftover(_inside(folder, location))}
    if leftovers:
        log.warning(
            "Leaving out %d Parquet file(s) under names that start with '_' or '.', as pyarrow does, such as %s. %s.",
            len(leftovers),
            public_name(min(leftovers)),
            _AS_GIVEN,
        )
    return [location for location in locations if location not in leftovers]


def one_split_of(folder: str, files: Sequence[File], split: str | None) -> list[File]:
    """Those of the chosen split. With none chosen, several are an error."""
    inside = {_inside(folder, file.location): file for file in files}
    paths = list(inside)
    if split and paths:
        paths = of_split(paths, split)
        if not paths:
            raise no_such_split(public_name(folder), split, inside)
    if two := two_splits(paths):
        remedy = f"{_AS_GIVEN}, so {_everything(folder, two[0])!r} reads them all."
        raise several_splits(public_name(folder), two, remedy)
    return [inside[path] for path in paths]


def _everything(folder: str, example: str) -> str:
    """A glob for all shards that are like this one."""
    depth = "**/" if "/" in example else ""
    return f"{public_name(folder).rstrip('/')}/{depth}*.{example.rpartition('.')[2]}"


def _written_names(record: File) -> set[str]:
    try:
        return set(map(str, json.loads(record.blob().read())["summary"]["shards"]))
    except (ValueError, LookupError, TypeError) as error:
        raise ShardError(f"{record.name} is damaged ({error}). Copy it again, or delete it.") from None


def is_written_in_order(record: File) -> bool:
    """Whether the examples beside it are known to lie as they were listed. Only `convert` names a source format."""
    try:
        summary = json.loads(record.blob().read())["summary"]
    except (ValueError, LookupError, TypeError):
        return False
    return "source_format" not in summary or summary.get("in_order") is True


def _remedy(folder: str, files: Sequence[File]) -> str:
    everything = _everything(folder, _inside(folder, files[0].location))
    return f"{_AS_GIVEN}, so {everything!r} reads the folder as it is."


def _twice(one: File, other: File, remedy: str) -> ShardError:
    return ShardError(
        f"{one.name} and {other.name} are copies, so their examples would come twice. Remove the one that was added, "
        f"or restore the one that was overwritten. {remedy}"
    )


def _alike(files: Sequence[File], mark: Callable[[File], object]) -> list[list[File]]:
    """The groups of several files that have one mark."""
    groups: dict[object, list[File]] = defaultdict(list)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for file, own in zip(files, pool.map(mark, files), strict=True):
            groups[own].append(file)
    return [group for group in groups.values() if len(group) > 1]


def _is_empty(file: File, storage: Storage) -> bool:
    """A conversion may skip every example of a shard."""
    return file.size <= SMALL_BYTES and not len(scan_shard(file, storage, NameRule()).listing)


def _refuse_copies(files: Sequence[File], storage: Storage, remedy: str) -> None:
    sizes = Counter(file.size for file in files)
    suspects = [file for file in files if sizes[file.size] > 1]

    def are_distinct() -> bool:
        for same_ends in _alike(suspects, ends_hash):
            for one, other, *_ in _alike(same_ends, content_hash):
                if not _is_empty(one, storage):
                    raise _twice(one, other, remedy)
        return True

    if suspects:
        storage.passes_once([file.identity for file in suspects], are_distinct)


def _refuse_other_names(record: File, files: Sequence[File], remedy: str) -> None:
    folder = record.name.rpartition("/")[0]
    written = _written_names(record)
    held = {file.name.rpartition("/")[2]: file for file in files}
    if missing := sorted(written - held.keys()):
        raise ShardError(
            f"{folder} lacks {len(missing)} of the {len(written)} shards that were written to it, such as "
            f"{missing[0]}. Copy them again, or if they are gone on purpose, delete its {FINISHED}. {remedy}"
        )
    for name in sorted(held.keys() - written):
        if (original := name.rpartition(".")[0]) in written:  # A compressed copy, such as 00000.tar.gz.
            raise _twice(held[original], held[name], remedy)


def refuse_other_than_written(
    folder: str, files: Sequence[File], records: Mapping[File, Sequence[File]], storage: Storage
) -> None:
    """Each shard that a record lists must be among the files beside it, and no shard may come twice."""
    remedy = _remedy(folder, files)
    for record, held in records.items():
        _refuse_other_names(record, held, remedy)
    _refuse_copies([file for held in records.values() for file in held], storage, remedy)
