"""Where the relative paths in a manifest start. That is one folder for the whole manifest."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from streambatch.manifests.disk import Disk

AUDIO_FOLDERS = ("clips", "wavs", "audio", "wav")
_SCANNED_PATHS = 10_000


class Root(NamedTuple):
    folder: str
    is_found: bool = True  # False if it holds none of the files that were tried.

    def path(self, name: str) -> str:
        path = os.path.join(self.folder, name)
        if "\\" in name and not os.path.exists(path):  # Written on Windows.
            return os.path.join(self.folder, name.replace("\\", "/"))
        return path


def _candidates(manifest: Path, given: str | None, disk: Disk) -> Iterator[str]:
    """The likeliest first. Asking for the working folder ties the listing to it, so that is put off."""
    first = given or str(manifest.parent)
    yield first
    yield from (os.path.join(first, name) for name in AUDIO_FOLDERS)
    if given:
        return
    yield disk.working_folder()
    yield from map(str, manifest.parent.parents)
    yield from (str(manifest.parent.parent / name) for name in AUDIO_FOLDERS)


def _tried(names: Iterable[str], most: int) -> list[str]:
    scanned = list(dict.fromkeys(filter(None, itertools.islice(names, _SCANNED_PATHS))))
    relative = [name for name in scanned if not os.path.isabs(name)] or scanned
    return relative[:: (len(relative) - 1) // most + 1] if relative else []


def find_root(manifest: Path, names: Iterable[str], given: str | None, disk: Disk, most: int) -> Root:
    """The first likely folder that holds any of up to `most` paths. So no missing file is taken from another."""
    tried = _tried(names, most)
    for folder in _candidates(manifest, given, disk):
        root = Root(folder)
        if disk.is_folder(folder) and any(disk.is_file(root.path(name)) for name in tried):
            return root
        if all(map(os.path.isabs, tried)):
            break
    return Root(given or str(manifest.parent), is_found=False)
