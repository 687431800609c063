"""What a folder of shards must be to count as one whole corpus. Globs and lists are taken as given."""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from streambatch.errors import OptionError, ShardError
from streambatch.shards.files import File, public_name
from streambatch.shards.identity import content_hash
from streambatch.shards.storage import Storage
from streambatch.shards.transports import CONNECTIONS

log = logging.getLogger("streambatch")

FINISHED = ".streambatch-finished"  # Lists the shards that were written to a folder.

_AS_GIVEN = "A glob or a list is taken as given"
_SPLIT_WORDS = frozenset(["train", "training", "dev", "devel", "val", "valid", "validation", "test", "testing", "eval"])
_PARQUET = (".parquet", ".parq", ".pq")


def _inside(folder: str, location: str) -> str:
    # A store may spell the scheme in its own way.
    return public_name(location).split("://")[-1].removeprefix(public_name(folder).split("://")[-1]).lstrip("/")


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


def _split_words(path: str) -> frozenset[str]:
    return _SPLIT_WORDS.intersection(re.findall(r"[a-z]+", path.lower()))


def refuse_splits(folder: str, files: Sequence[File]) -> None:
    """A folder whose shards are named for training and for testing would put the test set into an epoch."""
    paths = {_split_words(path): path for path in (_inside(folder, file.location) for file in reversed(files))}
    for words, path in paths.items():
        for other_words, other in paths.items():
            if words - other_words and other_words - words:
                raise OptionError(
                    f"{public_name(folder)} holds several splits, such as {other} and {path}. Name the subfolder or "
                    f"the files of one. {_AS_GIVEN}, so {_everything(folder, path)!r} reads them all."
                )


def _everything(folder: str, example: str) -> str:
    """A glob for all shards that are like this one."""
    depth = "**/" if "/" in example else ""
    return f"{public_name(folder).rstrip('/')}/{depth}*.{example.rpartition('.')[2]}"


def _written_names(record: File) -> set[str]:
    try:
        return set(map(str, json.loads(record.blob().read())["summary"]["shards"]))
    except (ValueError, LookupError, TypeError) as error:
        raise ShardError(f"{record.name} is damaged ({error}). Copy it again, or delete it.") from None


def _copies(files: Sequence[File], added: Sequence[File]) -> tuple[File, File] | None:
    """Two files with the same contents, if one of them was `added`."""
    counts = Counter(file.size for file in files)
    sizes = {file.size for file in added if counts[file.size] > 1}
    suspects = [file for file in files if file.size in sizes]
    firsts: dict[str, File] = {}
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for file, contents in zip(suspects, pool.map(content_hash, suspects), strict=True):
            if firsts.setdefault(contents, file) is not file:
                return firsts[contents], file
    return None


def refuse_other_than_written(record: File, files: Sequence[File], storage: Storage) -> None:
    """The `files` of a folder must hold each shard that its `record` lists, and none of them twice."""
    folder = record.name.rpartition("/")[0]
    written = _written_names(record)
    held = {file.name.rpartition("/")[2]: file for file in files}
    remedy = f"{_AS_GIVEN}, so {_everything(folder, next(iter(held)))!r} reads the folder as it is."
    if missing := sorted(written - held.keys()):
        raise ShardError(
            f"{folder} lacks {len(missing)} of the {len(written)} shards that were written to it, such as "
            f"{missing[0]}. Copy them again, or if they are gone on purpose, delete its {FINISHED}. {remedy}"
        )
    added = [file for name, file in held.items() if name not in written]

    def are_distinct() -> bool:
        if pair := _copies(files, added):
            raise ShardError(
                f"{pair[0].name} and {pair[1].name} are copies, so their examples would come twice. "
                f"Remove the one that was added. {remedy}"
            )
        return True

    if added:
        storage.passes_once([file.identity for file in files], are_distinct)
