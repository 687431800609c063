"""Audio files, or folders of them. Text comes from LibriSpeech's `.trans.txt`, or from a file with the same stem."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.paths import head, local, stem, without_suffix
from streambatch.convert.pending import file_ref
from streambatch.errors import ShardError
from streambatch.formats.kinds import sniff, suffix_kind
from streambatch.formats.textfiles import keyed_lines, lines

RANK = 90

_SIDECARS = (".normalized.txt", ".txt", ".lab", ".original.txt")
_TABLES = (".csv", ".tsv", ".jsonl")


def detect(paths: Sequence[Path]) -> bool:
    path = paths[0]
    if path.is_dir() or suffix_kind(path.name) == "audio":
        return True
    return suffix_kind(sniff(head(path, 64))) == "audio"


class _Labels:
    """The texts that the files of one folder hold for its clips."""

    def __init__(self, folder: str, names: Sequence[str]) -> None:
        self._folder = folder
        self._names = {name.lower(): name for name in names}
        self._listed: dict[str, str] = {}
        for lowered, name in self._names.items():
            if lowered.endswith(".trans.txt"):
                self._listed |= {key: text for _, key, text in keyed_lines(local(Path(folder, name)))}

    def of(self, key: str) -> dict[str, str]:
        if key in self._listed:
            return {"text": self._listed[key], "speaker": key.partition("-")[0]}
        for suffix in _SIDECARS:
            if name := self._names.get(key.lower() + suffix):
                file = local(Path(self._folder, name))
                return {"text": " ".join(line for _, line in lines(file))}
        return {}


def _entry(path: str, labels: _Labels, top: Path) -> Entry:
    key = stem(path)
    field = "features" if suffix_kind(path) == "array" else "audio"
    values = {field: file_ref(path), **labels.of(key)}
    return Entry(key, path, values, longer_key=without_suffix(os.path.relpath(path, top)))


def _walk(top: str, seen: frozenset[str] = frozenset()) -> Iterator[tuple[str, list[str]]]:
    """Folders with their files, in name order, following links but not their loops."""
    try:
        children = [child for child in os.scandir(top) if not child.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise ShardError(f"Cannot list {top}: {error.strerror}. Check its permissions.") from error
    children.sort(key=lambda child: child.name)
    yield top, [child.name for child in children if not child.is_dir()]
    seen |= {os.path.realpath(top)}
    for child in children:
        if child.is_dir() and os.path.realpath(child.path) not in seen:
            yield from _walk(child.path, seen)


def _all_of_kind(top: Path, kind: str) -> Iterator[Entry]:
    for folder, names in _walk(str(top)):
        wanted = [name for name in names if suffix_kind(name) == kind]
        if wanted:
            labels = _Labels(folder, names)
            for name in wanted:
                yield _entry(os.path.join(folder, name), labels, top)


def _folder_entries(top: Path, context: Context) -> Iterator[Entry]:
    found = False
    for kind in ("audio", "array"):  # Arrays count only where there is no audio.
        for entry in _all_of_kind(top, kind):
            found = True
            yield entry
        if found:
            break
    tables = [name for name in sorted(os.listdir(top)) if name.lower().endswith(_TABLES)]
    if found and tables:
        context.notices.append(
            f"{top} also holds {', '.join(tables)}. To keep its columns, convert that table instead."
        )


def _file_entry(path: Path) -> Entry:
    sidecars = [path.with_name(path.stem + suffix) for suffix in _SIDECARS]
    labels = _Labels(str(path.parent), [sidecar.name for sidecar in sidecars if sidecar.exists()])
    return _entry(str(path), labels, path.parent.parent)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    for path in paths:
        if path.is_dir():
            yield from _folder_entries(path.absolute(), context)
        else:
            yield _file_entry(path.absolute())
