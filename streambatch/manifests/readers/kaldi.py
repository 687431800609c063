"""Kaldi and ESPnet data folders, single `.scp` files, and archives."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from streambatch.errors import ShardError
from streambatch.formats.textfiles import keyed_lines, lines
from streambatch.manifests.arks import ark_items, common_dtype, is_gzipped_archive
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.entry import Entry
from streambatch.manifests.kaldi.fields import FieldFiles
from streambatch.manifests.kaldi.files import FEATS, FRAME_SHIFT, LEADS, SEGMENTS, WAV, DataFolder
from streambatch.manifests.kaldi.scripts import Script
from streambatch.manifests.kaldi.segments import SegmentLine, segment_in
from streambatch.manifests.links.base import FIELD_OF_KIND, Broken
from streambatch.manifests.lookup import Lookup
from streambatch.manifests.paths import name_of

RANK = 20

_Utterances = Iterable[tuple[Entry, SegmentLine | Broken | None]]


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    if disk.is_folder(paths[0]):
        return bool(disk.named_in(paths[0], LEADS))
    return name_of(paths[0]).endswith(".scp") or _is_archive(paths[0], disk)


def _is_archive(path: Path, disk: Disk) -> bool:
    return name_of(path).endswith(".ark") or (path.suffix == ".gz" and is_gzipped_archive(disk.file(path)))


def _note_frame_rate(files: DataFolder, context: Context) -> None:
    if path := files.paths.pop(FRAME_SHIFT, None):
        with contextlib.suppress(ValueError, ZeroDivisionError, StopIteration):
            _, seconds = next(lines(context.disk.file(path)))
            context.rates["features"] = 1 / float(seconds)
            files.note(path, "the frame rate of 'features'")
            return
        files.leave_out(path, "it holds no number of seconds")


def _lead_of(folder: Path, files: DataFolder, context: Context) -> Script:
    """A folder of features is often copied without its audio."""
    if WAV in files.paths:
        wav = Script(files.paths.pop(WAV), context)
        fault = FEATS in files.paths and wav.fault()
        if not fault:
            return wav
        files.note(wav.path, f"left out: {fault}")
        context.report.notice(f"Only the features are read. In {wav.path}, {fault}")
    if FEATS not in files.paths:
        raise ShardError(f"{folder} holds no wav.scp or feats.scp. Give a Kaldi data folder, or one .scp file.")
    return Script(files.paths.pop(FEATS), context)


def _is_cut(lead: Script, segments: Path, context: Context) -> bool:
    """Whether the keys of an .scp file name the recordings of `segments`."""
    if lead.kind != "audio" or name_of(lead.path) == FEATS:
        return False
    if name_of(lead.path) == WAV:
        return True
    with Lookup(lead.rows()) as keys:
        rows = keyed_lines(context.disk.file(segments))
        return any(line.split(maxsplit=1)[0] in keys for _, _, line in rows if line)


def _filled(utterances: _Utterances, field_files: FieldFiles, files: DataFolder, context: Context) -> Iterator[Entry]:
    if segments := files.paths.pop(SEGMENTS, None):
        files.note(segments, "not needed: what is read is already cut into utterances")
    _note_frame_rate(files, context)
    field_files.add_files(files.paths.values())
    files.tell_left_out()
    for entry, segment in utterances:
        yield field_files.fill(entry, segment)
    field_files.tell_mismatches()


def _segmented(lead: Script, files: DataFolder, context: Context) -> Iterator[Entry]:
    path = files.paths.pop(SEGMENTS)
    file = context.disk.file(path)
    files.note(path, "the utterances, as parts of recordings")
    with FieldFiles(files, path, lambda: keyed_lines(file), "audio", context) as field_files:
        field_files.add_recordings(lead)
        utterances = ((Entry(key, where, {}), segment_in(line)) for where, key, line in keyed_lines(file))
        yield from _filled(utterances, field_files, files, context)


def _listed(lead: Script, files: DataFolder, context: Context) -> Iterator[Entry]:
    if SEGMENTS in files.paths and _is_cut(lead, files.paths[SEGMENTS], context):
        yield from _segmented(lead, files, context)
        return
    field = FIELD_OF_KIND[lead.kind]
    files.note(lead.path, f"the utterances, and the field {field!r}")
    with FieldFiles(files, lead.path, lead.rows, field, context) as field_files:
        utterances = ((Entry(key, where, {field: lead.link(line)}), None) for where, key, line in lead.rows())
        yield from _filled(utterances, field_files, files, context)


def _archived(path: Path, dtype: str | None, files: DataFolder, context: Context) -> Iterator[Entry]:
    file = context.disk.file(path)

    def entries() -> Iterator[Entry]:
        for key, offset, value in ark_items(file, dtype):
            yield Entry(key, f"{path}, byte {offset}", {FIELD_OF_KIND[value.link.kind]: value.link})

    def keys() -> Iterator[tuple[str, str, str]]:
        return ((entry.where, entry.key, "") for entry in entries())

    field = next((name for entry in entries() for name in entry.values), "features")
    files.note(path, f"the utterances, and the field {field!r}")
    with FieldFiles(files, path, keys, field, context) as field_files:
        yield from _filled(((entry, None) for entry in entries()), field_files, files, context)


def _stored_dtype(lead: Script | Path, context: Context) -> str | None:
    if isinstance(lead, Script):
        return lead.stored_dtype()
    return common_dtype(item.value.dtype for item in ark_items(context.disk.file(lead)))


def _opened(source: Path, context: Context) -> tuple[Script | Path, DataFolder]:
    """What lists the utterances, and the files that go with it."""
    files = DataFolder(source, context)
    if files.is_folder:
        return _lead_of(source, files, context), files
    return source if _is_archive(source, context.disk) else Script(source, context), files


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    context.why_none["text"] = "there is no file called `text` with a line for each utterance."
    opened = [_opened(path, context) for path in paths]
    dtype = common_dtype(_stored_dtype(lead, context) for lead, _ in opened)
    for lead, files in opened:
        if isinstance(lead, Script):
            yield from _listed(lead.of_type(dtype), files, context)
        else:
            yield from _archived(lead, dtype, files, context)
