"""NIST's files of timed lines: RTTM, STM, CTM and UEM. A recording's lines become one list of segments."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from streambatch.corpus.sidefiles.request import Request
from streambatch.errors import ShardError
from streambatch.fields.supervisions import Segment
from streambatch.formats.locations import file_name
from streambatch.formats.textfiles import lines
from streambatch.manifests.entry import Entry
from streambatch.manifests.lookup import temporary_database
from streambatch.manifests.paths import stem
from streambatch.storage.files import File

RTTM_TYPES = frozenset([
    "SPEAKER", "SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER", "EDIT",
    "IP", "SU", "CB", "A/P",
])  # fmt: skip

_COMMENTS = (";", "#")
_ABSENT = ("<na>", "na", "n/a")
_UNNAMED = ("<NA>", "waveform")  # What pyannote calls a recording that was given no name.
_IGNORED = "ignore_time_segment_in_scoring"
_GAP = "inter_segment_gap"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_LATER_CHANNEL = re.compile(r"[B-Z]|0*([2-9]|[1-9]\d+)", re.IGNORECASE)  # Not the first, however one counts.
_DECLARED_LABEL = re.compile(r';;\s*LABEL\s+"([^"]*)"')
_DIGITS = 9  # Of a duration that is a difference, which would else end in rounding noise.
_RTTM_TAIL = 2  # After the speaker come a confidence and a lookahead time.

_RTTM = "SPEAKER key channel start duration <NA> <NA> speaker <NA> <NA>"
_STM = "key channel speaker start end [<labels>] text"
_CTM = "key channel start duration word [confidence [type [speaker]]]"
_UEM = "key channel start end"


class _Line(NamedTuple):
    where: str
    words: Sequence[str]

    def unlike(self, form: str, remedy: str = "Correct it. A name must not hold spaces.") -> ShardError:
        return ShardError(f"{self.where}: expected {form!r}, but found {' '.join(self.words)!r:.100}. {remedy}")

    def span(self, at: int, form: str, *, has_end: bool) -> Segment:
        """From the two times that start at the word `at`."""
        times = self.words[at : at + 2]
        if len(times) < 2 or not all(map(_is_number, times)):
            raise self.unlike(form)
        start, second = map(float, times)
        duration = round(second - start, _DIGITS) if has_end else second
        if not 0 <= duration < math.inf or math.isinf(start):
            raise self.unlike(form, "It ends before it starts, so correct its times.")
        return {"start": start, "duration": duration}


class _Timed(NamedTuple):
    where: str
    recording: str
    channel: str
    segment: Segment | None  # None for a line that only shows that the recording is known.


def _is_number(word: str) -> bool:
    return _NUMBER.fullmatch(word) is not None


def _is_absent(word: str) -> bool:
    return word.lower() in _ABSENT


def _lines(file: File) -> Iterator[_Line]:
    return (_Line(where, line.split()) for where, line in lines(file) if not line.startswith(_COMMENTS))


def _speaker_and_confidence(words: Sequence[str]) -> tuple[str, str | None]:
    """The words from an RTTM line's speaker on. What can be neither confidence nor time is a part of the name."""
    end = len(words)
    while end > max(len(words) - _RTTM_TAIL, 1) and (_is_absent(words[end - 1]) or _is_number(words[end - 1])):
        end -= 1
    name = [words[0], *itertools.takewhile(lambda word: word != "<NA>", words[1:end])]
    confidence = words[end] if len(name) == end < len(words) and _is_number(words[end]) else None
    return " ".join(name), confidence


def _rttm(file: File, request: Request) -> Iterator[_Timed]:
    doubtful = None  # A line in which a whole number could end the speaker's name, or be its confidence.
    has_confidences = False
    for line in _lines(file):
        kind = line.words[0].upper()
        if kind not in RTTM_TYPES or len(line.words) < 3:
            raise line.unlike(_RTTM, "Correct it, or start it with ';;' if it is a comment.")
        if kind != "SPEAKER":
            if kind != "SPKR-INFO":
                request.report.notice(f"In {request.title}, the {kind} lines are left out.")
            continue
        segment = line.span(3, _RTTM, has_end=False)
        if len(line.words) < 8 or _is_number(line.words[5]):
            raise line.unlike(_RTTM)
        segment["speaker"], confidence = _speaker_and_confidence(line.words[7:])
        if confidence is not None:
            segment["confidence"] = float(confidence)
            if confidence.isdecimal():
                doubtful = doubtful or line
            else:
                has_confidences = True
        recording = line.words[1]
        if recording in _UNNAMED and not request.main.knows(recording):
            recording = stem(file_name(file.location).removesuffix(".gz"))
        yield _Timed(line.where, recording, line.words[2], segment)
    if doubtful and not has_confidences:
        raise doubtful.unlike(
            _RTTM,
            "The last number could be a part of the speaker's name, or a confidence. End the line in '<NA> <NA>', or "
            "write a confidence with a decimal point.",
        )


def _labels_in(words: Sequence[str]) -> list[str]:
    """What the word after an STM line's times would be as labels."""
    word = words[5] if len(words) > 5 else ""
    return word[1:-1].split(",") if word.startswith("<") and word.endswith(">") else []


def _is_speech(words: Sequence[str]) -> bool:
    is_gap = words[2:3] == [_GAP] and len(words) <= 5 + bool(_labels_in(words))
    return not is_gap and _IGNORED not in map(str.lower, words[5:7])


def _stm(file: File, request: Request) -> Iterator[_Timed]:
    # A text may start with a word such as <unk>, so a lone label must be declared, or every line must have one.
    declared = {found[1] for _, line in lines(file) if (found := _DECLARED_LABEL.match(line))}
    are_labelled = all(_labels_in(line.words) for line in _lines(file) if _is_speech(line.words))
    for line in _lines(file):
        words = line.words
        segment = line.span(3, _STM, has_end=True)
        if words[3].isdecimal() and len(words) > 5 and all("." in word and _is_number(word) for word in words[4:6]):
            raise line.unlike(_STM)
        if not _is_speech(words):
            request.report.notice(f"In {request.title}, gaps and segments that are marked {_IGNORED} are left out.")
            yield _Timed(line.where, words[0], words[1], None)
            continue
        labels = _labels_in(words)
        has_labels = are_labelled or len(labels) > 1 or not declared.isdisjoint(labels)
        segment |= {"speaker": words[2], "text": " ".join(words[6 if has_labels else 5 :])}
        if has_labels:
            segment["labels"] = labels
        yield _Timed(line.where, words[0], words[1], segment)


def _ctm(file: File, _request: Request) -> Iterator[_Timed]:
    for line in _lines(file):
        words = line.words
        if words[2:3] == ["*"]:
            raise line.unlike(_CTM, "Alternatives are not read, so keep only one of them.")
        segment = line.span(2, _CTM, has_end=False)
        notes = dict(zip(("confidence", "type", "speaker"), words[5:], strict=False))
        notes = {name: word for name, word in notes.items() if not _is_absent(word)}
        if not 5 <= len(words) <= 8 or not _is_number(notes.get("confidence", "1")):
            raise line.unlike(_CTM)
        segment |= {"text": words[4], **notes}
        if "confidence" in notes:
            segment["confidence"] = float(notes["confidence"])
        yield _Timed(line.where, words[0], words[1], segment)


def _uem(file: File, _request: Request) -> Iterator[_Timed]:
    for line in _lines(file):
        if len(line.words) != len(_UEM.split()):
            raise line.unlike(_UEM)
        yield _Timed(line.where, line.words[0], line.words[1], line.span(2, _UEM, has_end=True))


class TimedFormat(NamedTuple):
    field: str  # Unless the join has a name.
    read: Callable[[File, Request], Iterator[_Timed]]


TIMED = {
    "rttm": TimedFormat("supervisions", _rttm),
    "stm": TimedFormat("supervisions", _stm),
    "ctm": TimedFormat("supervisions", _ctm),
    "uem": TimedFormat("regions", _uem),
}


def _key_of(timed: _Timed, request: Request) -> str:
    """Kaldi makes each side of a call a recording of its own, such as sw02001-A."""
    main = request.main
    if timed.recording in main.numbers or not timed.channel.isalpha():
        return timed.recording
    sides = (f"{timed.recording}{mark}{timed.channel}" for mark in "-_")
    return next(filter(main.knows, sides), timed.recording)


def is_later_channel(label: str) -> bool:
    return _LATER_CHANNEL.fullmatch(label) is not None


def timed_entries(format: str, request: Request) -> Iterator[Entry]:
    """One for each recording of each file. Segments say their channel, unless all have the first."""
    field, read = TIMED[format]
    channels = set()
    schema = "CREATE TABLE t (file INT, key TEXT, place TEXT, channel TEXT, segment TEXT)"
    with contextlib.closing(temporary_database(schema)) as database:  # A recording's lines may lie anywhere.
        for number, file in enumerate(request.files):
            for timed in read(file, request):
                channels.add(timed.channel)
                row = (number, _key_of(timed, request), timed.where, timed.channel, json.dumps(timed.segment))
                database.execute("INSERT INTO t VALUES (?, ?, ?, ?, ?)", row)
        tells_channels = len(channels) > 1 or any(map(is_later_channel, channels))
        ordered = database.execute("SELECT * FROM t ORDER BY file, key, rowid")
        for (_, key), rows in itertools.groupby(ordered, lambda row: row[:2]):
            segments = []
            first = None
            for _, _, where, channel, text in rows:
                first = first or where
                if segment := json.loads(text):
                    segments.append({**segment, "channel": channel} if tells_channels else segment)
            yield Entry(key, str(first), {request.name or field: segments})
