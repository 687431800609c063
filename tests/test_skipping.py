"""An ExampleError from a user's code is skipped like any other, and no sound row is read twice for it."""

from collections import Counter

import numpy as np
import pytest

import streambatch as sb
from tests.corpora import check_rows, frames, once, seen, some_lengths, write_features

COUNT = 200
BAD = {f"u{n}" for n in range(3, COUNT, 20)}
SOUND = once(COUNT) - Counter(BAD)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("shards"), some_lengths(COUNT))


@pytest.mark.parametrize("stage", ["waveform", "features"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_transform_may_reject_an_example(shards, stage, stream):
    calls = Counter()

    def reject(example, rng):
        calls[example["key"]] += 1
        if example["key"] in BAD:
            raise sb.ExampleError("all silence")

    options = {"max_cuts": 100, "transforms": [sb.Transform(reject, stage=stage)], "stream": stream}
    dataset = sb.BatchDataset(shards, on_error="skip", **options)
    batches = list(dataset)
    assert (seen(batches), calls, dataset.counts()) == (SOUND, once(COUNT), {"skipped": len(BAD)})
    for batch in batches:
        check_rows(batch)
        assert batch["n"].tolist() == [int(key[1:]) for key in batch["keys"]]
    with pytest.raises(sb.ExampleError, match=r"\.tar: example 'u\d*3': all silence"):
        list(sb.BatchDataset(shards, **options))


def test_a_batch_transform_rejects_its_whole_batch_and_the_step_is_kept(shards):
    def reject(batch, rng):
        if "u0" in batch["keys"]:
            raise sb.ExampleError("too loud")

    options = {"ordering": "stored", "on_error": "skip", "transforms": [sb.Transform(reject, stage="batch")]}
    dataset = sb.BatchDataset(shards, max_cuts=4, **options)
    batches = list(dataset)
    assert (len(batches), once(COUNT) - seen(batches)) == (len(dataset), once(4))
    assert dataset.counts() == {"skipped": 4, "repeated": 1}


def test_any_other_error_of_a_transform_ends_the_job(shards):
    with pytest.raises(sb.Error, match="ZeroDivisionError"):
        list(sb.BatchDataset(shards, max_cuts=4, on_error="skip", transforms=[lambda example, rng: 1 / 0]))


class Picky(sb.Array):
    """Goes straight into the batch."""

    reads_made = Counter()  # noqa: RUF012

    def copies(self, form):
        return False

    def read(self, cell, start, out):
        super().read(cell, start, out)
        key = f"u{int(out[0, 0]) // 10_000}"
        self.reads_made[key] += 1
        if key in BAD:
            raise sb.ExampleError("damaged")


@pytest.mark.parametrize("options", [{}, {"packing": sb.Packing(150, gap=2)}])
def test_the_sound_rows_of_a_batch_move_up_without_a_second_read(shards, options):
    Picky.reads_made.clear()
    fields = {"y": sb.Array(pad_value=-1), "x": Picky(), "text": sb.Text()}
    batches = list(sb.BatchDataset(shards, fields, max_cuts=100, on_error="skip", **options))
    assert (seen(batches), Picky.reads_made) == (SOUND, once(COUNT))
    for batch in batches:
        rows = sb.unpack(batch, "x") if options else [row[:n] for row, n in zip(batch["x"], batch["x_lens"])]
        for key, row, text in zip(batch["keys"], rows, batch["text"], strict=True):
            np.testing.assert_array_equal(row, frames(key, len(row)))
            assert text == f"text {key[1:]}"
        assert (batch["y"] >= 0).sum() == batch["y_lens"].sum()
