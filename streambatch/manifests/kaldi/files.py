"""Which files of a data folder may become fields, as far as their names tell."""

import re
from collections.abc import Collection
from pathlib import Path

from streambatch.formats.kinds import AUDIO_SUFFIXES
from streambatch.formats.names import KALDI_LABELS
from streambatch.manifests.context import Context
from streambatch.manifests.paths import name_of

WAV = "wav.scp"
FEATS = "feats.scp"
SEGMENTS = "segments"
FRAME_SHIFT = "frame_shift"
LEADS = r"(wav|feats)\.scp(\.gz)?"

_PAYLOAD = "|".join(sorted({*AUDIO_SUFFIXES, "ark", "npy", "mat", "vec", "mp4"}))
_IN_FOLDER = rf"(?!.*\.({_PAYLOAD}|log)$).*"
_BESIDE_ONE = r"(?!.*\.scp(\.gz)?$)(segments|frame_shift|text|text[._].*|.*_text|(utt|reco|spk)2[^.]*)(\.gz)?"
_MOST_FILES = 100  # A folder may hold a transcript for each clip.
_SHOWN_FILES = 5

_BOOKKEEPING = re.compile(r"feats_type|feats_dim|audio_format|(readme|licen[cs]e).*")
_UNREAD = {
    r"cmvn.*": "it holds statistics of speakers, not of utterances",
    r"(.*\.)?(stm|ctm|rttm|uem)": "it has several lines for a recording. Add it with join=",
    r".*(\.(bak|backup|old|orig|tmp|temp|swp)|~)": "it is a backup",
    r"(.*\.)?glm|.*\.(jsonl?|csv|tsv|ya?ml|conf|sh|py|pl|md|lab|textgrid|tar|zip|pt|npz)": "it is no Kaldi table",
}
_JOB_NUMBER = re.compile(r"\.\d+(?=(\.scp)?$)")


def _is_usual(name: str) -> bool:
    return name in KALDI_LABELS or name.endswith(".scp") or re.fullmatch(_BESIDE_ONE, name) is not None


def _why_unread(name: str, names: Collection[str]) -> str | None:
    whole = _JOB_NUMBER.sub("", name)
    if whole != name and whole in names and whole != "text":
        return f"it is one job's part of {whole}"
    return next((why for pattern, why in _UNREAD.items() if re.fullmatch(pattern, name)), None)


class DataFolder:
    """Those of a folder, or the labels beside one `.scp` file or archive. Each gets a fate."""

    def __init__(self, source: Path, context: Context) -> None:
        self.is_folder = context.disk.is_folder(source)
        self.paths: dict[str, Path] = {}  # By the name that Kaldi gives them.
        self._folder = source if self.is_folder else source.parent
        self._report = context.report
        self._left_out: list[str] = []
        found = context.disk.named_in(self._folder, _IN_FOLDER if self.is_folder else _BESIDE_ONE)
        found.sort(key=lambda path: (not _is_usual(name_of(path)), not path.name.islower()))  # `text` before `Text`.
        most = sum(_is_usual(name_of(path)) for path in found) + _MOST_FILES
        names = set(map(name_of, found))
        for path in found[:most]:
            if path != source and context.disk.is_file(path):
                self._sort_in(path, names)
        if len(found) > most:
            self._left_out.append(f"{len(found) - most:,} files from {found[most].name} on (there are too many)")
        if self.is_folder and context.disk.named_in(source, r".*\.ark"):
            self._report.fates["*.ark"] = "read where an .scp file names them"

    def _sort_in(self, path: Path, names: Collection[str]) -> None:
        name = name_of(path)
        if name == "spk2utt" and "utt2spk" in names:
            self.note(path, "not needed: it restates utt2spk")
        elif _BOOKKEEPING.fullmatch(name):
            self.note(path, "not needed: it says nothing of single utterances")
        elif why := _why_unread(name, names):
            self.leave_out(path, why)
        elif name in self.paths:
            self.leave_out(path, f"{self.paths[name].name} is read")
        else:
            self.paths[name] = path

    def note(self, path: Path, fate: str) -> None:
        self._report.fates[path.name] = fate

    def leave_out(self, path: Path, why: str) -> None:
        self.note(path, f"left out: {why}")
        self._left_out.append(f"{path.name} ({why})")

    def tell_left_out(self) -> None:
        if self._left_out:
            rest = len(self._left_out) - _SHOWN_FILES
            more = f"; and {rest} more, which `streambatch inspect` lists" if rest > 0 else ""
            self._report.notice(f"Left out of {self._folder}: {'; '.join(self._left_out[:_SHOWN_FILES])}{more}.")
