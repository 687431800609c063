"""How well-known corpora lie once they are unpacked. To add one, add a row to `LAYOUTS`."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from streambatch.errors import ShardError
from streambatch.fields.supervisions import Segment
from streambatch.formats.textfiles import festival_prompts, keyed_lines, lines, whole_text
from streambatch.storage.files import File

_AISHELL_TRANSCRIPTS = "transcript/aishell_transcript_v0.8.txt"
_TIMIT_RATE = 16_000
_TIMIT_SPAN = re.compile(r"(\d+)\s+(\d+)\s+(.*)")


def _timit_text(file: File) -> str:
    """Some copies of the corpus have lost the two sample numbers."""
    text = whole_text(file)
    span = _TIMIT_SPAN.fullmatch(text)
    return span[3] if span else text


def _timit_segments(file: File) -> list[Segment]:
    segments = []
    for where, line in lines(file):
        span = _TIMIT_SPAN.fullmatch(line)
        if span is None:
            raise ShardError(f"{where}: {line!r:.60} is not two sample numbers and a label. Correct it.")
        first = int(span[1])
        count = int(span[2]) - first
        segments.append({"start": first / _TIMIT_RATE, "duration": count / _TIMIT_RATE, "text": span[3]})
    return segments


@dataclass(frozen=True)
class Sidecar:
    """A file that holds one field of one clip."""

    path: str  # From the clip's folder. It may name {stem} and the groups of its layout.
    field: str
    parse: Callable[[File], Any] = whole_text

    @property
    def fields(self) -> tuple[str]:
        return (self.field,)


@dataclass(frozen=True, eq=False)
class Transcripts:
    """A file with a line for each clip: its stem, and then its fields with tabs between."""

    path: str  # As a sidecar's. A name may start with `*`.
    fields: Mapping[str, Callable[[str], Any]]
    read: Callable[[File], Iterator[tuple[str, str, str]]] = keyed_lines


@dataclass(frozen=True)
class Layout:
    name: str
    clip: str  # How a clip's path ends, without suffix and in any case. Groups are fields, unless they start with `_`.
    labels: tuple[Sidecar | Transcripts, ...] = ()  # Of several that give one field, the first counts.
    needs_labels: bool = False  # Whether the names say so little that the first of `labels` must exist.
    has_copies: bool = False  # Whether `a.WAV.wav` beside `a.WAV` is the same clip in another encoding.

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(rf"/{self.clip}$", re.IGNORECASE)


_TIMIT_LABELS = (
    Sidecar("{stem}.txt", "text", _timit_text),
    Sidecar("{stem}.wrd", "words", _timit_segments),
    Sidecar("{stem}.phn", "phones", _timit_segments),
)

# The first that fits a folder is its layout.
LAYOUTS = (
    Layout(
        "LibriSpeech",
        r"(?:(?P<speaker>[^/-]+)-)?[^/]*",
        (Transcripts("*.trans.txt", {"text": str}),),
        needs_labels=True,
    ),
    Layout(
        "LibriTTS",
        r"(?P<_chapter>(?P<speaker>\d+)_\d+)_\d{6}_\d{6}",
        (
            Sidecar("{stem}.normalized.txt", "text"),
            Sidecar("{stem}.original.txt", "original_text"),
            Transcripts("{_chapter}.trans.tsv", {"original_text": str, "text": str}),
        ),
    ),
    Layout(
        "VCTK",
        r"(?P<speaker>[ps]\d+)/(?P<_prompt>(?P=speaker)_\d+)(?:_(?P<microphone>mic\d))?",
        (Sidecar("../../txt/{speaker}/{_prompt}.txt", "text"),),
    ),
    Layout("TIMIT", r"(?P<dialect>dr[1-8])/(?P<speaker>[^/]+)/[^/]+", _TIMIT_LABELS, has_copies=True),
    Layout(
        "TIMIT",
        r"(?:[^/]*_)??(?:(?P<speaker>[fm][a-z]{3}\d)[/_-])?s[aix]\d+",
        _TIMIT_LABELS,
        needs_labels=True,
        has_copies=True,
    ),
    Layout(
        "AISHELL-1",
        r"(?P<speaker>S\d+)/[^/]+",
        (Transcripts(f"../../../{_AISHELL_TRANSCRIPTS}", {"text": str}),),
        needs_labels=True,
    ),
    Layout(
        "MLS",
        r"audio/(?P<speaker>\d+)/\d+/\d+_\d+_\d+",
        (
            Transcripts("../../../transcripts.txt", {"text": str}),
            # The times are those in the audiobook that the clip was cut from.
            Transcripts("../../../segments.txt", {"source_url": str, "source_start": float, "source_end": float}),
        ),
    ),
    Layout(
        "Festival",
        r"(?:cmu_[a-z]+_(?P<speaker>[^/]+?)(?:_arctic)?/)?wav/[^/]+",
        (Transcripts("../etc/txt.done.data", {"text": str}, festival_prompts),),
        needs_labels=True,
    ),
    Layout("VoxCeleb", r"(?P<speaker>id\d+)/(?P<video_id>[^/]+)/\d{5}"),
)

# In any folder, for what its layout does not give.
SIDECARS = (
    Sidecar("{stem}.normalized.txt", "text"),
    Sidecar("{stem}.txt", "text"),
    Sidecar("{stem}.lab", "text"),
    Sidecar("{stem}.original.txt", "text"),
    Sidecar("{stem}.original.txt", "original_text"),
)


def keeps_its_archives(folder: Path) -> bool:
    """Whether the tars in or below a folder are AISHELL's, which stay beside the clips that come out of them."""
    tops = [folder.parent] if folder.name == "wav" else [folder, folder / "data_aishell"]
    return any((top / _AISHELL_TRANSCRIPTS).is_file() for top in tops)
