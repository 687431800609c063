"""The files that add a field to each utterance, and what their keys name."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from streambatch.errors import ShardError
from streambatch.formats.names import KALDI_LABELS
from streambatch.formats.textfiles import keyed_lines
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.kaldi.files import FEATS, DataFolder
from streambatch.manifests.kaldi.scripts import Script
from streambatch.manifests.kaldi.segments import SegmentLine
from streambatch.manifests.links.base import Broken, LinkKind
from streambatch.manifests.lookup import Lookup
from streambatch.manifests.numerals import AS_TEXT, reading_of
from streambatch.manifests.paths import name_of

Owner = Literal["utterance", "recording", "speaker"]
Rows = Iterable[tuple[str, str, str]]

_OWNER_BY_PREFIX: dict[str, Owner] = {"utt2": "utterance", "reco2": "recording", "spk2": "speaker"}
_TEXT = re.compile(r"(.*[._])?text([._].*)?|reco2file_and_channel|utt2uniq")  # Even if it is all digits.
_TOKEN_NUMBERS = re.compile(r".*[._]int")
_REMEMBERED_RECORDINGS = 1024


class _NoField(Exception):
    """Why a file is left out."""


@dataclass(kw_only=True)
class FieldFile:
    path: Path
    field: str
    owner: Owner
    table: Lookup
    parse: Callable[[str], Any]
    kind: LinkKind | None = None  # None for labels.
    is_needed: bool = False  # Whether an utterance that it lacks is bad.
    lacking: int = 0

    def _key(self, entry: Entry, segment: SegmentLine | Broken | None) -> str | None:
        if self.owner == "speaker":
            return entry.values.get("speaker")
        if self.owner == "utterance" or segment is None:
            return entry.key
        return segment.recording if isinstance(segment, SegmentLine) else None

    def value(self, entry: Entry, segment: SegmentLine | Broken | None) -> Any:
        is_cut = self.kind is not None and self.owner == "recording"
        if is_cut and isinstance(segment, Broken):
            return segment
        key = self._key(entry, segment)
        line = None if key is None else self.table.get(key)
        if line is None and self.kind and self.is_needed:
            what = f"its recording {key!r}" if is_cut else "it"
            return Broken(f"{what} is not in {self.path}. Add it, or run Kaldi's fix_data_dir.sh.", self.kind)
        if line is None:
            self.lacking += 1
            return None
        value = self.parse(line)
        return segment.of(value) if is_cut and isinstance(segment, SegmentLine) else value


class FieldFiles(contextlib.ExitStack):
    """`utterances` gives the rows of `listing`, which has the examples' keys. `taken` is the field that it fills."""

    def __init__(
        self, files: DataFolder, listing: Path, utterances: Callable[[], Rows], taken: str, context: Context
    ) -> None:
        super().__init__()
        self._files = files
        self._listing = listing
        self._utterance_rows = utterances
        self._context = context
        self._fields = {taken, *(field for name, field in KALDI_LABELS.items() if name in files.paths)}
        self._field_files: list[FieldFile] = []
        self._recordings: Lookup | None = None  # Only where segments cut them.

    @functools.cached_property
    def _utterances(self) -> Lookup:
        return self.enter_context(Lookup((where, key, "") for where, key, _ in self._utterance_rows()))

    def add_recordings(self, script: Script) -> None:
        """Those that the segments are cut from. They come before other files."""
        self._recordings = self._add_payload(script, "audio", "recording", is_needed=True).table

    def add_files(self, paths: Iterable[Path]) -> None:
        usual = [*KALDI_LABELS, FEATS]
        # The labels of speakers come last, as they need the speaker.
        for path in sorted(paths, key=lambda path: (name_of(path) not in usual, name_of(path).startswith("spk2"))):
            try:
                self._add_file(path)
            except _NoField as why:
                self._files.leave_out(path, str(why))
            except ShardError as error:
                if name_of(path) in usual or name_of(path).endswith(".scp"):
                    raise
                self._files.leave_out(path, str(error))

    def _rows(self, path: Path) -> Iterator[tuple[str, str, str]]:
        return keyed_lines(self._context.disk.file(path))

    def _add_file(self, path: Path) -> None:
        name = name_of(path)
        script = Script(path, self._context) if name.endswith(".scp") else None
        if script is None or not (script.lists_payload or name == FEATS):
            self._add_labels(path)
        elif name == FEATS:
            self._add_payload(script, self._free_field(path, "features"), "utterance", is_needed=True)
        else:
            owner = self._owner_by_keys(path, prefers_recordings=script.kind == "audio")
            if script.kind == "array" and owner == "recording":
                raise _NoField("it has arrays for whole recordings, which segments do not cut")
            if script.kind == "array" and (fault := script.fault()):  # Folders are often copied without archives.
                raise _NoField(fault)
            self._add_payload(script, self._free_field(path), owner)

    def _free_field(self, path: Path, wanted: str | None = None) -> str:
        name = path.name.removesuffix(".gz")
        field = wanted or name.removesuffix(".scp").removesuffix(".txt")
        if field in self._fields:
            field = name.replace(".", "_")
        while field in self._fields:
            field += "_"
        self._fields.add(field)
        return field

    def _owner_by_keys(self, path: Path, *, prefers_recordings: bool = False) -> Owner:
        """An utterance may have the name of its recording. Then audio is cut like wav.scp, and nothing else is."""
        utterances = 0
        recordings = 0
        count = 0
        for _, key, _ in self._rows(path):
            count += 1
            utterances += key in self._utterances
            recordings += self._recordings is not None and key in self._recordings
        if 2 * max(utterances, recordings) < min(count, len(self._utterances)) or not utterances + recordings:
            raise _NoField("its keys are not those of the utterances or recordings")
        is_of_recordings = recordings > utterances or (recordings == utterances and prefers_recordings)
        return "recording" if is_of_recordings else "utterance"

    def _owner_of_labels(self, path: Path) -> Owner:
        name = name_of(path)
        if name in KALDI_LABELS:
            return "utterance"
        owner = next((owner for prefix, owner in _OWNER_BY_PREFIX.items() if name.startswith(prefix)), None)
        if owner == "speaker" and "utt2spk" not in self._files.paths:
            raise _NoField("there is no utt2spk to give the speakers")
        if owner in ("utterance", "speaker") or (owner and self._recordings is not None):
            return owner
        if path.suffix == ".txt" and path.stem in self._utterances:
            raise _NoField("it is of one utterance only")
        return self._owner_by_keys(path)

    def _add_labels(self, path: Path) -> None:
        name = name_of(path)
        owner = self._owner_of_labels(path)
        if name not in KALDI_LABELS and next((line for _, _, line in self._rows(path) if line), "[") == "[":
            raise _NoField("its lines hold no values")
        is_text = name in KALDI_LABELS or (_TEXT.fullmatch(name) and not _TOKEN_NUMBERS.fullmatch(name))
        reading = AS_TEXT if is_text else reading_of(line for _, _, line in self._rows(path))
        table = self.enter_context(Lookup(self._rows(path)))
        field = KALDI_LABELS.get(name) or self._free_field(path)
        self._field_files.append(FieldFile(path=path, field=field, owner=owner, table=table, parse=reading.parse))
        self._files.note(path, f"the field {field!r}: {reading.name}, by {owner}")

    def _add_payload(self, script: Script, field: str, owner: Owner, *, is_needed: bool = False) -> FieldFile:
        script = script.of_type(script.stored_dtype())
        table = self.enter_context(Lookup(script.rows()))
        is_cut = owner == "recording"
        parse = functools.lru_cache(_REMEMBERED_RECORDINGS)(script.link) if is_cut else script.link
        field_file = FieldFile(
            path=script.path, field=field, owner=owner, table=table, parse=parse, kind=script.kind, is_needed=is_needed
        )
        self._field_files.append(field_file)
        self._files.note(script.path, f"the field {field!r}" + (", cut by segments" if is_cut else ""))
        return field_file

    def fill(self, entry: Entry, segment: SegmentLine | Broken | None) -> Entry:
        for field_file in self._field_files:
            entry.values[field_file.field] = field_file.value(entry, segment)
        return entry

    def tell_mismatches(self) -> None:
        """Once all entries are filled."""
        for field_file in self._field_files:
            unused = field_file.table.unused() if field_file.owner == "utterance" and self._files.is_folder else 0
            if unused and name_of(field_file.path) == FEATS:
                raise ShardError(
                    f"{field_file.path} has {unused} key(s) that {self._listing} lacks. Run Kaldi's fix_data_dir.sh, "
                    "or give feats.scp alone."
                )
            if field_file.lacking or unused:
                self._context.report.notice(
                    f"{field_file.path} lacks {field_file.lacking} of the utterances, and lists {unused} that "
                    "have no data."
                )
