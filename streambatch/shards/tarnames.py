"""Splits member names into key and field."""

import functools
import re
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Sequence

_UNSAFE = re.compile(r"[.%\\\x00-\x1f]|^[/_]|/$|(?<=/)/")
_NOTES = re.compile(r"(readme|licen[cs]e|notice|copying|changelog|thumbs|desktop)\.(txt|md|rst|db|ini)", re.IGNORECASE)


def escape_key(key: str) -> str:
    """A key as a member name that every WebDataset reader splits in the right place, and that stays in its folder."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", key)


def is_example(name: str) -> bool:
    """False for what packing leaves in a tar: hidden files, macOS's `._` twins, notes, and names with no suffix."""
    base = name.rpartition("/")[2]
    if "." not in base or base[0] == "." or _NOTES.fullmatch(base):
        return False
    return "__" not in name or not ("__MACOSX/" in name or re.fullmatch(r"__[^/]*__(/.*)?", name))


def split_own(name: str) -> tuple[str, str]:
    """Key and field of a member that streambatch wrote."""
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    return urllib.parse.unquote(folder + slash + stem), field


def without_gz(name: str) -> str:
    """The name of a gzipped member's content: `a.txt` for `a.txt.gz`."""
    return name[:-3] if name.endswith(".gz") and "." in name[name.rfind("/") + 1 : -3] else name


def _pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    return [(base, suffix.lower()) for base, _, suffix in (name.rpartition(".") for name in names)]


def _moved(pairs: list[tuple[str, str]], words: set[str]) -> list[tuple[str, str]]:
    split = ((base, suffix, *base.rpartition(".")[::2]) for base, suffix in pairs)
    return [
        (stem, f"{word.lower()}.{suffix}") if stem and word in words else (base, suffix)
        for base, suffix, stem, word in split
    ]


def field_words(names: Sequence[str]) -> list[set[str]]:
    """The words between dots that belong to field names, from the last dot backwards.

    Dots are ambiguous, so each word is judged on many names. In `utt.fbank.npy` it belongs to the field; in
    `sp0.9-utt.wav` and `meeting.Headset-0.wav`, to the key.
    """
    pairs, levels = _pairs(names), []
    while words := _field_words(pairs):
        pairs = _moved(pairs, words)
        levels.append(words)
    return levels


def split_names(names: Sequence[str], levels: list[set[str]]) -> list[tuple[str, str]]:
    """Key and field of each member."""
    return functools.reduce(_moved, levels, _pairs(names))


def _field_words(pairs: Sequence[tuple[str, str]]) -> set[str]:
    suffixes: dict[str, set[str]] = defaultdict(set)
    for base, suffix in pairs:
        suffixes[base].add(suffix)
    dotted = [(base, *base.rpartition(".")[::2]) for base in suffixes if "." in base.rpartition("/")[2]]
    uses = Counter(word for _, _, word in dotted)
    stems = len({stem for _, stem, _ in dotted})
    beside, twins, alone = Counter[str](), Counter[str](), Counter[str]()
    for base, stem, word in dotted:
        twins[word] += len(suffixes[base]) > 1 and suffixes[base] == suffixes.get(stem)
        beside[word] += stem in suffixes
        alone[word] += len(suffixes[base]) > 1 and len(uses) == 1 and stem not in suffixes

    def names_a_field(word: str) -> bool:
        if twins[word] * 2 > uses[word] or alone[word]:  # It has a whole set of members of its own.
            return False
        if beside[word] * 2 > uses[word]:  # It lies beside plainer members with the same stem.
            return len(uses) <= max(stems, 16)
        plain = re.fullmatch(r"[A-Za-z_]+", word) is not None
        return (
            word.isidentifier()
            and uses[word] * 2 >= stems
            and len(uses) <= max(stems, 16 if plain else 0)
            and (plain or stems > 1)
        )

    return set(filter(names_a_field, uses))
