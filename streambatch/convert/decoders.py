"""Recognises the commands in a `wav.scp` that only decode a file, so that it can be read without a shell."""

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from streambatch.convert.entry import Context, Cut, FileBytes

_SHELL = re.compile(r"[|;&<>`$(){}*?\n]")
# For each program: the options that change nothing of the samples, with a pattern for their value if they have one.
_HARMLESS: dict[str, dict[str, str | None]] = {
    "cat": {},
    "flac": {"--decode": None, "--stdout": None, "--silent": None, "--totally-silent": None},
    "sph2pipe": {"-p": None, "-f": "wav|rif"},
    "sox": {
        **dict.fromkeys(("-t", "--type"), "(?!raw)\\w+"),
        **dict.fromkeys(("-b", "--bits"), "16|24|32"),
        **dict.fromkeys(("-e", "--encoding"), "signed(-integer)?"),
        **dict.fromkeys(("-", "-q", "-D", "-R", "-s", "-V0", "-V1", "--no-dither")),
    },
    "ffmpeg": {
        **dict.fromkeys(("-v", "-loglevel", "-threads", "-ab"), ".+"),
        **dict.fromkeys(("-acodec", "-c:a"), "pcm_s16le"),
        **dict.fromkeys(("-", "pipe:1", "pipe:", "-i", "-y", "-vn", "-nostdin", "-hide_banner")),
        "-f": "wav",
    },
}


class Decoding(NamedTuple):
    path: str
    rate: int | None = None
    channels: int | tuple[int, ...] | None = None


def plain_decoder(command: str) -> Decoding | None:
    """The file that a command decodes, with the rate and channels it asks for. None if it does anything else."""
    try:
        program, *words = shlex.split(command)
    except ValueError:
        return None
    program = os.path.basename(program)
    if _SHELL.search(command) or program not in _HARMLESS:
        return None
    harmless, paths, rate = _HARMLESS[program], list[str](), None
    channels: int | tuple[int, ...] | None = None
    words = [
        part for word in words for part in ((word[:2], word[2:]) if re.fullmatch(r"-[bcr]\d+k?", word) else [word])
    ]
    while words:
        word, value = words.pop(0), words[0] if words else ""
        # Before its input, sox takes -r and -c as claims about the file and not as wishes.
        option = (program, word) if paths or program != "sox" else None
        if option in (("sox", "-r"), ("sox", "rate"), ("ffmpeg", "-ar")) and re.fullmatch(r"[1-9]\d*k?", value):
            rate = int(words.pop(0).replace("k", "000"))
        elif option in (("sox", "-c"), ("sox", "channels"), ("ffmpeg", "-ac")) and value == "1":
            channels, _ = channels or 1, words.pop(0)
        elif option in (("sph2pipe", "-c"), ("sox", "remix")) and re.fullmatch(r"[1-9]\d*", value):
            channels = (int(words.pop(0)) - 1,)
        elif option == ("ffmpeg", "-map_channel") and re.fullmatch(r"0\.0\.\d+", value) and channels is None:
            channels = (int(words.pop(0)[4:]),)
        elif word in harmless and re.fullmatch(harmless[word] or ".*", value):
            del words[: harmless[word] is not None]
        elif word.startswith("-") and not (program == "flac" and re.fullmatch("-[cds]+", word)):
            return None
        elif not word.startswith("-"):
            paths.append(word)
    return Decoding(paths[0], rate, channels) if len(paths) == 1 else None


def piped(command: str, manifest: Path, context: Context) -> Cut:
    """The audio that a command would print."""
    if plain := plain_decoder(command):
        found = context.file(plain.path, manifest)
        if not (
            isinstance(found, FileBytes) and b"embedded-shorten" in found.blob().read(0, 1024)
        ):  # Only sph2pipe reads that.
            return Cut(found, channels=plain.channels, rate=plain.rate)
    return Cut(context.command(command, manifest))
