"""Tells the format of a side file, from its name or else from its first lines."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence

from streambatch.corpus.sidefiles.keyed import kaldi_field, keyed_entries
from streambatch.corpus.sidefiles.lined import lined_entries, own_file_entries
from streambatch.corpus.sidefiles.request import Request
from streambatch.corpus.sidefiles.tables import table_entries
from streambatch.corpus.sidefiles.timed import RTTM_TYPES, TIMED, timed_entries
from streambatch.errors import OptionError
from streambatch.formats.locations import file_name
from streambatch.formats.names import FAIRSEQ_TARGETS
from streambatch.formats.tables import TITLE_LINES, is_quoted_words
from streambatch.formats.textfiles import is_festival, lines
from streambatch.formats.yamlfiles import YAML_SUFFIXES
from streambatch.manifests.entry import Entry
from streambatch.manifests.tables.cells import names_clip
from streambatch.manifests.tables.opening import is_document
from streambatch.storage.files import File

TABLE = "table"
KALDI = "kaldi"
BY_LINE = "parallel"
BY_FILE = "files"

_TABLE_SUFFIXES = (".csv", ".tsv", ".psv", ".jsonl", ".json", ".ndjson", *YAML_SUFFIXES)
_PLAIN_SUFFIXES = ("", ".txt")
_PART_NUMBER = re.compile(r"\.(rank|part)?[_-]?\d+$")  # As in hyp.jsonl.0.
_TIMES = re.compile(r"(\S+\s+){1,3}\d+(\.\d+)?\s+\d+\.\d+(\s|$)")
_CELLS = re.compile(r"[^\s,;|]*[,;|]|[^\t]*\t[^\t]*\t")


def suffix_of_part(name: str) -> str:
    return os.path.splitext(_PART_NUMBER.sub("", name.lower().removesuffix(".gz")))[1]


def side_kind_by_name(name: str) -> str | None:
    suffix = suffix_of_part(name)
    if suffix in _TABLE_SUFFIXES:
        return TABLE
    if suffix.removeprefix(".") in FAIRSEQ_TARGETS and not name.lower().startswith("text."):
        return BY_LINE
    # Kaldi's recipes call them `stm` and `ref_rttm`.
    last_word = suffix.removeprefix(".") or re.split(r"[^a-z]", name.lower().removesuffix(".gz"))[-1]
    is_kaldi = kaldi_field(name) is not None
    if last_word in TIMED and (suffix or not is_kaldi):
        return last_word
    return KALDI if is_kaldi else None


def _unknown(file: File, line: str) -> OptionError:
    return OptionError(
        f"Cannot tell the format of {file.name}, which starts with {line!r:.100}. For RTTM, STM, CTM or UEM, give it "
        "that suffix. If each line is a key and a text, name the join, as in join={'text': ...}. Else give it as "
        "sb.Source(..., columns=['key', ...]) for a table, or with format='parallel' to join it by line."
    )


def kind_of(file: File, *, is_named: bool) -> str | None:
    """None for an empty file whose name does not tell."""
    name = file_name(file.location)
    kind = side_kind_by_name(name)
    if kind not in (None, KALDI):
        return kind
    start = [line for _, line in itertools.islice(lines(file), TITLE_LINES) if not line.startswith(";;")]
    if not start:
        return kind

    def holds_in_most(test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(line)) for line in start) > len(start)

    if is_document(file) or is_festival(file) or is_quoted_words(start[0]):
        return TABLE
    if holds_in_most(lambda line: line.split()[0] in RTTM_TYPES):
        return "rttm"
    if kind:
        return kind
    if holds_in_most(_CELLS.match) or (is_named and names_clip(start[-1].split()[0])):
        return TABLE
    if is_named or (suffix_of_part(name) in _PLAIN_SUFFIXES and not holds_in_most(_TIMES.match)):
        return KALDI
    raise _unknown(file, start[0])


def one_kind(files: Sequence[File], *, is_named: bool) -> str:
    """That of all these parts of one side."""
    kinds = {kind: file for file in files if (kind := kind_of(file, is_named=is_named))}
    if len(kinds) > 1:
        one, other, *_ = kinds.values()
        raise OptionError(
            f"{one.name} and {other.name} differ in format, so they cannot be parts of one side. "
            "Join each on its own, as in join=[one, other]."
        )
    return next(iter(kinds), KALDI)


def side_entries(kind: str, request: Request) -> Iterator[Entry]:
    if kind in TIMED:
        return timed_entries(kind, request)
    readers = {TABLE: table_entries, KALDI: keyed_entries, BY_LINE: lined_entries, BY_FILE: own_file_entries}
    return readers[kind](request)
