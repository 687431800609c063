"""Tells a folder's clips from its other files."""

import os
from collections import Counter
from collections.abc import Sequence

from streambatch.errors import ExampleError, MissingExtraError
from streambatch.fields import ffmpeg
from streambatch.formats.kinds import sniff, suffix_kind
from streambatch.manifests.disk import Disk, Folder
from streambatch.manifests.links.stored import opened_file
from streambatch.manifests.paths import without_suffix

HEAD_BYTES = 64
_TRIES = 32  # Once so many files of one suffix have been looked into and none was audio, the others are spared.


def starts_as_audio(head: bytes) -> bool:
    return suffix_kind(sniff(head)) == "audio" or ffmpeg.is_needed(head)


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


class ClipFinder:
    """A file with a suffix of audio is a clip, unopened. One whose suffix says nothing goes by its content."""

    def __init__(self, disk: Disk) -> None:
        self.lacks_ffmpeg = False  # Whether some file could not be judged for that reason.
        self._disk = disk
        self._misses = Counter[str]()  # By suffix.
        self._of_clips = {""}  # Files with no suffix have nothing in common, so each is looked into.

    def _holds_audio(self, path: str, *, may_be_video: bool) -> bool:
        try:
            blob = opened_file(path).blob()
        except ExampleError:
            return False
        head = blob.read(0, HEAD_BYTES)
        if may_be_video or not ffmpeg.is_needed(head):
            return starts_as_audio(head)
        try:
            return ffmpeg.is_audio_only(blob)
        except MissingExtraError:
            self.lacks_ffmpeg = True
            return False

    def _is_clip_by_content(self, path: str, *, is_named: bool) -> bool:
        suffix = suffix_of(path)
        kind = suffix_kind(suffix)
        is_spared = kind == "bytes" and suffix not in self._of_clips and self._misses[suffix] >= _TRIES
        if kind not in ("bytes", "video") or (is_spared and not is_named):
            return False
        if self._holds_audio(path, may_be_video=is_named):
            self._of_clips.add(suffix)
            return True
        self._misses[suffix] += 1
        self._disk.watch([path])  # A clip's link notices its changes itself.
        return False

    def audio_in(self, folder: Folder) -> list[str]:
        """A file that shares its stem with a plain clip belongs to that, as `a.mp4` does to `a.wav`."""
        plain = {name for name in folder.files if suffix_kind(suffix_of(name)) == "audio"}
        if len(plain) == len(folder.files):
            return folder.files
        owners = plain | set(map(without_suffix, plain))

        def is_odd_clip(name: str) -> bool:
            path = os.path.join(folder.path, name)
            return without_suffix(name) not in owners and self._is_clip_by_content(path, is_named=False)

        return [name for name in folder.files if name in plain or is_odd_clip(name)]

    def among_named(self, folder: Folder) -> list[str]:
        """Of files that the user has named, arrays and the sound of videos count too."""
        return [
            name
            for name in folder.files
            if suffix_kind(suffix_of(name)) in ("audio", "array")
            or self._is_clip_by_content(os.path.join(folder.path, name), is_named=True)
        ]


def arrays_in(folder: Folder) -> list[str]:
    return [name for name in folder.files if suffix_of(name) == ".npy"]


def without_copies(names: Sequence[str]) -> list[str]:
    lowered = {name.lower() for name in names}
    return [name for name in names if not suffix_of(name) or without_suffix(name).lower() not in lowered]
