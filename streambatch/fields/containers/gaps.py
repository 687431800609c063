"""Finds where audio begins after tags, padding and junk."""

from streambatch.fields.containers import mpeg
from streambatch.fields.containers.common import TAG_MARKS, after_tags, next_file, section, starts_file
from streambatch.storage.files import Blob

_LONGEST_PADDING = 1 << 16


def first_frame(blob: Blob) -> int:
    """Where MPEG frames start, past any padding. 0 if none are found."""
    if mpeg.is_frame(blob.read(0, 4)):
        return 0
    return mpeg.next_run(blob.read(0, _LONGEST_PADDING), 0) or 0


def next_audio(blob: Blob, at: int) -> int | None:
    """Where audio goes on after a file's end. MPEG frames must follow at once, as quiet samples can spell them."""
    at = after_tags(blob, at)
    if mpeg.is_frame(blob.read(at, 4)) and mpeg.next_run(blob.read(at, _LONGEST_PADDING), 0) == 0:
        return at
    return next_file(blob, at)


def audio_start(blob: Blob) -> int:
    """The place after leading tags, and after any padding that their sizes leave out."""
    start = after_tags(blob, 0)
    if starts_file(blob, start):
        return start
    if blob.read(start, 1) == b"\xff":  # MPEG or ADTS frames.
        return start
    following = blob.read(start, _LONGEST_PADDING)
    unpadded = following.lstrip(b"\0")
    if unpadded.startswith((b"\xff", *TAG_MARKS)):
        return after_tags(blob, start + len(following) - len(unpadded))
    return next_file(blob, start) or start + first_frame(section(blob, start))
