"""What the reader of a corpus format may use, and what it reports beside its entries."""

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from streambatch.convert.pending import Computed, file_ref
from streambatch.errors import ExampleError
from streambatch.formats.refs import Ref

_AUDIO_FOLDERS = ("clips", "wavs", "audio", "wav")
_COMMAND_BYTES = 200_000  # A guess at what a command prints.
_SHOWN_BYTES = 300  # Of what a failed command said.


def _run(command: str, folder: str) -> bytes:
    done = subprocess.run(command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)  # noqa: S602
    if done.returncode:
        said = done.stderr[-_SHOWN_BYTES:].decode(errors="replace").strip()
        raise ExampleError(f"the command {command!r} failed with status {done.returncode}: {said}")
    return done.stdout


def _starting_folders(manifest: Path, root: Path | None) -> list[str]:
    if root:
        first = root.absolute()
        others = []
    else:
        first = manifest.absolute().parent
        others = [Path.cwd(), *first.parents]
    inner = [first / name for name in _AUDIO_FOLDERS]
    candidates = dict.fromkeys([first, *inner, *others])
    return [str(folder) for folder in candidates if folder.is_dir()] or [str(first)]


@dataclass
class Context:
    root: Path | None = None
    allow_commands: bool = False
    dots: str = "auto"
    rates: dict[str, float] = field(default_factory=dict)  # Frames a second, by array field.
    notices: list[str] = field(default_factory=list)
    _folders: dict[Path, list[str]] = field(default_factory=dict)

    def _folders_of(self, manifest: Path) -> list[str]:
        """Where a manifest's relative paths may start. The one that matched last comes first."""
        if manifest not in self._folders:
            self._folders[manifest] = _starting_folders(manifest, self.root)
        return self._folders[manifest]

    def find(self, path: str, manifest: Path) -> str | None:
        """The file that a path in a manifest means."""
        folders = self._folders_of(manifest)
        spellings = [path]
        if "\\" in path:
            spellings.append(path.replace("\\", "/"))
        for spelling in spellings:
            for folder in folders:
                found = os.path.join(folder, spelling)
                if os.path.isfile(found):
                    folders.remove(folder)
                    folders.insert(0, folder)
                    return found
        return None

    def missing(self, path: str, manifest: Path) -> ExampleError:
        """The error for a path that `find` does not find."""
        if not path:
            return ExampleError("its audio path is empty. Fill it in.")
        tried = os.path.join(self._folders_of(manifest)[0], path)
        folder = os.path.dirname(tried)
        what = tried if os.path.isdir(folder) else f"{tried} is missing: the folder {folder}"
        return ExampleError(f"{what} does not exist. If paths start elsewhere, give that folder as --root.")

    def file(self, path: str, manifest: Path, offset: int = 0, size: int | None = None) -> Ref | ExampleError:
        found = self.find(path, manifest)
        if found is None:
            return self.missing(path, manifest)
        return file_ref(found, offset, size)

    def command(self, command: str) -> Computed | ExampleError:
        """What a shell command prints, if the user has allowed commands."""
        if not self.allow_commands:
            return ExampleError(
                f"it would run the shell command {command!r}. If you trust this corpus, add --allow-commands."
            )
        folder = str(self.root or Path.cwd())
        return Computed(_run, (command, folder), _COMMAND_BYTES, source=command, cluster=command)
