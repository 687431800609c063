"""The clips of one folder, and what their paths say."""

import os
import re
from dataclasses import dataclass

from streambatch.formats.kinds import suffix_kind
from streambatch.manifests.layouts import Layout
from streambatch.manifests.paths import without_suffix


@dataclass(frozen=True)
class Shelf:
    path: str
    names: list[str]
    layout: Layout | None = None

    def stem(self, name: str) -> str:
        """What the clip's labels go by."""
        stem = without_suffix(name)
        is_copy = self.layout is not None and self.layout.has_copies and suffix_kind(stem) == "audio"
        return without_suffix(stem) if is_copy else stem

    def match(self, name: str) -> re.Match[str] | None:
        return self.layout.pattern.search(os.path.join(self.path, self.stem(name))) if self.layout else None

    @property
    def free_path(self) -> str:
        """Without the folders that the layout names. A video's random id may spell a split."""
        match = self.match(self.names[0])
        return self.path[: match.start()] if match else self.path
