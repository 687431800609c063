"""Reads through io_submit give what plain reads give, or say that they did not."""

import numpy as np
import pytest

import streambatch as sb
from streambatch.storage import batched
from streambatch.storage.files import LocalFile, Memory

COUNT = 700  # Several calls' worth.


@pytest.fixture
def contents():
    return np.random.default_rng(0).integers(0, 256, (2, 5000), np.uint8)


@pytest.fixture
def files(tmp_path, contents):
    if batched._calls is None or batched._context(batched._calls) is None:
        pytest.skip("This system has no io_submit.")
    for number, data in enumerate(contents):
        data.tofile(tmp_path / str(number))
    return [LocalFile.at(str(tmp_path / str(number))) for number in range(2)]


def read(files, offsets, room=COUNT * 10):
    which = np.arange(COUNT) % 2
    out = np.zeros(room, np.uint8)
    return out if batched.read_batched(files, which, offsets, out, np.arange(COUNT) * 10, np.full(COUNT, 7)) else None


def test_each_range_goes_to_its_place(files, contents):
    offsets = np.random.default_rng(1).integers(0, 4990, COUNT)
    out = read(files, offsets).reshape(COUNT, 10)
    assert out[:, :7].tolist() == [contents[n % 2, at : at + 7].tolist() for n, at in enumerate(offsets)]
    assert not out[:, 7:].any()


def test_what_it_cannot_read_whole_is_left_to_plain_reads(files):
    offsets = np.zeros(COUNT, np.int64)
    assert read([files[0], Memory(bytes(9))], offsets) is None
    assert read(files, offsets, room=COUNT * 10 - 4) is None
    offsets[300] = 4999
    assert read(files, offsets) is None


@pytest.mark.parametrize("forbidden", [False, True])
def test_threads_give_the_batches_of_one_thread(tmp_path, monkeypatch, forbidden):
    if forbidden:
        monkeypatch.setattr(batched, "_context", lambda calls: None)
    sb.write(({"x": np.random.default_rng(n).random((300 + n, 8))} for n in range(20)), tmp_path)
    one, several = (list(sb.BatchDataset(tmp_path, max_cuts=9, chunking="100:50", threads=n)) for n in (1, 3))
    assert [batch["x"].tolist() for batch in several] == [batch["x"].tolist() for batch in one]
