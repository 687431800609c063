"""Audio files, or folders of them. Text comes from LibriSpeech's `.trans.txt`, or from a file with the same stem."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.formats.kinds import sniff, suffix_kind
from streambatch.formats.textfiles import keyed_lines, lines
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk, Folder
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.stored import Stored
from streambatch.manifests.paths import stem, without_suffix

RANK = 90

_SIDECARS = (".normalized.txt", ".txt", ".lab", ".original.txt")
_TABLES = (".csv", ".tsv", ".jsonl")


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    path = paths[0]
    if disk.is_folder(path) or suffix_kind(path.name) == "audio":
        return True
    return suffix_kind(sniff(disk.head(path, 64))) == "audio"


class _Labels:
    """The texts that the files of one folder hold for its clips."""

    def __init__(self, folder: Folder, disk: Disk) -> None:
        self._disk = disk
        self._paths = {name.lower(): os.path.join(folder.path, name) for name in folder.files}
        self._listed: dict[str, str] = {}
        for lowered, path in self._paths.items():
            if lowered.endswith(".trans.txt"):
                self._listed |= {key: text for _, key, text in keyed_lines(disk.file(path))}

    def of(self, key: str) -> dict[str, str]:
        if key in self._listed:
            return {"text": self._listed[key], "speaker": key.partition("-")[0]}
        for suffix in _SIDECARS:
            if path := self._paths.get(key.lower() + suffix):
                return {"text": " ".join(line for _, line in lines(self._disk.file(path)))}
        return {}


def _entry(path: str, labels: _Labels, top: Path) -> Entry:
    key = stem(path)
    payload = {"features": Stored(path, holds="array")} if suffix_kind(path) == "array" else {"audio": Stored(path)}
    return Entry(key, path, {**payload, **labels.of(key)}, longer_key=without_suffix(os.path.relpath(path, top)))


def _of_kind(folders: Sequence[Folder], kind: str) -> list[Path]:
    return [Path(folder.path, name) for folder in folders for name in folder.files if suffix_kind(name) == kind]


def _folder_entries(top: Path, context: Context) -> Iterator[Entry]:
    folders = list(context.disk.walk(str(top)))
    clips = _of_kind(folders, "audio") or _of_kind(folders, "array")  # Arrays count only where there is no audio.
    chosen = set(map(str, context.one_split(clips)))
    for folder in folders:
        paths = [path for name in folder.files if (path := os.path.join(folder.path, name)) in chosen]
        if paths:
            labels = _Labels(folder, context.disk)
            yield from (_entry(path, labels, top) for path in paths)
    tables = [name for name in folders[0].files if name.lower().endswith(_TABLES)]
    if clips and tables:
        context.report.notice(f"{top} also holds {', '.join(tables)}. To keep its columns, give that table instead.")


def _file_entry(path: Path, disk: Disk) -> Entry:
    sidecars = [path.stem + suffix for suffix in _SIDECARS if disk.is_file(path.with_name(path.stem + suffix))]
    return _entry(str(path), _Labels(Folder(str(path.parent), sidecars, []), disk), path.parent.parent)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    for path in paths:
        if context.disk.is_folder(path):
            yield from _folder_entries(path, context)
        else:
            yield _file_entry(path, context.disk)
