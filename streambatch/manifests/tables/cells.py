"""What a cell looks like it names."""

import re
from typing import Any

from streambatch.formats.kinds import AUDIO_SUFFIXES

_AUDIO = tuple(f".{suffix}" for suffix in AUDIO_SUFFIXES)
_TEXT_FILES = (".txt", ".lab")
_LONGEST_PATH = 4096

PLACEHOLDER = re.compile(r"^(\$\{?\w+\}?|\{\w+\})[/\\]")  # SpeechBrain's $data_folder and {data_root}.
RANGED = re.compile(r"(?P<path>.+\.\w+):(?P<start>\d+):(?P<count>\d+)")  # fairseq's bytes of a zip, or samples.
IN_ARK = re.compile(r"(?P<path>.+\.ark):(?P<offset>\d+)")


def file_in(cell: str) -> str:
    """The file that a cell names, without what says where in it the value lies."""
    name = cell.strip()
    if name.startswith(("$", "{")):
        name = PLACEHOLDER.sub("", name)
    if name[-1:].isdigit() and (inside := RANGED.fullmatch(name) or IN_ARK.fullmatch(name)):
        return inside["path"]
    return name


def file_kind(cell: Any) -> str | None:
    """One of "audio", "array" and "text", for a cell that names such a file. A zip or archive counts as audio."""
    if type(cell) is not str or "." not in cell or len(cell) > _LONGEST_PATH:
        return None
    name = file_in(cell).lower()
    if name.endswith(_AUDIO):
        return "audio"
    if name.endswith(".npy"):
        return "array"
    if name.endswith((".zip", ".ark")) and not cell.lower().endswith((".zip", ".ark")):
        return "audio"
    return "text" if name.endswith(_TEXT_FILES) else None


def names_clip(cell: Any) -> bool:
    return file_kind(cell) in ("audio", "array")


def names_clips(cell: Any) -> bool:
    """Whether it is a path, or a list of them."""
    return names_clip(cell[0] if isinstance(cell, list) and cell else cell)


def holds_clips(cell: Any) -> bool:
    """At any depth. Only lists of objects are searched, since one of numbers may be long."""
    if isinstance(cell, dict):
        return any(map(holds_clips, cell.values()))
    if isinstance(cell, list) and cell and isinstance(cell[0], dict):
        return any(map(holds_clips, cell))
    return names_clips(cell)
