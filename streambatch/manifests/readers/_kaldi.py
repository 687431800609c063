"""Kaldi and ESPnet data folders, single `.scp` files, and archives."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from streambatch.convert.pending import Pending, file_of
from streambatch.errors import ExampleError, ShardError
from streambatch.formats.names import KALDI_LABELS
from streambatch.formats.refs import Ref
from streambatch.formats.textfiles import keyed_lines, lines
from streambatch.manifests.arks import ark_entries, ark_value
from streambatch.manifests.context import Context
from streambatch.manifests.decoders import piped
from streambatch.manifests.entry import Entry, Payload
from streambatch.manifests.links.cuts import Cut
from streambatch.manifests.lookup import Lookup
from streambatch.manifests.paths import local, name_of, named_in

RANK = 20

_Files = Mapping[str, Path]  # By the name that Kaldi gives them.

_NAMES = (*KALDI_LABELS, "wav.scp", "feats.scp", "segments", "frame_shift")
_IN_ARCHIVE = re.compile(r"(?P<path>.+):(?P<offset>\d+)(?:\[(?P<ranges>[\d:, ]*)\])?")
_TO_THE_END = -1  # As the end of a segment.
_MOST_SECONDS = 1e9


def _files_in(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in named_in(folder, rf"({'|'.join(_NAMES)})(\.gz)?"):
        files.setdefault(name_of(path), path)
    return files


def _files_of(source: Path) -> _Files:
    """A single `.scp` file goes with the labels beside it, but not with the other `.scp` files."""
    if source.is_dir():
        return _files_in(source)
    beside = _files_in(source.absolute().parent)
    files = {name: path for name, path in beside.items() if not name.endswith(".scp")}
    files["wav.scp" if "wav" in name_of(source) else "feats.scp"] = source
    return files


def detect(paths: Sequence[Path]) -> bool:
    if not paths[0].is_dir():
        return name_of(paths[0]).endswith((".scp", ".ark"))
    files = _files_in(paths[0])
    return "wav.scp" in files or "feats.scp" in files


def _command(line: str, scp: Path, context: Context) -> Cut | None:
    """The audio of an .scp line that ends in a pipe."""
    if not line.endswith("|"):
        return None
    return piped(line.removesuffix("|").strip(), scp, context)


def _archived(archive: Ref, offset: int = 0, ranges: str = "") -> Payload:
    try:
        found = ark_value(file_of(archive), offset, ranges)
    except ExampleError as error:
        return Payload("features", error)
    return Payload(found.field, found.value)


def _payload(line: str, scp: Path, context: Context) -> Payload:
    """What the rest of an .scp line stands for."""
    if printed := _command(line, scp, context):
        return Payload("audio", printed.pending())
    inside = _IN_ARCHIVE.fullmatch(line)
    file = context.file(inside["path"] if inside else line, scp)
    if isinstance(file, Ref) and inside:
        return _archived(file, int(inside["offset"]), inside["ranges"] or "")
    if isinstance(file, Ref) and line.endswith(".mat"):
        return _archived(file)
    if line.endswith(".npy") or "feats" in scp.name:
        return Payload("features", file)
    return Payload("audio", file)


def _segment(line: str, recordings: Lookup, wav: Path, context: Context) -> Pending:
    try:
        name, first, last, *rest = line.split()
        start = float(first)
        end = float(last)
        channels = tuple(map(int, rest))
        if not abs(start) + abs(end) < _MOST_SECONDS:  # Nor is NaN.
            raise ValueError(line)
    except ValueError:
        return ExampleError(
            f"expected 'key recording start end', in seconds with a decimal point, but found {line!r}. Correct it."
        )
    listed = recordings.get(name)
    if listed is None:
        return ExampleError(f"its recording {name!r} is not in {wav}. Add it.")
    whole = _command(listed, wav, context) or Cut(_payload(listed, wav, context).value)
    cut = whole._replace(start=start, end=None if end == _TO_THE_END else end, channels=channels or whole.channels)
    return cut.pending()


def _listed(scp: Path, context: Context) -> Iterator[Entry]:
    for where, key, line in keyed_lines(local(scp)):
        field, value = _payload(line, scp, context)
        yield Entry(key, where, {field: value})


def _segments(segments: Path, wav: Path, context: Context) -> Iterator[Entry]:
    with Lookup(keyed_lines(local(wav))) as recordings:
        for where, key, line in keyed_lines(local(segments)):
            yield Entry(key, where, {"audio": _segment(line, recordings, wav, context)})


def _with_features(entries: Iterable[Entry], listing: Path, feats: Path, context: Context) -> Iterator[Entry]:
    with Lookup(keyed_lines(local(feats))) as features:
        for entry in entries:
            line = features.get(entry.key)
            if line is None:
                entry.values["features"] = ExampleError(f"it is not in {feats}. Run Kaldi's fix_data_dir.sh.")
            else:
                entry.values["features"] = _payload(line, feats, context).value
            yield entry
        if features.unused():
            raise ShardError(
                f"{feats} has {features.unused()} key(s) that {listing} lacks. Run Kaldi's fix_data_dir.sh, "
                "or convert feats.scp alone."
            )


def _first_fault(wav: Path, context: Context) -> ExampleError | None:
    """Why the first recording cannot be read. A folder of features is often copied without its audio."""
    for _, _, line in keyed_lines(local(wav)):
        value = _payload(line, wav, context).value
        return value if isinstance(value, ExampleError) else None
    return None


def _utterances(files: _Files, context: Context) -> Iterator[Entry]:
    if "wav.scp" not in files:
        return _listed(files["feats.scp"], context)
    wav = files["wav.scp"]
    feats = files.get("feats.scp")
    segments = files.get("segments")
    if feats and (fault := _first_fault(wav, context)):
        context.notices.append(f"Only the features were converted. In {wav}, {fault}")
        return _listed(feats, context)
    entries = _segments(segments, wav, context) if segments else _listed(wav, context)
    if feats:
        return _with_features(entries, segments or wav, feats, context)
    return entries


def _with_labels(entries: Iterable[Entry], files: _Files, context: Context, *, whole_folder: bool) -> Iterator[Entry]:
    with contextlib.ExitStack() as stack:
        tables = {}
        for name in KALDI_LABELS:
            if name in files:
                tables[name] = stack.enter_context(Lookup(keyed_lines(local(files[name]))))
        lacking = Counter[str]()
        for entry in entries:
            for name, table in tables.items():
                label = table.get(entry.key)
                entry.values[KALDI_LABELS[name]] = label
                if label is None:
                    lacking[name] += 1
            yield entry
        for name, table in tables.items():
            if lacking[name] or (whole_folder and table.unused()):
                context.notices.append(
                    f"{files[name]} lacks {lacking[name]} of the utterances, "
                    f"and lists {table.unused()} that have no data."
                )


def _note_frame_rate(frame_shift: Path, context: Context) -> None:
    with contextlib.suppress(ValueError, ZeroDivisionError, StopIteration):
        _, seconds = next(lines(local(frame_shift)))
        context.rates["features"] = 1 / float(seconds)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    for path in paths:
        files = _files_of(path)
        if "wav.scp" not in files and "feats.scp" not in files:
            raise ShardError(f"{path} holds no wav.scp or feats.scp. Give a Kaldi data folder.")
        if "frame_shift" in files:
            _note_frame_rate(files["frame_shift"], context)
        if name_of(path).endswith(".ark"):
            entries = ark_entries(local(path.absolute()), str(path))
        else:
            entries = _utterances(files, context)
        yield from _with_labels(entries, files, context, whole_folder=path.is_dir())
