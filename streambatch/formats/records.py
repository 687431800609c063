"""The records in JSON lines, and in documents of JSON or YAML. Each comes with its place, for messages."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.kinds import suffix_kind
from streambatch.formats.names import KNOWN_NAMES, SPEAKER_NAMES
from streambatch.formats.small import parse_json
from streambatch.formats.tables import Rows, plain_name
from streambatch.formats.textfiles import lines, raw_lines
from streambatch.formats.yamlfiles import is_yaml, yaml_values
from streambatch.storage.files import File

Records = Iterator[tuple[str, Any]]

_WRAPPERS = ("data", "samples", "examples", "utterances", "items", "rows", "audios")
_ESPNET_WRAPPER = "utts"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")  # As JSON escapes one.


def _parsed(where: str, text: str, *, is_document: bool = False) -> Any:
    try:
        value = parse_json(text, distinct=is_document)
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except ExampleError as error:
        raise ShardError(f"{where}: {error}") from None
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ShardError(f"{where}: {half!a} is only half of a character, so it is no text. Remove it.") from None
    return value


def _is_one_document(file: File) -> bool:
    """Whether a JSON file is a list, or an object over several lines. A first line that is merely cut is not."""
    start = (line for _, line in lines(file))
    first = next(start, "")
    if first.startswith("["):
        return not (first.endswith("]") and next(start, "").startswith("["))  # Else each line is a list.
    if not first.startswith("{") or first.endswith("}"):
        return False
    return first == "{" or not next(start, "").startswith("{")


def _whole(file: File) -> Any:
    return _parsed(file.name, "".join(raw_lines(file)), is_document=True)


def _first_line(file: File) -> tuple[str, str]:
    return next(lines(file), ("", ""))


def sole_object(file: File) -> tuple[str, dict[str, Any]] | None:
    """The object that is all of a file. It may be one record, or hold many."""
    if is_yaml(file.name):
        start = list(itertools.islice(yaml_values(file), 2))
        where, value, is_item = start[0] if len(start) == 1 else ("", None, False)
        return (where, value) if isinstance(value, dict) and not is_item else None
    where, first = _first_line(file)
    if not first.startswith("{"):
        return None
    if _is_one_document(file):
        return where, _whole(file)
    is_one_line = len(list(itertools.islice(lines(file), 2))) == 1
    return (where, _parsed(where, first, is_document=True)) if is_one_line else None


def numbered(name: str, values: list[Any]) -> Records:
    return ((f"{name}: entry {number}", value) for number, value in enumerate(values, 1))


def listed_records(file: File) -> Records:
    """The lines or list items of a file that is no `sole_object`."""
    if is_yaml(file.name):
        return ((where, value) for where, value, _ in yaml_values(file))
    if _is_one_document(file):
        return numbered(file.name, _whole(file))
    return ((where, _parsed(where, line)) for where, line in lines(file))


def wrapped_rows(data: dict[str, Any]) -> list[Any] | None:
    """The list in a document such as {"version": 1, "data": [...]}. One beside a clip or a speaker is a record's."""
    for name, value in data.items():
        if type(value) is str and (
            plain_name(name) in SPEAKER_NAMES or ("." in value and suffix_kind(value) == "audio")
        ):
            return None
    lists = [data[name] for name in _WRAPPERS if isinstance(data.get(name), list)]
    return lists[0] if len(lists) == 1 and all(isinstance(row, dict | list) for row in lists[0]) else None


def _is_one_record(data: dict[str, Any]) -> bool:
    others = [name for name, value in data.items() if not isinstance(value, dict)]
    return 2 * len(others) > len(data) or any(plain_name(name) in KNOWN_NAMES for name in others)


def records_in(name: str, where: str, data: dict[str, Any]) -> Records:
    """Those of a `sole_object`: the list that it wraps, the objects that it has by key, or else itself."""
    if (rows := wrapped_rows(data)) is not None:
        yield from numbered(name, rows)
    elif len(data) == 1 and isinstance(inner := data.get(_ESPNET_WRAPPER), dict):
        yield from records_in(name, where, inner)
    elif _is_one_record(data):
        yield where, data
    else:
        for key, row in data.items():
            yield f"{name}: entry {key!r}", {"id": key, **row} if isinstance(row, dict) else row


def as_objects(records: Records) -> Rows:
    for where, value in records:
        if not isinstance(value, dict):
            raise ShardError(
                f"{where}: it is {value!r:.40}, not an object with named values. Write one for each example."
            )
        yield where, value


def json_rows(file: File) -> Rows:
    """The objects of a JSON-lines file, of one list, or of one object that maps keys to objects."""
    sole = sole_object(file)
    yield from as_objects(records_in(file.name, *sole) if sole else listed_records(file))
