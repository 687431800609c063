"""Which of Lhotse's manifests a source stands for."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from streambatch.errors import OptionError, ShardError
from streambatch.formats.records import json_rows
from streambatch.formats.splits import split_words
from streambatch.formats.yamlfiles import YAML_SUFFIXES
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.lhotse.cuts import CUT_TYPES, is_recording
from streambatch.manifests.paths import name_of

Kind = Literal["cuts", "recordings", "supervisions"]

_NAMED = r".*(cuts|recordings|supervisions).*\.jsonl?(\.gz)?"
_ANY = r".*\.jsonl(\.gz)?"
_TRIED_FILES = 4  # Of those whose names say nothing, when a folder's format is sought.
_SHOWN_FILES = 3
_PIECE_NUMBER = re.compile(r"[._-]\d+(?=\.(jsonl?|tar)(\.gz)?$)")
_TIMING = frozenset(["id", "recording_id", "start", "duration"])
_OF_SUPERVISION = _TIMING | {"channel", "text", "language", "speaker", "gender", "custom", "alignment"}


class Chosen(NamedTuple):
    """Files whose rows are the examples. Supervisions come with the files of their recordings."""

    kind: Kind
    paths: Sequence[Path]
    recordings: Sequence[Path] = ()


def series_of(path: Path) -> str:
    """Equal for the numbered pieces of one manifest."""
    return _PIECE_NUMBER.sub(".*", str(path))


def shown(paths: Iterable[Path]) -> str:
    names = list(dict.fromkeys(Path(series_of(path)).name for path in paths))
    more = f" and {len(names) - _SHOWN_FILES:,} more" if len(names) > _SHOWN_FILES else ""
    return ", ".join(names[:_SHOWN_FILES]) + more


def _kind_of(path: Path, disk: Disk) -> Kind | None:
    if not name_of(path).endswith((".json", ".jsonl", *YAML_SUFFIXES)) or not disk.is_file(path):
        return None
    _, first = next(json_rows(disk.file(path)), ("", {}))
    if first.get("type") in CUT_TYPES:
        return "cuts"
    if is_recording(first):
        return "recordings"
    return "supervisions" if _TIMING <= first.keys() <= _OF_SUPERVISION else None


def _kind_if_sound(path: Path, disk: Disk) -> Kind | None:
    """For a file that may be anything."""
    try:
        return _kind_of(path, disk)
    except ShardError:
        return None


def is_lhotse(path: Path, disk: Disk) -> bool:
    candidates = [path]
    if disk.is_folder(path):
        candidates = disk.named_in(path, _NAMED) + disk.named_in(path, _ANY)[:_TRIED_FILES]
    return any(_kind_if_sound(candidate, disk) for candidate in candidates)


def _twin(path: Path, kind: Kind, other: Kind) -> Path:
    return path.with_name(path.name.replace(kind, other))


def leave_out(paths: Sequence[Path], why: str, context: Context) -> None:
    if paths:
        context.report.fates |= dict.fromkeys(map(series_of, paths), f"left out: {why}")
        context.report.notice(f"In {paths[0].parent}, {shown(paths)} is left out: {why}.")


def _paired(supervisions: list[Path], recordings: list[Path], context: Context) -> list[Chosen]:
    """By name if all names pair up, since the recordings of different pairs may share their ids."""
    twins = {path: _twin(path, "supervisions", "recordings") for path in supervisions}
    if not set(twins.values()) <= set(recordings):
        return [Chosen("supervisions", supervisions, recordings)]
    leave_out(sorted(set(recordings) - set(twins.values())), "it has no file of supervisions", context)
    return [Chosen("supervisions", [path], [twin]) for path, twin in twins.items()]


def _chosen(kinds: dict[Path, Kind], context: Context) -> list[Chosen]:
    """The cuts if there are any, else the supervisions, else the recordings."""
    cuts, supervisions, recordings = (
        [path for path in kinds if kinds[path] == kind] for kind in ("cuts", "supervisions", "recordings")
    )
    if cuts:
        leave_out(recordings + supervisions, f"the examples are the cuts in {shown(cuts)}", context)
        return [Chosen("cuts", cuts)]
    if not recordings:
        raise OptionError(f"{supervisions[0]} holds supervisions, but no audio. Give their recordings manifest too.")
    return _paired(supervisions, recordings, context) if supervisions else [Chosen("recordings", recordings)]


def _no_manifest(path: Path) -> OptionError:
    return OptionError(f"{path} holds none of Lhotse's cuts, recordings or supervisions. Name a manifest that does.")


def of_folder(folder: Path, context: Context, others: list[Path]) -> list[Chosen]:
    """Adds to `others` the JSON files that are no manifests."""
    disk = context.disk
    named = {path: _kind_of(path, disk) for path in disk.named_in(folder, _NAMED)}
    found = named | {path: _kind_if_sound(path, disk) for path in disk.named_in(folder, _ANY) if path not in named}
    kinds = {path: kind for path, kind in found.items() if kind}
    if not kinds:
        raise _no_manifest(folder)
    others += [path for path in found if path not in kinds]
    own = {path: kinds[path] for path in context.one_split(list(kinds))}
    if set(own.values()) == {"supervisions"}:  # The splits may share one file of recordings.
        own |= {path: kind for path, kind in kinds.items() if kind == "recordings" and not split_words(path.name)}
    context.report.fates |= {series_of(path): "left out: not of the split" for path in kinds if path not in own}
    if set(own.values()) == {"recordings"} and "supervisions" in kinds.values():
        context.report.notice(f"In {folder}, no file of supervisions is of the split, so recordings are read whole.")
    return _chosen(own, context)


def of_files(paths: Sequence[Path], context: Context) -> list[Chosen]:
    """Recordings that are given alone bring the supervisions beside them, and the other way round."""
    kinds: dict[Path, Kind] = {}
    for path in paths:
        if kind := _kind_of(path, context.disk):
            kinds[path] = kind
        elif next(json_rows(context.disk.file(path)), None):
            raise _no_manifest(path)
    given = set(kinds.values())
    if given in ({"recordings"}, {"supervisions"}):
        (kind,) = given
        other: Kind = "supervisions" if kind == "recordings" else "recordings"
        twins = [_twin(path, kind, other) for path in kinds]
        kinds |= {twin: other for twin in twins if _kind_of(twin, context.disk) == other}
    return _chosen(kinds, context) if kinds else []
