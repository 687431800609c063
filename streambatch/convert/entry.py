"""What a format reader gives: entries whose heavy values are references, loaded only when their shard is written."""

import functools
import os
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streambatch.errors import ExampleError, ShardError
from streambatch.fields.array import array_or_bytes
from streambatch.fields.audio import Audio
from streambatch.fields.base import Ref, guarded
from streambatch.fields.headers import probe
from streambatch.formats.waves import Wave
from streambatch.storage.checksums import NO_CHECKSUM, verify
from streambatch.storage.files import Blob, File, LocalFile

_OVERSHOOT = 0.5  # Seconds by which a segment may outlast its recording, as Kaldi allows.


class Pending:
    """A value that is not loaded yet."""

    def size(self) -> int:
        """About the bytes that it will take in a shard."""
        raise NotImplementedError

    def load(self) -> Any:
        """Bytes, an array or a Wave."""
        raise NotImplementedError

    def blob(self) -> Blob:
        return Blob.of(self.load())

    def cluster(self) -> str | None:
        """Equal for values that are cheap only when loaded together. Shuffling keeps them in one shard."""
        return None


class Entry(NamedTuple):
    """One example. If keys made up from file names clash, every entry goes by its `longer_key` instead."""

    key: str
    where: str  # File and line.
    values: dict[str, Any]
    longer_key: str | None = None


@dataclass(frozen=True)
class Broken(Pending):
    """A value that is already known to be bad, so that it is refused or skipped like any other."""

    why: str

    def size(self) -> int:
        return 0

    def load(self) -> Any:
        raise ExampleError(self.why)


@dataclass(frozen=True)
class FileBytes(Pending):
    """A file, or a range of one. An `.npy` array loads as the array."""

    path: str
    offset: int = 0
    count: int | None = None
    checksum: int = NO_CHECKSUM

    def size(self) -> int:
        return os.path.getsize(self.path) if self.count is None else self.count

    def blob(self) -> Blob:
        try:
            file = LocalFile.at(self.path)
            file.handle()
        except (OSError, ShardError) as error:
            raise ExampleError(
                f"{self.path} cannot be read ({getattr(error, 'strerror', error)}). Restore it."
            ) from error
        if self.offset + (self.count or 0) > file.size:
            raise ExampleError(f"{self.path} ends before byte {self.offset + (self.count or 0):,}. Copy it again.")
        return Blob(file, self.offset, file.size - self.offset if self.count is None else self.count)

    def load(self) -> Any:
        try:
            with open(self.path, "rb", buffering=0) as file:
                data = file.readall() if self.count is None and not self.offset else self.blob().read()
        except OSError as error:
            raise ExampleError(f"{self.path} cannot be read ({error.strerror}). Restore it.") from error
        verify(self.checksum, data)
        return array_or_bytes(data)

    def __str__(self) -> str:
        return self.path


@functools.lru_cache(1)
def _run(command: str, folder: str) -> bytes:
    done = subprocess.run(command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)  # noqa: S602
    if done.returncode:
        raise ExampleError(
            f"the command {command!r} failed with status {done.returncode}: "
            f"{done.stderr[-300:].decode(errors='replace').strip()}"
        )
    return done.stdout


@dataclass(frozen=True)
class Command(Pending):
    """What a shell command prints. Made only when the user has allowed commands."""

    command: str
    folder: str

    def size(self) -> int:
        return 200_000

    def load(self) -> bytes:
        return _run(self.command, self.folder)

    def cluster(self) -> str:
        return self.command


def audio_ref(blob: Blob) -> Ref:
    length, form, skip = guarded(probe, blob)
    return Ref(blob, length, form, skip)


def decode(ref: Ref, start: int, stop: int, *, rate: int | None = None, channels: Any = None) -> Wave:
    """Samples [start, stop), counted at `rate`."""
    reader = Audio(rate=rate, channels=channels)
    output = reader.output(ref.form)
    reader.read(ref, start, out := np.empty((stop - start, *output.shape), np.float32))
    return Wave(out, int(output.rate))


def samples_at(ref: Ref, rate: int | None) -> int:
    return Audio(rate=rate).ref_length(ref)


@functools.lru_cache(16)
def _opened(recording: Pending) -> Ref:
    return audio_ref(recording.blob())


@functools.lru_cache(1)
def _decoded(recording: Pending, rate: int | None, channels: Any) -> Wave:
    return decode(_opened(recording), 0, samples_at(_opened(recording), rate), rate=rate, channels=channels)


def forget_recordings() -> None:
    for cache in (_run, _opened, _decoded):
        cache.cache_clear()


@dataclass(frozen=True)
class Cut(Pending):
    """A part, some channels, or another rate of a recording. If that changes nothing, its bytes stay untouched."""

    recording: Pending
    start: float = 0
    end: float | None = None
    in_samples: bool = False  # Else `start` and `end` are seconds.
    channels: int | tuple[int, ...] | None = None
    rate: int | None = None

    def _span(self, ref: Ref) -> tuple[int, int, int]:
        rate, total = self.rate or ref.form.rate, samples_at(ref, self.rate)
        scale = 1 if self.in_samples else rate
        start, stop = int(self.start * scale + 0.5), total if self.end is None else int(self.end * scale + 0.5)
        if not 0 <= start < min(stop, total) or stop > total + _OVERSHOOT * rate:
            raise ExampleError(
                f"the span {start / rate:g} to {stop / rate:g} s is empty or outside its {total / rate:g} s of audio. "
                "Correct the times."
            )
        return start, min(stop, total), total

    def _ref(self) -> Ref | None:
        """The recording, if looking at it is cheap."""
        try:
            return (
                _opened(self.recording) if isinstance(self.recording, FileBytes) and (self.start or self.end) else None
            )
        except ExampleError:
            return None

    def size(self) -> int:
        if (ref := self._ref()) is None or self.end is None:
            return self.recording.size()
        part = (self.end - self.start) * (1 if self.in_samples else ref.form.rate) / ref.length
        return int(min(max(part, 0), 1) * ref.length * ref.form.shape[0])  # FLAC takes about a byte for a sample.

    def cluster(self) -> str | None:
        ref = self._ref()
        return str(self.recording) if ref and not Audio().seeks(ref.form) else self.recording.cluster()

    def load(self) -> Any:
        ref = _opened(self.recording)
        start, stop, total = self._span(ref)
        held = ref.form.shape[0]
        if (
            stop - start == total
            and self.rate in (None, ref.form.rate)
            and self.channels in (None, held, tuple(range(held)))
        ):
            return ref.data.read()
        if Audio().seeks(ref.form):
            return decode(ref, start, stop, rate=self.rate, channels=self.channels)
        whole = _decoded(self.recording, self.rate, self.channels)
        return Wave(whole.samples[start:stop], whole.rate)

    def __str__(self) -> str:
        return str(self.recording)


@dataclass(frozen=True)
class Later(Pending):
    """What a module-level `function(*arguments)` returns."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    estimate: int
    together: str | None = None

    def size(self) -> int:
        return self.estimate

    def load(self) -> Any:
        return guarded(self.function, *self.arguments)

    def cluster(self) -> str | None:
        return self.together

    def __repr__(self) -> str:
        return f"{self.function.__name__}{self.arguments}"

    def __str__(self) -> str:
        return str(self.arguments[0])[:200]


def local(path: Path) -> File:
    try:
        return LocalFile.at(str(path))
    except OSError as error:
        raise ShardError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def stem(path: str) -> str:
    return os.path.splitext(path.replace("\\", "/").rpartition("/")[2])[0]


def name_of(path: Path) -> str:
    """A file's name for matching: in lower case, and without .gz."""
    return path.name.lower().removesuffix(".gz")


def named_in(folder: Path, pattern: str) -> list[Path]:
    """The files of a folder whose names match, in any letter case."""
    return [folder / name for name in sorted(filter(re.compile(pattern, re.IGNORECASE).fullmatch, os.listdir(folder)))]


@dataclass
class Context:
    """What a format reader may use, and what it reports beside its entries."""

    root: Path | None = None
    allow_commands: bool = False
    dots: str = "auto"
    rates: dict[str, float] = field(default_factory=dict)  # Frames a second, by array field.
    notices: list[str] = field(default_factory=list)
    _folders: dict[Path, list[str]] = field(default_factory=dict)

    def folders(self, manifest: Path) -> list[str]:
        """Where a manifest's relative paths may start. The one that matched last comes first."""
        if manifest not in self._folders:
            own = manifest.absolute().parent
            bases = [self.root.absolute()] if self.root else [own, Path.cwd(), *own.parents]
            inner = [bases[0] / name for name in ("clips", "wavs", "audio", "wav")]
            self._folders[manifest] = [
                str(folder) for folder in dict.fromkeys([*bases[:1], *inner, *bases[1:]]) if folder.is_dir()
            ] or [str(bases[0])]
        return self._folders[manifest]

    def find(self, path: str, manifest: Path) -> str | None:
        folders = self.folders(manifest)
        for spelling in (path, path.replace("\\", "/")) if "\\" in path else (path,):
            for at, folder in enumerate(folders):
                if os.path.isfile(found := os.path.join(folder, spelling)):
                    folders.insert(0, folders.pop(at))
                    return found
        return None

    def file(self, path: str, manifest: Path, offset: int = 0, count: int | None = None) -> Pending:
        if found := self.find(path, manifest):
            return FileBytes(found, offset, count)
        tried = os.path.join(self.folders(manifest)[0], path)
        missing = (
            tried
            if os.path.isdir(os.path.dirname(tried))
            else f"{tried} is missing: the folder {os.path.dirname(tried)}"
        )
        return Broken(
            f"{missing} does not exist. If paths start elsewhere, give that folder as --root."
            if path
            else "its audio path is empty. Fill it in."
        )

    def command(self, command: str, manifest: Path) -> Pending:
        if not self.allow_commands:
            return Broken(
                f"it would run the shell command {command!r}. If you trust this corpus, add --allow-commands."
            )
        return Command(command, str(self.root or Path.cwd()))


def each(read: Callable[[Path, Context], Iterable[Entry]]) -> Callable[[Sequence[Path], Context], Iterable[Entry]]:
    """A reader of several sources, from a reader of one."""
    return lambda paths, context: (entry for path in paths for entry in read(path, context))
