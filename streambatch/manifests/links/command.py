"""A link to what a shell command prints. It is never stored, so no cache or index can make one run."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from streambatch.errors import ExampleError
from streambatch.formats.refs import Ref
from streambatch.manifests.links.base import Link
from streambatch.storage.files import Blob

_GUESSED_BYTES = 200_000
_SHOWN_BYTES = 300  # Of what a failed command said.


@dataclass(frozen=True)
class Command(Link):
    command: str
    folder: str

    def open(self) -> Ref:
        done = subprocess.run(  # noqa: S602 (only under --allow-commands)
            self.command, shell=True, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if done.returncode:
            said = done.stderr[-_SHOWN_BYTES:].decode(errors="replace").strip()
            raise ExampleError(f"the command {self.command!r} failed with status {done.returncode}: {said}")
        return Ref(Blob.of(done.stdout))

    @property
    def files(self) -> Sequence[str]:
        return ()

    def written_bytes(self) -> int:
        return _GUESSED_BYTES

    @property
    def is_size_rough(self) -> bool:
        return True

    def cluster(self) -> str | None:
        return self.command
