"""Links to frames in HDF5 files."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError, need
from streambatch.fields.base import guarded
from streambatch.formats.refs import RAW, Form, Ref
from streambatch.manifests.links.base import Link, LinkKind, made_in_spans
from streambatch.storage.files import stamp_of


def open_hdf(path: str) -> Any:
    h5py = need("h5py", "returnn")
    try:
        return h5py.File(path, "r", locking=False)  # Network disks often have no locks.
    except OSError as error:
        if "locking" not in str(error):
            raise
    return h5py.File(path, "r")  # This process has it open already, and HDF5 wants the same flags.


@functools.lru_cache(32)
def _dataset(path: str, stamp: int, name: str, process: int) -> Any:  # noqa: ARG001 (HDF5 handles do not survive a fork)
    return open_hdf(path)[name]


@dataclass(frozen=True)
class HdfFrames(Link):
    path: str
    dataset: str
    start: int
    length: int

    def open(self) -> Ref:
        dataset = guarded(_dataset, self.path, stamp_of(self.files), self.dataset, os.getpid())
        if self.start + self.length > len(dataset):
            raise ExampleError(f"{self.dataset} ends before the lengths in seqLengths do. Write the file again.")

        def make(start: int, count: int) -> AnyArray:
            first = self.start + start
            return np.asarray(dataset[first : first + count])

        return made_in_spans(self.length, Form(RAW, dataset.dtype.newbyteorder("=").str, dataset.shape[1:]), make)

    @property
    def files(self) -> Sequence[str]:
        return (self.path,)

    @property
    def kind(self) -> LinkKind:
        return "array"
