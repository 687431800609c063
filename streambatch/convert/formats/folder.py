"""Audio files, or folders of them. Text comes from LibriSpeech's `.trans.txt`, or from a file with the same stem."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.convert.entry import Context, Entry, FileBytes, each, local, stem
from streambatch.errors import ShardError
from streambatch.formats.shard import sniff, suffix_kind
from streambatch.formats.textfiles import keyed_lines, lines

RANK = 90

_SIDECARS = (".normalized.txt", ".txt", ".lab", ".original.txt")


def detect(paths: Sequence[Path]) -> bool:
    return (
        paths[0].is_dir()
        or suffix_kind(paths[0].name) == "audio"
        or suffix_kind(sniff(local(paths[0]).blob().read(0, 64))) == "audio"
    )


def _entries(folder: str, wanted: Sequence[str], names: Sequence[str], top: Path) -> Iterator[Entry]:
    lowered = {name.lower(): name for name in names}
    listed = [local(Path(folder, name)) for low, name in lowered.items() if low.endswith(".trans.txt")]
    texts = {key: text for file in listed for _, key, text in keyed_lines(file)}
    for name in wanted:
        key, path = stem(name), os.path.join(folder, name)
        values: dict[str, object] = {"features" if suffix_kind(name) == "array" else "audio": FileBytes(path)}
        if key in texts:
            values |= {"text": texts[key], "speaker": key.partition("-")[0]}
        elif beside := next((lowered[low] for suffix in _SIDECARS if (low := key.lower() + suffix) in lowered), None):
            values["text"] = " ".join(line for _, line in lines(local(Path(folder, beside))))
        yield Entry(key, path, values, os.path.splitext(os.path.relpath(path, top))[0])


def _walk(top: str, seen: frozenset[str] = frozenset()) -> Iterator[tuple[str, list[str]]]:
    """Folders with their files, in name order, following links but not their loops."""
    try:
        entries = sorted(
            (entry for entry in os.scandir(top) if not entry.name.startswith((".", "__MACOSX"))),
            key=lambda entry: entry.name,
        )
    except OSError as error:
        raise ShardError(f"Cannot list {top}: {error.strerror}. Check its permissions.") from error
    yield top, [entry.name for entry in entries if not entry.is_dir()]
    seen |= {os.path.realpath(top)}
    for entry in entries:
        if entry.is_dir() and os.path.realpath(entry.path) not in seen:
            yield from _walk(entry.path, seen)


def _read(path: Path, context: Context) -> Iterator[Entry]:
    path = path.absolute()
    if not path.is_dir():
        beside = [path.stem + suffix for suffix in _SIDECARS if path.with_name(path.stem + suffix).exists()]
        yield from _entries(str(path.parent), [path.name], beside, path.parent.parent)
        return
    for kind in ("audio", "array"):  # Arrays count only where there is no audio.
        found = False
        for folder, names in _walk(str(path)):
            wanted = [name for name in names if suffix_kind(name) == kind]
            found |= bool(wanted)
            yield from _entries(folder, wanted, names, path) if wanted else ()
        if found:
            if tables := [
                name for name in sorted(os.listdir(path)) if name.lower().endswith((".csv", ".tsv", ".jsonl"))
            ]:
                context.notices.append(
                    f"{path} also holds {', '.join(tables)}. To keep its columns, convert that table instead."
                )
            return


read = each(_read)
