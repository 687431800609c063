"""What `sb.write` is given is what is read, or an error."""

import numpy as np
import pytest

import streambatch as sb
from tests.corpora import encoded, signal


def batch_of(shards):
    return next(iter(sb.BatchDataset(shards, {"x": sb.Array()}, max_cuts=9, ordering="stored")))


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_an_empty_list_among_arrays_is_an_empty_array(tmp_path, format):
    shards = sb.write([{"x": [1, 2], "n": [1]}, {"x": [1], "n": []}], tmp_path, format=format)
    batch = next(iter(sb.BatchDataset(shards, {"x": sb.Array(), "n": sb.Array()}, max_cuts=9, ordering="stored")))
    assert batch["n_lens"].tolist() == [1, 0]


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_generator_may_fill_one_array_again(tmp_path, format):
    def examples():
        array = np.zeros(1)
        for n in range(3):
            array[:] = n
            yield {"x": array}

    assert batch_of(sb.write(examples(), tmp_path, format=format))["x"].tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("values", [[2**53 + 1, 0.5], [np.ones(2, np.complex64)]])
def test_what_parquet_cannot_hold_is_refused(tmp_path, values):
    with pytest.raises(sb.ExampleError, match=r"Example '0': 'x' is .* Use tar"):
        sb.write([{"x": value} for value in values], tmp_path, format="parquet")


@pytest.mark.parametrize("apart", [False, True])
def test_a_named_field_may_be_wav_here_and_flac_there(tmp_path, apart):
    sounds = [encoded(signal(99, 0), 8000, format) for format in ("WAV", "FLAC")]
    examples = [{"key": str(n), "audio": sound, "target": sound} for n, sound in enumerate(sounds)]
    parts = [[example] for example in examples] if apart else [examples]
    for number, part in enumerate(parts):
        sb.write(part, tmp_path / str(number))
    (batch,) = sb.BatchDataset(str(tmp_path / "*" / "*.tar"), max_cuts=2)
    assert batch["target_lens"].tolist() == [99, 99]
