"""Kaldi's form of side file: a key, and the rest of the line."""

import re
from collections.abc import Iterator

from streambatch.corpus.sidefiles.request import Request
from streambatch.errors import ShardError
from streambatch.formats.locations import file_name
from streambatch.formats.names import KALDI_LABELS
from streambatch.formats.tables import number_in
from streambatch.formats.textfiles import keyed_lines
from streambatch.manifests.entry import Entry

_DURATIONS = "utt2dur"
_PART_NUMBER = re.compile(r"[._-]\d+$")


def kaldi_field(name: str) -> str | None:
    """The field that a file of this name holds, if the name is like one of Kaldi's."""
    name = _PART_NUMBER.sub("", name.lower().removesuffix(".gz"))
    if name == _DURATIONS:
        return "duration"
    if name.startswith("utt2"):
        return KALDI_LABELS.get(name, name.removeprefix("utt2"))
    return "text" if "text" in re.split(r"[^a-z]", name) or name.endswith(".trans.txt") else None


def _seconds(where: str, text: str) -> float | None:
    try:
        seconds = number_in(text)
    except ValueError:
        raise ShardError(f"{where}: expected a key and seconds, but found {text!r:.80}. Correct it.") from None
    return None if seconds is None else float(seconds)


def keyed_entries(request: Request) -> Iterator[Entry]:
    for file in request.files:
        usual = kaldi_field(file_name(file.location))
        if usual is None and request.name is None:
            request.report.notice(
                f"{request.title} is read as Kaldi text: a key, and then the field 'text'. To say so, or to call it "
                "otherwise, name the join, as in join={'text': ...}."
            )
        field = request.name or usual or "text"
        for where, key, text in keyed_lines(file):
            yield Entry(key, where, {field: _seconds(where, text) if usual == "duration" else text})
