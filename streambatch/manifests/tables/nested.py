"""Makes flat rows of JSON objects that nest their segments or their paths."""

from typing import Any

from streambatch.formats.tables import Rows
from streambatch.formats.textfiles import json_rows
from streambatch.manifests.tables.cells import names_clip
from streambatch.storage.files import File

_PATH_NAMES = ("path", "file", "files", "audio_filepath")  # In a cell that is a JSON object.


def _segments(row: dict[str, Any]) -> list[dict[str, Any]]:
    """GigaSpeech and WenetSpeech list recordings, each with the segments that are the examples."""
    segments = row.get("segments")
    if not isinstance(segments, list) or "aid" not in row:
        return [row]
    shared = {name: value for name, value in row.items() if name != "segments"}
    return [shared | segment if isinstance(segment, dict) else shared for segment in segments]


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """A cell such as {"file": "a.wav", "start": 0} under `wav` becomes the columns `wav` and `wav_start`."""
    if dict not in map(type, row.values()):
        return row
    flat = {}
    for name, value in row.items():
        inner = next((inner for inner in _PATH_NAMES if _holds_clips(value, inner)), None)
        if inner is None:
            flat[name] = value
            continue
        flat[name] = value[inner]
        flat |= {f"{name}_{other}": item for other, item in value.items() if other != inner}
    return flat


def _holds_clips(value: Any, name: str) -> bool:
    if not isinstance(value, dict):
        return False
    inner = value.get(name)
    return names_clip(inner[0] if isinstance(inner, list) and inner else inner)


def flat_json_rows(file: File) -> Rows:
    for where, row in json_rows(file):
        for own in _segments(row):
            yield where, _flattened(own)
