"""Which files of a folder that `datasets` has written are its examples."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

from streambatch.errors import OptionError, ShardError
from streambatch.storage.files import File

log = logging.getLogger("streambatch")

Beside = Callable[[str, str], File | None]  # Finds the file of some name beside a location.

_STATE = "state.json"
_SPLITS = "dataset_dict.json"


def _name(file: File) -> str:
    return file.name.rpartition("/")[2]


def _by_folder(files: Sequence[File]) -> dict[str, list[File]]:
    """Those that are Arrow files."""
    folders = defaultdict(list)
    for file in files:
        if file.name.lower().endswith(".arrow"):
            folders[file.name.rpartition("/")[0]].append(file)
    return folders


def _is_cache(file: File) -> bool:
    """`map` leaves its results there, and `filter` the numbers of rows."""
    return _name(file).startswith("cache-")


def _saved_names(state: File | None) -> set[str] | None:
    if state is None:
        return None
    try:
        saved = json.loads(state.blob().read())
        names = {str(entry["filename"]) for entry in saved["_data_files"]}
    except (ValueError, LookupError, TypeError):  # It is some other program's.
        return None
    if saved.get("_indices_data_files"):
        raise ShardError(f"{state.name} selects rows by a file of indices. Save it again with a newer `datasets`.")
    return names


def _leftovers(folder: str, files: Sequence[File], beside: Beside) -> list[File]:
    saved = _saved_names(beside(files[0].location, _STATE))
    if saved is None:
        return [] if all(map(_is_cache, files)) else list(filter(_is_cache, files))
    if missing := sorted(saved - set(map(_name, files))):
        raise ShardError(
            f"{folder} lacks {len(missing)} of the {len(saved)} files that its {_STATE} lists, such as {missing[0]}. "
            "Copy them again, or name those that are there with a glob."
        )
    return [file for file in files if _name(file) not in saved]


def saved_only(files: Sequence[File], beside: Beside) -> list[File]:
    leftovers = [file for folder, own in _by_folder(files).items() for file in _leftovers(folder, own, beside)]
    if leftovers:
        log.warning(
            "Leaving out %d Arrow file(s) that are not part of the saved dataset, such as %s.",
            len(leftovers),
            leftovers[0].name,
        )
    left = set(leftovers)
    return [file for file in files if file not in left]


def warn_of_caches(files: Sequence[File]) -> None:
    """For a glob, which is taken as given."""
    for own in _by_folder(files).values():
        caches = list(filter(_is_cache, own))
        if 0 < len(caches) < len(own):
            log.warning("%s is read too, and may repeat examples. Name its folder to leave it out.", caches[0].name)


def refuse_several_splits(folder: str, files: Sequence[File], beside: Beside) -> None:
    """Those of a DatasetDict may have any names."""
    names = [path.rpartition("/")[2] for path in _by_folder(files)]
    if len(names) > 1 and beside(f"{folder.rstrip('/')}/", _SPLITS):
        raise OptionError(
            f"{files[0].name.rsplit('/', 2)[0]} holds the splits {', '.join(names)}. Choose one with "
            f"--split {names[0]} or sb.Source(..., split={names[0]!r}), or name its subfolder."
        )
