"""Kaldi and ESPnet data folders, single `.scp` files, and archives."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streambatch.convert.arks import ark_entries, ark_value
from streambatch.convert.decoders import piped
from streambatch.convert.entry import Broken, Context, Cut, Entry, FileBytes, Pending, each, local, name_of, named_in
from streambatch.convert.spool import Lookup
from streambatch.errors import ShardError
from streambatch.formats.textfiles import keyed_lines, lines

RANK = 20

_TABLES = {"text": "text", "utt2spk": "speaker", "utt2lang": "language", "utt2category": "category"}
_NAMES = (*_TABLES, "wav.scp", "feats.scp", "segments", "frame_shift")


def _files(folder: Path) -> dict[str, Path]:
    return {name_of(path): path for path in reversed(named_in(folder, rf"({'|'.join(_NAMES)})(\.gz)?"))}


def detect(paths: Sequence[Path]) -> bool:
    if paths[0].is_dir():
        return not {"wav.scp", "feats.scp"}.isdisjoint(_files(paths[0]))
    return name_of(paths[0]).endswith((".scp", ".ark"))


def _value(text: str, scp: Path, context: Context) -> tuple[str, Pending]:
    """What the rest of an .scp line stands for."""
    if text.endswith("|"):
        return "audio", piped(text[:-1].strip(), scp, context)
    inside = re.fullmatch(r"(.+):(\d+)(?:\[([\d:, ]*)\])?", text)
    found = context.file(inside[1] if inside else text, scp)
    if isinstance(found, FileBytes) and (inside or text.endswith(".mat")):
        return ark_value(found.path, int(inside[2]) if inside else 0, (inside and inside[3]) or "")[:2]
    return "features" if text.endswith(".npy") or "feats" in scp.name else "audio", found


def _segment(text: str, recordings: Lookup, scp: Path, context: Context) -> Pending:
    try:
        name, *times = text.split()
        start, end, channel = float(times[0]), float(times[1]), tuple(map(int, times[2:]))
        if not abs(start) + abs(end) < 1e9:
            raise ValueError(text)
    except (ValueError, IndexError):
        return Broken(
            f"expected 'key recording start end', in seconds with a decimal point, but found {text!r}. Correct it."
        )
    if (line := recordings.get(name)) is None:
        return Broken(f"its recording {name!r} is not in {scp}. Add it.")
    recording = _value(line, scp, context)[1]
    whole = recording if isinstance(recording, Cut) else Cut(recording)
    return replace(whole, start=start, end=None if end == -1 else end, channels=channel or whole.channels)


def _utterances(
    files: dict[str, Path], stack: contextlib.ExitStack, context: Context
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    def lookup(name: str) -> Lookup:
        return stack.enter_context(contextlib.closing(Lookup(keyed_lines(local(files[name])))))

    wav, feats, segments = files.get("wav.scp"), files.get("feats.scp"), files.get("segments")
    if (
        wav
        and feats
        and isinstance(
            first := next((_value(text, wav, context)[1] for _, _, text in keyed_lines(local(wav))), None), Broken | Cut
        )
    ):
        inner = first.recording if isinstance(first, Cut) else first
        if isinstance(inner, Broken):
            context.notices.append(f"Only the features were converted. In {wav}, {inner.why}")
            wav = None
    recordings = lookup("wav.scp") if wav and segments else None
    listing = segments if recordings else wav or feats
    features = lookup("feats.scp") if feats and wav else None
    assert listing is not None
    for where, key, text in keyed_lines(local(listing)):
        values = (
            {"audio": _segment(text, recordings, wav, context)}
            if recordings and wav
            else dict([_value(text, listing, context)])
        )
        if features and feats:
            line = features.get(key)
            values["features"] = (
                Broken(f"it is not in {feats}. Run Kaldi's fix_data_dir.sh.")
                if line is None
                else _value(line, feats, context)[1]
            )
        yield where, key, values
    if features and feats and (unused := features.unused()):
        raise ShardError(
            f"{feats} has {unused} key(s) that {listing} lacks. Run Kaldi's fix_data_dir.sh, "
            "or convert feats.scp alone."
        )


def _read(path: Path, context: Context) -> Iterator[Entry]:
    files = _files(path if path.is_dir() else path.absolute().parent)
    if not path.is_dir():
        role = "wav.scp" if "wav" in name_of(path) else "feats.scp"
        files = {name: own for name, own in files.items() if not name.endswith(".scp")} | {role: path}
    if "frame_shift" in files:
        with contextlib.suppress(ValueError, ZeroDivisionError, StopIteration):
            context.rates["features"] = 1 / float(next(lines(local(files["frame_shift"])))[1])
    with contextlib.ExitStack() as stack:
        tables = {
            name: stack.enter_context(contextlib.closing(Lookup(keyed_lines(local(files[name])))))
            for name in _TABLES
            if name in files
        }
        found: Iterator[tuple[str, str, dict[str, Any]]] = _utterances(files, stack, context)
        if name_of(path).endswith(".ark"):
            found = (
                (f"{path}, byte {at}", key, {field: value})
                for key, at, field, value in ark_entries(str(path.absolute()))
            )
        lacking = dict.fromkeys(tables, 0)
        for where, key, values in found:
            for name, table in tables.items():
                values[_TABLES[name]] = table.get(key)
                lacking[name] += values[_TABLES[name]] is None
            yield Entry(key, where, values)
        for name, table in tables.items():
            if lacking[name] or (path.is_dir() and table.unused()):
                context.notices.append(
                    f"{files[name]} lacks {lacking[name]} of the utterances, "
                    f"and lists {table.unused()} that have no data."
                )


read = each(_read)
