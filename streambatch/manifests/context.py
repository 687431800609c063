"""What the reader of a corpus format may use, and what it reports beside its entries."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from streambatch.formats.splits import no_such_split, of_split, several_splits, split_words, two_splits
from streambatch.manifests.disk import Disk
from streambatch.manifests.links.base import Broken, Link
from streambatch.manifests.links.command import Command
from streambatch.manifests.options import Intake
from streambatch.manifests.report import Report
from streambatch.manifests.roots import Root, find_root

_TRIED_PATHS = 64


class Context:
    def __init__(self, sources: Sequence[Path], intake: Intake) -> None:
        self.sources = sources
        self.intake = intake
        self.disk = Disk()
        self.report = Report()
        self.rates: dict[str, float] = {}  # Frames a second, by array field.
        self.may_be_null: set[str] = set()  # The fields whose links may load as None.
        self.why_none: dict[str, str] = {}  # For "audio" and "text", should the corpus end up without.
        self.shortened: dict[str, bool] = {}  # By folder: whether its SPHERE files need sph2pipe.
        self.has_split = False  # Whether the user's split has chosen among some files.
        self.renames: Mapping[str, str | None] = intake.renames  # Those that no reader has seen to.

    def take_renames(self) -> Mapping[str, str | None]:
        """For a reader in which names decide roles, and which therefore renames first."""
        self.renames = {}
        return self.intake.renames

    def root_of(self, manifest: Path, names: Iterable[str], most: int = _TRIED_PATHS) -> Root:
        """Where the paths that a manifest `names` start. Only the first few thousand are drawn."""
        return find_root(manifest, names, self.intake.root, self.disk, most)

    def _inside(self, path: Path) -> str:
        """The path from the source that holds it, whose own name and parents say nothing about splits."""
        source = next((source for source in self.sources if path.is_relative_to(source)), path.parent)
        return os.path.relpath(path, source)

    def one_split(self, paths: Sequence[Path]) -> list[Path]:
        """Those of some paths inside a source that are of the chosen split. With none chosen, several are an error."""
        inside = {self._inside(path): path for path in paths}
        names = list(inside)
        if split := self.intake.split:
            chosen = of_split(names, split)
            if chosen or of_split([source.name for source in self.sources], split):
                self.has_split = True
            elif any(map(split_words, names)):
                raise no_such_split(str(self.sources[0]), split, names)
            names = chosen or names
        if two := two_splits(names):
            raise several_splits(str(self.sources[0]), two, "A glob or a list is taken as given.")
        return [inside[name] for name in names]

    def command(self, command: str) -> Link:
        """What a shell command prints, if the user has allowed commands."""
        if self.intake.allow_commands:
            return Command(command, self.intake.root or self.disk.working_folder())
        root = ["--root", self.intake.root] if self.intake.root else []
        line = shlex.join(["streambatch", "convert", *map(str, self.sources), "OUT", *root, "--allow-commands"])
        return Broken(f"it would run the shell command {command!r}. If you trust this corpus, run `{line}`.")
