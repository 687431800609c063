"""Recognises the commands in a `wav.scp` that only decode a file, so that it can be read without a shell."""

import os
import re
import shlex
from typing import NamedTuple

from streambatch.manifests.context import Context
from streambatch.manifests.links.cuts import Cut, CutChannels
from streambatch.manifests.links.stored import Stored
from streambatch.manifests.roots import Root

_SHELL = re.compile(r"[|;&<>`$(){}*?\n]")
_QUOTING = re.compile(r"""["'\\]""")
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


_RATE_OPTIONS = (("sox", "-r"), ("sox", "rate"), ("ffmpeg", "-ar"))
_COUNT_OPTIONS = (("sox", "-c"), ("sox", "channels"), ("ffmpeg", "-ac"))  # How many channels to give.
_PICK_OPTIONS = (("sph2pipe", "-c"), ("sox", "remix"))  # Which channel to give, counted from 1.
_SPHERE_HEADER_BYTES = 1024


class Decoding(NamedTuple):
    path: str
    rate: int | None = None
    channels: CutChannels = None


def _apart(words: list[str]) -> list[str]:
    """With `-r16k` as `-r` and `16k`."""
    parts = []
    for word in words:
        if re.fullmatch(r"-[bcr]\d+k?", word):
            parts += [word[:2], word[2:]]
        else:
            parts.append(word)
    return parts


def _decoding(program: str, words: list[str]) -> Decoding | None:
    harmless = _HARMLESS[program]
    paths: list[str] = []
    rate = None
    channels: CutChannels = None
    while words:
        word = words.pop(0)
        value = words[0] if words else ""
        # Before its input, sox takes -r and -c as claims about the file and not as wishes.
        option = None if program == "sox" and not paths else (program, word)
        if option in _RATE_OPTIONS and re.fullmatch(r"[1-9]\d*k?", value):
            rate = int(value.replace("k", "000"))
            words.pop(0)
        elif option in _COUNT_OPTIONS and value == "1":
            channels = channels or 1
            words.pop(0)
        elif option in _PICK_OPTIONS and re.fullmatch(r"[1-9]\d*", value):
            channels = (int(value) - 1,)
            words.pop(0)
        elif option == ("ffmpeg", "-map_channel") and re.fullmatch(r"0\.0\.\d+", value) and channels is None:
            channels = (int(value.removeprefix("0.0.")),)
            words.pop(0)
        elif word in harmless and re.fullmatch(harmless[word] or ".*", value):
            if harmless[word] is not None:
                words.pop(0)
        elif program == "flac" and re.fullmatch("-[cds]+", word):
            continue
        elif word.startswith("-"):
            return None
        else:
            paths.append(word)
    return Decoding(paths[0], rate, channels) if len(paths) == 1 else None


def plain_decoder(command: str) -> Decoding | None:
    """The file that a command decodes, with the rate and channels it asks for. None if it does anything else."""
    try:
        program, *words = shlex.split(command) if _QUOTING.search(command) else command.split()  # shlex is slow.
    except ValueError:
        return None
    program = os.path.basename(program)
    if _SHELL.search(command) or program not in _HARMLESS:
        return None
    return _decoding(program, _apart(words))


def _needs_sph2pipe(path: str, context: Context) -> bool:
    """Where no command may run, this only chooses between two refusals, so one file speaks for its folder."""
    if not path.lower().endswith((".sph", ".wv1", ".wv2")):
        return False
    folder = os.path.dirname(path)
    if context.intake.allow_commands or folder not in context.shortened:
        disk = context.disk
        context.shortened[folder] = disk.is_file(path) and b"embedded-shorten" in disk.head(path, _SPHERE_HEADER_BYTES)
    return context.shortened[folder]


def piped(command: str, root: Root, context: Context) -> Cut:
    """The audio that a command would print."""
    decoding = plain_decoder(command)
    if decoding is None or _needs_sph2pipe(root.path(decoding.path), context):
        return Cut(context.command(command))
    return Cut(Stored(root.path(decoding.path)), channels=decoding.channels, rate=decoding.rate)
