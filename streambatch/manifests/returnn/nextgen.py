"""The files of RETURNN's NextGenHDFDataset, in which each sequence of each stream is a dataset of its own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.errors import ShardError
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.returnn.datasets import frames_of, text_in
from streambatch.storage import bounds

_SEGMENTS = "segment_alignment"
_PARSERS = ("feature_sequence", "sparse", _SEGMENTS)


def is_next_gen(file: Any) -> bool:
    return "seq_names" in file and "streams" in file


def _alignment(where: str, segments: Any) -> list[int]:
    """From rows of a class and a length. RETURNN gives for each frame its class, and then 1 if a segment ends."""
    if segments.shape[1:] != (2,) or (segments[:, 1] < 1).any() or segments[:, 1].sum() > bounds.TEXT_BYTES:
        raise ShardError(f"{where}: a {_SEGMENTS} must have rows of a class and a length in frames. Write it again.")
    classes, lengths = segments.astype(np.int64).T
    frames = np.zeros((lengths.sum(), 2), np.int64)
    frames[:, 0] = np.repeat(classes, lengths)
    frames[np.cumsum(lengths) - 1, 1] = 1
    return list(map(int, frames.ravel()))


def _parser(path: Path, name: str, stream: Any) -> str:
    parser = text_in(stream.attrs["parser"])
    if parser not in _PARSERS:
        raise ShardError(f"In {path}, the stream {name!r} has the unknown parser {parser!r}. Use one of {_PARSERS}.")
    return parser


def next_gen_entries(file: Any, path: Path, context: Context) -> Iterator[Entry]:
    """The file does not say which stream is the input, so each keeps its name."""
    streams = {name: (_parser(path, name, stream), stream["data"]) for name, stream in file["streams"].items()}
    context.report.fates |= {f"streams/{name}": f"the field {name!r}" for name in streams}
    for number, key in enumerate(map(text_in, file["seq_names"][...])):
        where = f"{path}: sequence {number}"
        values = {}
        for name, (parser, datasets) in streams.items():
            dataset = datasets.get(key.replace("/", "\\"))  # A slash would make a group.
            if dataset is None:
                raise ShardError(f"{where}: {key!r} is not in the stream {name!r}. Write the file again.")
            if parser == _SEGMENTS:
                values[name] = _alignment(where, dataset[...])
            else:
                values[name] = frames_of(path, dataset)(0, len(dataset))
        yield Entry(key, where, values)
