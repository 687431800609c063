"""The files of RETURNN's HDFDataset, in which each stream's sequences lie end to end."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ShardError
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.hdf import open_hdf
from streambatch.manifests.returnn.datasets import Values, frames_of, text_in
from streambatch.manifests.returnn.nextgen import is_next_gen, next_gen_entries

HDF_MAGIC = b"\x89HDF"

_INPUTS = "inputs"
_TARGETS = "targets/data"
_REMEDY = "Write it again with hdf_dump."
_KNOWN = {
    "seqTags": "the key",
    "seqLengths": "where each sequence lies",
    "labels": "not needed: labels are served as their numbers",
}


def _datasets(file: Any) -> list[str]:
    """In the order of the columns of seqLengths. A target that is only declared has a column too."""
    declared = file["targets/size"].attrs if "targets/size" in file else ()
    targets = sorted({*file.get(_TARGETS, ()), *declared})
    inputs = [_INPUTS] if _INPUTS in file else []
    return inputs + [f"{_TARGETS}/{target}" for target in targets]


def _lengths(file: Any, path: Path) -> dict[str, Ints]:
    """By dataset."""
    table = file["seqLengths"][...].astype(np.int64)
    names = _datasets(file)
    if table.ndim == 1:  # The oldest files have one length for all streams.
        table = np.repeat(table[:, None], len(names), 1)
    elif names == [_INPUTS]:  # A spare column stands for targets that are not there.
        table = table[:, :1]
    elif _INPUTS not in names and table.shape[1] == len(names) + 1:  # And here one stands for inputs.
        table = table[:, 1:]
    if not names or table.shape != (len(file["seqTags"]), len(names)) or (table < 0).any():
        raise ShardError(
            f"{path} has {len(file['seqTags'])} tags and the streams {names}, which its seqLengths of shape "
            f"{file['seqLengths'].shape} do not describe. {_REMEDY}"
        )
    return {name: column for name, column in zip(names, table.T, strict=True) if name in file}


def _values(path: Path, dataset: Any, lengths: Ints) -> Values:
    if dataset.dtype.kind in "OS":
        texts = list(map(text_in, dataset[...]))
        is_one_each = bool((lengths == 1).all())
        return lambda start, count: texts[start] if is_one_each else texts[start : start + count]
    return frames_of(path, dataset)


def _stream(file: Any, path: Path, name: str, lengths: Ints, context: Context) -> Iterator[Any]:
    """Each sequence's value. The file may be closed before they are drawn."""
    dataset = file[name]
    listed = int(lengths.sum())
    told = f"In {path}, {name} has {len(dataset):,} frames, and seqLengths gives it {listed:,}."
    if listed > len(dataset):
        raise ShardError(f"{told} {_REMEDY}")
    if listed < len(dataset):
        context.report.notice(f"{told} The rest is left out.")
    starts = np.cumsum(lengths) - lengths
    return map(_values(path, dataset, lengths), map(int, starts), map(int, lengths))


def _streams(file: Any, path: Path, context: Context) -> dict[str, Iterator[Any]]:
    """By field."""
    report = context.report
    of_inputs = "data" if f"{_TARGETS}/features" in file else "features"
    streams = {}
    for name, lengths in _lengths(file, path).items():
        field = of_inputs if name == _INPUTS else name.removeprefix(f"{_TARGETS}/")
        streams[field] = _stream(file, path, name, lengths, context)
        report.fates[name] = f"the field {field!r}"
    if _INPUTS in file and of_inputs != "data":
        report.aliases["data"] = of_inputs
    for name in sorted(set(file) - {_INPUTS, "targets"}):
        report.fates[name] = _KNOWN.get(name, "left out: it is no stream of sequences")
        if name not in _KNOWN:
            report.notice(f"{name!r} is left out of the HDF files, as it is no stream of sequences.")
    return streams


def hdf_entries(path: Path, context: Context) -> Iterator[Entry]:
    try:
        with open_hdf(context.disk.file(path).location) as file:
            if is_next_gen(file):
                yield from next_gen_entries(file, path, context)
                return
            keys = list(map(text_in, file["seqTags"][...]))
            streams = _streams(file, path, context)
    except (OSError, KeyError, TypeError, UnicodeError) as error:
        raise ShardError(f"{path} is damaged or no RETURNN HDF dataset ({error}). {_REMEDY}") from error
    for number, key in enumerate(keys):
        yield Entry(key, f"{path}: sequence {number}", {field: next(values) for field, values in streams.items()})
