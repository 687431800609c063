"""What lies in the datasets of an HDF file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from streambatch.formats.refs import RAW, Form
from streambatch.manifests.links.hdf import HdfFrames
from streambatch.manifests.links.stored import RawFrames

Values = Callable[[int, int], Any]  # From a sequence's first frame and their number.


def text_in(value: Any) -> str:
    return (value.decode() if isinstance(value, bytes) else str(value)).partition("\0")[0]


def frames_of(path: Path, dataset: Any) -> Values:
    """Links to them. Where they lie plainly, reading them needs no HDF5."""
    location = str(path)
    name = dataset.name.removeprefix("/")
    offset = dataset.id.get_offset()  # None unless it is contiguous.
    if offset is None or not dataset.dtype.isnative or dataset.id.get_storage_size() != dataset.nbytes:
        return lambda start, count: HdfFrames(location, name, start, count)
    form = Form(RAW, dataset.dtype.str, dataset.shape[1:])
    return lambda start, count: RawFrames(location, offset + start * form.frame_bytes, count, form.dtype, form.shape)
