"""Which members of an archive belong to examples, and how their names split into key and field.

A name is KEY.SUFFIX or KEY.LABEL.SUFFIX, where both key and label may hold dots: `sp0.9-utt.wav`, `utt.src.en.txt`.
"""

import itertools
import re
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from streambatch.errors import OptionError

Dots = Literal["auto", "field", "key"]
DOTS = get_args(Dots)

_UNSAFE = re.compile(r"[.%\\\x00-\x1f]|^[/_]|/$|(?<=/)/")
_NOTE = re.compile(r"(readme|licen[cs]e|notice|copying|changelog)\.(txt|md|rst)", re.IGNORECASE)
_LITTER = ("thumbs.db", "desktop.ini")
_FEW_WORDS = 16  # So many words can all be labels, however few the examples are.


class Split(NamedTuple):
    key: str
    field: str


def escape_key(key: str) -> str:
    """A key as a member name that every WebDataset reader splits in the right place, and that stays in its folder."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", key)


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def may_be_example(name: str, *, ours: bool) -> bool:
    """False for what packing leaves in a tar: hidden files, macOS's `._` twins, and names with no suffix."""
    base = _base(name)
    if "." not in base or base[0] == ".":
        return False
    if ours:
        return True
    if base.lower() in _LITTER:
        return False
    return "__" not in name or not ("__MACOSX/" in name or re.fullmatch(r"__[^/]*__(/.*)?", name))


def is_note(name: str) -> bool:
    """Whether a name is that of a licence or the like. With other members of its key, it is an example all the same."""
    return _NOTE.fullmatch(_base(name)) is not None


def _is_word_among(note: str, names: Iterable[str]) -> bool:
    """Whether a name such as `notice.txt` is one of a corpus of texts that are named by words, such as `apple.txt`."""
    word, _, suffix = note.partition(".")
    others = [_base(name).partition(".") for name in names if not is_note(name)]
    if word.lower() == "readme" or any(own != suffix for _, _, own in others):
        return False
    return any(other.isalpha() and other.islower() == word.islower() for other, _, _ in others)


def without_notes(names: Sequence[str], splits: Sequence[Split]) -> list[int]:
    """The numbers of the members that belong to examples."""
    notes = {at for at, name in enumerate(names) if is_note(name)}
    if notes:
        keys = {split.key for at, split in enumerate(splits) if at not in notes}
        words = {base for base in {_base(names[at]) for at in notes} if _is_word_among(base, names)}
        notes = {at for at in notes if splits[at].key not in keys and _base(names[at]) not in words}
    return [at for at in range(len(names)) if at not in notes]


def without_gz(name: str) -> str:
    """The name of a gzipped member's content: `a.txt` for `a.txt.gz`."""
    return name[:-3] if name.endswith(".gz") and "." in _base(name[:-3]) else name


def _at_first_dot(name: str) -> Split:
    field = _base(name).partition(".")[2]
    return Split(name[: -len(field) - 1], field)


def _at_last_dot(name: str) -> Split:
    key, _, suffix = name.rpartition(".")
    return Split(key, suffix.lower())


def split_own(name: str) -> Split:
    """Key and field of a member that streambatch wrote."""
    key, field = _at_first_dot(name)
    return Split(urllib.parse.unquote(key), field)


def labels_of(fields: Iterable[str]) -> frozenset[str]:
    return frozenset(field.rpartition(".")[0] for field in fields if "." in field)


def last_word(key: str) -> str | None:
    """What follows the last dot of a key, which could also be the end of a label."""
    _, dot, word = _base(key).rpartition(".")
    return word if dot else None


class _Evidence:
    """What many names say about the words at the ends of their keys."""

    def __init__(self, splits: Sequence[Split]) -> None:
        fields: dict[str, set[str]] = defaultdict(set)
        for key, field in splits:
            fields[key].add(field)
        self.uses = Counter[str]()
        self._beside = Counter[str]()  # KEY.word.x lies beside KEY.y.
        self._paired = Counter[str]()  # KEY.word.x lies beside KEY.x.
        self._complete = Counter[str]()  # KEY.word has several members, and KEY has none.
        stems = set()
        for key, own in fields.items():
            if (word := last_word(key)) is None:
                continue
            stem = key[: -len(word) - 1]
            stems.add(stem)
            self.uses[word] += 1
            if stem in fields:
                self._beside[word] += 1
                self._paired[word] += not own.isdisjoint(fields[stem])
            elif len(own) > 1:
                self._complete[word] += 1
        self._stems = len(stems)

    def extends_an_example(self, word: str) -> bool:
        """The strong sign of a label: its members lie beside plainer ones."""
        paired = self._paired[word]
        if paired and word.isidentifier():  # a.wav a.tgt.wav
            return True
        if paired * 2 > self.uses[word]:  # a.wav a.0.wav, but not one t_1.wav among t_1.5.wav t_2.5.wav t_3.5.wav
            return True
        # a.wav a.fbank.npy, but not talk.txt beside a hundred of talk.0001.wav
        return self._beside[word] * 2 > self.uses[word] and len(self.uses) <= max(self._stems, _FEW_WORDS)

    def is_label(self, word: str) -> bool:
        if self.extends_an_example(word):
            return True
        if not word.isidentifier():  # sp0.9-utt.wav
            return False
        if self.uses[word] * 2 < self._stems:  # Most examples lack it: a.x.wav b.y.wav c.z.wav
            return False
        if self._complete[word] and len(self.uses) == 1:  # a.slow.wav a.slow.txt
            return False
        if re.fullmatch(r"[A-Za-z_]+", word):  # a.clean.wav a.noisy.wav
            return len(self.uses) <= max(self._stems, _FEW_WORDS)
        # a.fbank80.npy b.fbank80.npy, but not spk.utt1.wav spk.utt2.wav
        return self._stems > 1 and len(self.uses) <= self._stems


def _with_labels_found(splits: list[Split], *, sure: bool) -> list[Split]:
    """Moves words from the ends of keys into fields, for as long as any are labels. With `sure`, by strong signs."""
    while any("." in key for key, _ in splits):
        evidence = _Evidence(splits)
        words = set(filter(evidence.extends_an_example if sure else evidence.is_label, evidence.uses))
        if not words:
            break
        splits = [_moved(split, words) for split in splits]
    return splits


def _moved(split: Split, words: Collection[str]) -> Split:
    word = last_word(split.key)
    if word is None or word not in words:
        return split
    return Split(split.key[: -len(word) - 1], f"{word.lower()}.{split.field}")


def _refuse_chance_pairs(splits: Sequence[Split], shard: str) -> None:
    """In a shuffled corpus, a few examples such as `u1.slow` lie beside their `u1`, and look like fields of it."""
    labels = labels_of({field for _, field in splits})
    if not labels:
        return
    fields: dict[str, set[str]] = defaultdict(set)
    for key, field in splits:
        fields[key].add(field)
    layouts = Counter(map(frozenset, fields.values()))
    plain_layouts = [layout for layout in layouts if not labels_of(layout)]
    for plain, label in itertools.product(plain_layouts, sorted(labels)):
        labelled = frozenset(f"{label}.{suffix}" for suffix in plain)
        if min(layouts[plain], layouts[labelled]) > max(layouts[plain | labelled], 1):
            suffix = min(plain)
            raise OptionError(
                f"{shard}: most members such as KEY.{label}.{suffix} have no KEY.{suffix} beside them, so it is "
                f"unclear whether {label!r} belongs to the key. If they are examples of their own, give "
                "sb.Source(shards, dots='key'), and else dots='field'."
            )


@dataclass(frozen=True)
class NameRule:
    """How the names of one corpus split. `dots` is the user's choice, or "kept" for the split of a version 1 index."""

    dots: str = "auto"
    labels: frozenset[str] = frozenset()

    @staticmethod
    def judged(*shards: Iterable[str]) -> "NameRule":
        """The rule that the names of some shards suggest. Only members of one shard lie beside each other."""
        splits = [_at_last_dot(f"{number}/{name}") for number, names in enumerate(shards) for name in names]
        splits = _with_labels_found(splits, sure=False)
        return NameRule("auto", labels_of(field for _, field in splits))

    @property
    def mark(self) -> list[str]:
        return [self.dots, *sorted(self.labels)]

    def _at_longest_label(self, name: str) -> Split:
        field = _base(name).partition(".")[2]
        while "." in field and field.rpartition(".")[0].lower() not in self.labels:
            field = field.partition(".")[2]
        return Split(name[: -len(field) - 1], field.lower())

    def split(self, names: Sequence[str], shard: str) -> list[Split]:
        """Key and field of each member. A rare label that the rule has not met is known by its neighbours."""
        if self.dots == "field":
            return [Split(key, field.lower()) for key, field in map(_at_first_dot, names)]
        splits = list(map(self._at_longest_label if self.labels else _at_last_dot, names))
        if self.dots == "auto":
            splits = _with_labels_found(splits, sure=True)
            _refuse_chance_pairs(splits, shard)
        return splits


def split_members(stored: Sequence[str], rule: NameRule, shard: str, *, ours: bool) -> dict[int, Split]:
    """Key and field of the members that belong to examples, by their number."""
    names = list(map(without_gz, stored))
    if ours:
        return dict(enumerate(map(split_own, names)))
    splits = rule.split(names, shard)
    return {at: splits[at] for at in without_notes(names, splits)}
