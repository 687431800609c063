"""The text and the labels that timed segments amount to."""

from collections.abc import Mapping, Sequence
from typing import Any

from streambatch.fields.supervisions import Segment

_LABELS = ("language", "gender")


def shared(segments: Sequence[Mapping[str, Any]], name: str) -> Any:
    """The value that all of them have, if there is one."""
    values = [segment.get(name) for segment in segments]
    return values[0] if values and values.count(values[0]) == len(values) else None


def labels_of(segments: list[Segment]) -> dict[str, Any]:
    """The text of all supervisions, and their speaker, language and gender where there is only one."""
    texts = [segment["text"] for segment in segments if segment.get("text")]
    labels = {name: shared(segments, name) for name in _LABELS if any(name in segment for segment in segments)}
    return {"text": " ".join(texts), "speaker": shared(segments, "speaker"), **labels}
