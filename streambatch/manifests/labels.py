"""The text and speaker that timed segments amount to."""

from typing import Any

from streambatch.fields.supervisions import Segment


def labels_of(segments: list[Segment]) -> dict[str, Any]:
    """The text of all supervisions, and their speaker if there is only one."""
    texts = [segment["text"] for segment in segments if segment.get("text")]
    speakers = {segment.get("speaker") for segment in segments}
    return {"text": " ".join(texts), "speaker": speakers.pop() if len(speakers) == 1 else None}
