"""Small values: text, numbers and JSON."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from streambatch.errors import ExampleError
from streambatch.formats.kinds import Kind
from streambatch.storage import bounds
from streambatch.storage.files import Blob

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def parse_text(data: Any) -> str:
    try:
        return str(data, "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ExampleError(f"it is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.") from None


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(bounds.JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True


def _too_deep() -> ExampleError:
    return ExampleError(f"its JSON is nested over {bounds.JSON_DEPTH} levels deep. Flatten it.")


def _with_distinct_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ExampleError(f"an object has the name {name!r} twice, so one of its values would be lost. Rename one.")
    return values


def parse_json(text: str, *, distinct: bool = False) -> Any:
    """With `distinct`, no object may have a name twice."""
    try:
        value = json.loads(text, object_pairs_hook=_with_distinct_names if distinct else None)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ExampleError(f"it is not valid JSON ({error}). Write it again.") from None
    brackets = text.count("[") + text.count("{")
    if brackets > bounds.JSON_DEPTH and _is_too_deep(value):
        raise _too_deep()
    return value


def refuse_large(blob: Blob) -> None:
    if blob.size > bounds.TEXT_BYTES:
        raise ExampleError(f"it has {blob.size:,} bytes, over the {bounds.TEXT_BYTES:,} of a text value. Use sb.Bytes.")


def decode_small(blob: Blob, kind: Kind, *, exact: bool) -> Any:
    """A text, number or JSON member. Unless `exact`, the line end that editors add is not part of a text."""
    refuse_large(blob)
    data = blob.view()
    text = parse_text(data)
    if exact and data[:3] == codecs.BOM_UTF8:
        text = f"\ufeff{text}"
    if kind == "json":
        return parse_json(text)
    if kind == "number" and _PLAIN_INTEGER.fullmatch(text.strip()):  # So that `007` stays as it is.
        return int(text)
    return text if exact else text.rstrip("\r\n")


def follow(value: Any, path: str) -> Any:
    """The value at a path such as `a.b` or `a:0`, or None."""
    while path and value is not None:
        if isinstance(value, Mapping) and path in value:
            return value[path]
        step, *rest = re.split("[.:]", path, maxsplit=1)
        if isinstance(value, Mapping):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = None
        path = "".join(rest)
    return value
