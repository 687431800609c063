"""Turns the lines of an `.scp` file into links."""

import copy
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.kinds import suffix_kind
from streambatch.formats.textfiles import keyed_lines
from streambatch.manifests.arks import IN_ARCHIVE, ArkValue, ark_value, common_dtype
from streambatch.manifests.context import Context
from streambatch.manifests.decoders import piped, plain_decoder
from streambatch.manifests.links.base import Broken, Link, LinkKind, link_kind
from streambatch.manifests.links.cuts import Cut, Stacked
from streambatch.manifests.links.kaldi import KaldiMatrix
from streambatch.manifests.links.stored import Stored, not_local
from streambatch.manifests.paths import name_of
from streambatch.storage.files import File, is_url

_MATRIX_SUFFIXES = (".mat", ".vec")
_SAMPLED_LINES = 64
_OPEN_ARCHIVES = 64


def _is_clip(word: str) -> bool:
    return "." in word and suffix_kind(word) == "audio"


def _parts(line: str) -> list[str]:
    """ESPnet lists a file for each channel. Other spaces belong to the path."""
    words = line.split()
    is_list = len(words) > 1 and all(_is_clip(word) or IN_ARCHIVE.fullmatch(word) for word in words)
    return words if is_list else [line]


def _command_in(line: str) -> str | None:
    return line.removesuffix("|").strip() if line.endswith("|") else None


def _files_in(line: str) -> list[str]:
    if command := _command_in(line):
        decoding = plain_decoder(command)
        return [decoding.path] if decoding else []
    return [inside["path"] if (inside := IN_ARCHIVE.fullmatch(part)) else part for part in _parts(line)]


def _names_payload(line: str) -> bool:
    if line.endswith(("|", ".npy", *_MATRIX_SUFFIXES)) or _is_clip(line):
        return True
    inside = IN_ARCHIVE.fullmatch(line)
    return inside is not None and ("." in inside["path"] or "/" in inside["path"])


class Script:
    def __init__(self, path: Path, context: Context) -> None:
        self.path = path
        self._dtype: str | None = None  # It leaves each matrix and vector its own.
        self._context = context
        self._file = context.disk.file(path)
        self._start = list(itertools.islice(self._lines(), _SAMPLED_LINES))
        self._root = context.root_of(path, (name for line in self._lines() for name in _files_in(line)))
        self._archive = functools.lru_cache(_OPEN_ARCHIVES)(self._opened)

    def of_type(self, dtype: str | None) -> Self:
        """With all of its matrices and vectors in one type."""
        typed = copy.copy(self)
        typed._dtype = dtype
        return typed

    def rows(self) -> Iterator[tuple[str, str, str]]:
        return keyed_lines(self._file)

    def _lines(self) -> Iterator[str]:
        return (line for _, _, line in self.rows())

    @property
    def lists_payload(self) -> bool:
        """Some recipes keep text or the names of other utterances in files with this suffix."""
        return any(map(_names_payload, self._start))

    @functools.cached_property
    def kind(self) -> LinkKind:
        links = [self._link(line, "array" if "feats" in name_of(self.path) else "audio") for line in self._start]
        sound = [link for link in links if not isinstance(link, Broken)]
        return next((link.kind for link in sound or links), "audio")

    def fault(self) -> str | None:
        """Why nothing that it lists can be read, if that is so."""
        links = list(map(self.link, self._start))
        needs_no_file = any(not link.files and not isinstance(link, Broken) for link in links)
        if self._root.is_found or needs_no_file or not links:
            return None
        return links[0].why if isinstance(links[0], Broken) else f"{links[0].files[0]} does not exist."

    def stored_dtype(self) -> str | None:
        """The type that holds all of its matrices and vectors. Only the headers of binary ones are read."""
        dtypes = set()
        for line in self._lines() if self.kind == "array" else ():
            if inside := IN_ARCHIVE.fullmatch(line):
                dtypes.add(self._archived(inside).dtype)
        return common_dtype(dtypes)

    def _opened(self, name: str) -> File | None:
        path = self._root.path(name)
        return self._context.disk.file(path) if self._context.disk.is_file(path) else None

    def _archived(self, inside: re.Match[str]) -> ArkValue:
        is_of_audio = name_of(self.path).startswith("wav")
        try:
            if archive := self._archive(inside["path"]):
                return ark_value(archive, int(inside["offset"]), inside["ranges"] or "", self._dtype)
            why = f"{self._root.path(inside['path'])} does not exist. If paths start elsewhere, give --root or root=."
        except (ExampleError, ShardError) as error:
            why = str(error)
        return ArkValue(Broken(why, "audio" if is_of_audio else "array"), 0)

    def _part(self, name: str, usual: LinkKind) -> Link:
        if not name:
            return Broken(f"its line in {self.path} names no file. Fill it in.", usual)
        if is_url(name):
            return not_local(name, usual)
        if inside := IN_ARCHIVE.fullmatch(name):
            return self._archived(inside).link
        path = self._root.path(name)
        if name.endswith(_MATRIX_SUFFIXES):
            return KaldiMatrix(path)
        return Stored(path, holds=link_kind(name, usual))

    def _link(self, line: str, usual: LinkKind) -> Link:
        if command := _command_in(line):
            cut = piped(command, self._root, self._context)
            return cut.recording if cut == Cut(cut.recording) else cut
        parts = [self._part(name, usual) for name in _parts(line)]
        return parts[0] if len(parts) == 1 else Stacked(tuple(parts))

    def link(self, line: str) -> Link:
        """What the rest of a line, after its key, stands for."""
        return self._link(line, self.kind)
