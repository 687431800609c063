"""YAML as plain data. Only the safe loader's parser runs, so no tag constructs anything.

Scalars are typed here, since YAML 1.1 makes False of the text `no`, and numbers of the ids `007` and `19_198`.
"""

from collections.abc import Iterator
from typing import Any

from streambatch.errors import ShardError, need
from streambatch.formats.names import SPEAKER_NAMES, TABLE_KEYS, TEXT_NAMES
from streambatch.formats.tables import is_number, number_in
from streambatch.formats.textfiles import raw_lines
from streambatch.storage import bounds
from streambatch.storage.files import File

YAML_SUFFIXES = (".yaml", ".yml")

_AS_WRITTEN = frozenset([*TEXT_NAMES, *SPEAKER_NAMES, *TABLE_KEYS])
_NULLS = ("", "~", "null", "Null", "NULL")
_CONSTANTS = {"true": True, "false": False, ".nan": float("nan"), ".inf": float("inf"), "-.inf": -float("inf")}
_PLAIN_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")))
_MERGE = "<<"


def is_yaml(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(YAML_SUFFIXES)


class _Stream:
    """The file as the parser reads one, so that it is decoded as all text is."""

    def __init__(self, file: File) -> None:
        self.name = file.name  # For its messages.
        self._lines = raw_lines(file)

    def read(self, _size: int) -> str:
        return next(self._lines, "")


def _events(file: File) -> Iterator[Any]:
    yaml = need("yaml", "yaml")
    try:
        yield from yaml.parse(_Stream(file), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise ShardError(f"{file.name} is not valid YAML ({' '.join(str(error).split())}). Correct it.") from None


def _kind(event: Any) -> str:
    return type(event).__name__


def _scalar(event: Any, name: str) -> Any:
    text = event.value
    if event.style or event.tag:
        return text
    if text in _NULLS:
        return None
    if name.lower() in _AS_WRITTEN:
        return text
    return number_in(text) if is_number(text) else _CONSTANTS.get(text.lower(), text)


class _Reading:
    def __init__(self, file: File) -> None:
        self._name = file.name
        self._events = _events(file)
        self._anchored: dict[str, Any] = {}
        self._open_anchors = 0

    def _where(self, event: Any) -> str:
        return f"{self._name}:{event.start_mark.line + 1}"

    def _refusal(self, event: Any, why: str) -> ShardError:
        return ShardError(f"{self._where(event)}: {why}")

    def _until(self, end: str) -> Iterator[Any]:
        for event in self._events:
            if _kind(event) == end:
                return
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key in self._until("MappingEndEvent"):
            if _kind(key) != "ScalarEvent":
                raise self._refusal(key, "a name is no plain text. Write it out.")
            if key.value in values:
                raise self._refusal(key, f"the name {key.value!r} comes twice, so a value would be lost. Rename one.")
            values[key.value] = self._value(next(self._events), depth + 1, key.value)
        if isinstance(values.get(_MERGE), dict):
            defaults: dict[str, Any] = values.pop(_MERGE)
            return defaults | values
        return values

    def _built(self, event: Any, depth: int, name: str) -> Any:
        if event.tag not in _PLAIN_TAGS:
            raise self._refusal(event, f"the tag {event.tag!r} is never loaded. Write it with yaml.safe_dump.")
        if _kind(event) == "ScalarEvent":
            return _scalar(event, name)
        if depth >= bounds.JSON_DEPTH:
            raise self._refusal(event, f"it is nested over {bounds.JSON_DEPTH} levels deep. Flatten it.")
        if _kind(event) == "MappingStartEvent":
            return self._mapping(depth)
        return [self._value(item, depth + 1, name) for item in self._until("SequenceEndEvent")]

    def _value(self, event: Any, depth: int, name: str = "") -> Any:
        if event.anchor is None:
            return self._built(event, depth, name)
        if _kind(event) == "AliasEvent":
            # Aliases of aliases let a few lines stand for gigabytes.
            if self._open_anchors or event.anchor not in self._anchored:
                raise self._refusal(event, f"*{event.anchor} is unknown, or lies inside an anchor. Write it out.")
            return self._anchored[event.anchor]
        self._open_anchors += 1
        value = self._built(event, depth, name)
        self._open_anchors -= 1
        self._anchored[event.anchor] = value
        return value

    def values(self) -> Iterator[tuple[str, Any, bool]]:
        for top in self._events:
            if _kind(top) == "SequenceStartEvent":
                for item in self._until("SequenceEndEvent"):
                    yield self._where(item), self._value(item, 1), True
            elif _kind(top) in ("MappingStartEvent", "ScalarEvent") and (value := self._value(top, 0)) is not None:
                yield self._where(top), value, False


def yaml_values(file: File) -> Iterator[tuple[str, Any, bool]]:
    """Each document, or one by one the items of a document that is a list. The flag tells that it is an item."""
    return _Reading(file).values()
