"""Side files without keys, such as HuBERT's `.km`. Line N belongs to example N, or a file to that of its name."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streambatch.corpus.shards import StoredShards
from streambatch.corpus.sidefiles.request import Main, Request
from streambatch.errors import OptionError, ShardError
from streambatch.formats.folders import FINISHED, is_written_in_order
from streambatch.formats.locations import file_name, find_companion, sibling
from streambatch.formats.names import FAIRSEQ_TARGETS
from streambatch.formats.textfiles import count_lines, keyed_lines, raw_lines, whole_text
from streambatch.manifests.entry import Entry
from streambatch.manifests.paths import stem
from streambatch.storage.files import File

OWN_FILE_SUFFIXES = (".txt", ".lab", *(f".{suffix}" for suffix in FAIRSEQ_TARGETS))

_TELLING_LINES = 10  # In fewer, the first units could all differ by chance, and so pass for numbered keys.


def _field(file: File) -> str:
    name = file_name(file.location).lower().removesuffix(".gz")
    return FAIRSEQ_TARGETS.get(name.rpartition(".")[2], "text")


def _value(where: str, text: str, field: str) -> Any:
    if field != "units":
        return text
    try:
        return np.array(text.split(), np.int64)
    except (ValueError, OverflowError):
        raise ShardError(f"{where}: units must be whole numbers, but the line is {text!r:.80}. Correct it.") from None


def _has_keys(request: Request) -> bool:
    """Whether each line starts with a key of its own after all, as ESPnet writes them."""
    firsts = set()
    has_values = False
    for _, first, rest in itertools.chain.from_iterable(map(keyed_lines, request.files)):
        if first in firsts:
            return False
        firsts.add(first)
        has_values = has_values or bool(rest)
    if len(firsts) < _TELLING_LINES and all(map(str.isdecimal, firsts)):
        return False
    return has_values and 2 * len(firsts & request.main.numbers.keys()) > len(request.main.keys)


def _is_in_order(main: Main) -> bool:
    """Shards that another program wrote are in the only order that is known."""
    if not any(listing.ours and listing.format != "manifest" for listing in main.shards.listings):
        return True
    locations = {sibling(file.location, FINISHED) for file in main.shards.files}
    records = (find_companion(location, main.shards.storage) for location in locations)
    return all(record and is_written_in_order(record) for record in records)


def _check_order(request: Request) -> None:
    shards = request.main.shards
    if not _is_in_order(request.main):
        raise OptionError(
            f"{request.title} has no keys, so it is joined by line. But `convert` has shuffled {shards.name}, or no "
            f"{FINISHED} says that it has not. Join it to the list that it was made for, convert that with "
            "--no-shuffle, or start each line with its key."
        )
    if isinstance(shards, StoredShards) and shards.format == "folder":
        request.report.notice(f"{request.title} is joined by line, to the files of {shards.name} sorted by name.")


def _all_lines(request: Request) -> Iterator[tuple[File, int, str]]:
    for file in request.files:
        for number, line in enumerate(raw_lines(file), 1):
            yield file, number, line.strip()


def lined_entries(request: Request) -> Iterator[Entry]:
    field = _field(request.files[0])
    name = request.name or field
    if _has_keys(request):
        for where, key, text in itertools.chain.from_iterable(map(keyed_lines, request.files)):
            yield Entry(key, where, {name: _value(where, text, field)})
        return
    _check_order(request)
    count_lines(request.title, request.files).require(len(request.main.keys), request.main.shards.name)
    for key, (file, number, text) in zip(request.main.keys, _all_lines(request), strict=False):
        where = f"{file.name}:{number}"
        yield Entry(key, where, {name: _value(where, text, field)})


def are_named_by_keys(files: Sequence[File], main: Main) -> bool:
    """Whether each example has a file of its own. Those that ranks write could be called like a few examples."""
    names = [file_name(file.location) for file in files]
    if len(names) < 2 or not all(name.lower().endswith(OWN_FILE_SUFFIXES) for name in names):
        return False
    return 2 * len(set(map(stem, names)) & main.numbers.keys()) > len(main.keys)


def own_file_entries(request: Request) -> Iterator[Entry]:
    for file in request.files:
        field = _field(file)
        text = whole_text(file)
        yield Entry(stem(file_name(file.location)), file.name, {request.name or field: _value(file.name, text, field)})
