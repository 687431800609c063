"""The kinds of stored value, and how a name or the first bytes tell them."""

import re
from typing import Literal

# "array" is an .npy file, "lists" are numbers in a table or in memory, and "value" is any other cell of a table.
Kind = Literal["audio", "array", "lists", "image", "video", "bytes", "text", "number", "json", "value"]

SMALL_KINDS: tuple[Kind, ...] = ("text", "number", "json", "value")  # An index holds copies of these.
MEDIA_KINDS: tuple[Kind, ...] = ("audio", "array", "image", "video")

AUDIO_SUFFIXES = frozenset([
    "wav", "wave", "flac", "mp3", "ogg", "oga", "opus", "m4a", "m4b", "aac", "sph", "nist", "aiff", "aif", "aifc", "au",
    "caf", "w64", "rf64", "wv1", "wv2", "mka", "weba",
])  # fmt: skip
_SUFFIX_KINDS: dict[str, Kind] = {
    **dict.fromkeys(AUDIO_SUFFIXES, "audio"),
    **dict.fromkeys(("txt", "text", "transcript", "wrd", "ltr", "phn", "lab"), "text"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), "number"),
    **dict.fromkeys(("jpg", "jpeg", "png", "ppm", "pgm", "bmp", "webp", "tif", "tiff"), "image"),
    **dict.fromkeys(("mp4", "mkv", "webm", "avi", "mov"), "video"),
    "npy": "array",
}
_MAGIC = {
    rb"RIF[FX]....WAVE|RF64": "wav",
    rb"riff\.\x91\xcf\x11": "w64",
    rb"fLaC": "flac",
    rb"OggS.{24}OpusHead": "opus",
    rb"OggS": "ogg",
    rb"NIST_1A": "sph",
    rb"FORM....AIF[FC]": "aiff",
    rb"....ftyp(?:M4[AB]|mp4|iso|dash)": "m4a",
    rb"caff": "caf",
    rb"\.snd": "au",
    rb"\xff[\xf0\xf1\xf8\xf9]": "aac",
    rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "mp3",
    rb"\x93NUMPY": "npy",
    rb"\x89PNG": "png",
    rb"\xff\xd8\xff": "jpg",
}
_MATROSKA = b"\x1aE\xdf\xa3"
_SNIFF = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), magic) for magic, name in _MAGIC.items()), re.DOTALL)


def sniff(head: bytes) -> str:
    """The usual suffix of data that starts with these 64 bytes, or "bin"."""
    match = _SNIFF.match(head)
    return (match and match.lastgroup) or "bin"


def usual_suffix(name: str, data: bytes) -> str:
    """That of a field's value. The start of a file that could also be video does not tell, so the name does."""
    usual = sniff(data[:64])
    if usual != "bin" or "audio" not in name:
        return usual
    if data.startswith(_MATROSKA):
        return "mka"
    return "m4a" if data[4:8] == b"ftyp" else usual


def suffix_kind(name: str) -> Kind:
    return _SUFFIX_KINDS.get(name.rpartition(".")[2].lower(), "bytes")


def output_name(member: str) -> str:
    """The field that a tar member stands for: `flac` is audio, `txt` is text, and `x.npy` is x."""
    if stem := member.rpartition(".")[0]:
        return stem
    if member == "txt":
        return "text"
    kind = suffix_kind(member)
    return kind if kind in ("audio", "image", "video") else member
