"""An entry has one type in every batch, no cast loses a value, and text stays text."""

import io
import math
from fractions import Fraction

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streambatch as sb
from streambatch.collate import collate_features
from streambatch.fields.casting import cast
from tests.corpora import pack


def entries(shards, field, **options):
    dataset = sb.BatchDataset(shards, field and {"v": field}, **{"max_cuts": 2, "ordering": "stored", **options})
    return [batch["v"] for batch in dataset]


def plain(entry):
    if isinstance(entry, torch.Tensor):
        return entry.dtype, entry.tolist()
    return list, [value.tolist() if isinstance(value, torch.Tensor) else value for value in entry]


def written(folder, values, format="tar"):
    sb.write(({"v": value, "n": n} for n, value in enumerate(values)), folder, format=format, shard_examples=2)
    return folder


@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize(
    ("values", "options", "kind", "wanted"),
    [
        ([1, 2, 3, 4], {}, torch.int64, None),
        ([1, 2, 3, 4.5], {}, torch.float64, None),
        ([True, False, True, True], {}, torch.bool, None),
        ([1, 2, 3, None], {}, list, None),
        ([1, 2, 3, None], {"default": -1}, torch.int64, [1, 2, 3, -1]),
        ([1, 2, 3, None], {"default": 0.5}, torch.float64, [1, 2, 3, 0.5]),
        ([1, 2, 3, "x"], {}, list, None),
        ([1, 2, 3, 2**70], {}, list, None),
        ([[1], [2], [3], [4]], {}, torch.int64, None),
        ([[1], [2], [3], [4, 5]], {}, list, None),
        ([[1], [2], None, [4]], {"dtype": "float32"}, list, None),
    ],
)
def test_an_entrys_type_is_that_of_the_whole_corpus(tmp_path, format, values, options, kind, wanted):
    wanted = wanted or values
    got = entries(written(tmp_path, values, format), sb.Value(**options))
    assert list(map(plain, got)) == [(kind, wanted[:2]), (kind, wanted[2:])]


def test_examples_that_are_left_out_do_not_count(tmp_path):
    got = entries(written(tmp_path, [1, None, 3]), sb.Value(), where=lambda table: table["n"] != 1)
    assert list(map(plain, got)) == [(torch.int64, [1, 3])]


def test_tags_and_fields_that_a_source_lacks_are_settled_too(tmp_path):
    written(tmp_path, [1, 2])
    for tags, kinds in (([{"t": 1}, {"t": 0.5}], {torch.float64}), ([{"t": 1}, {}], {list})):
        sources = [sb.Source(tmp_path, tags=own) for own in tags]
        assert {plain(batch["t"])[0] for batch in sb.BatchDataset(sources, max_cuts=2, ordering="stored")} == kinds


def test_a_transform_may_give_a_value_another_type_but_does_not_unsettle_the_others(tmp_path):
    def halve(example, rng):
        example["n"] /= 2

    batches = list(
        sb.BatchDataset(written(tmp_path, [1, 2, 3, None]), max_cuts=2, ordering="stored", transforms=[halve])
    )
    assert [plain(batch["n"]) for batch in batches] == [(torch.float64, [0, 0.5]), (torch.float64, [1, 1.5])]
    assert [plain(batch["v"])[0] for batch in batches] == [list, list]


def test_images_are_a_list_in_every_batch_if_any_sizes_differ(tmp_path):
    members = {}
    for n, width in enumerate((3, 3, 3, 4)):
        PIL.Image.new("RGB", (width, 2)).save(picture := io.BytesIO(), "PNG")
        members[f"u{n}.png"] = picture.getvalue()
    shard = pack(tmp_path / "0.tar", members)
    assert [type(entry) for entry in entries(shard, sb.Image("png"))] == [list, list]
    assert [entry.shape for entry in entries(shard, sb.Image("png", mode="L", size=(5, 6)))] == [(2, 5, 6, 1)] * 2


def test_a_stream_keeps_the_type_of_its_start_or_refuses():
    def stream(first, last):
        return [{"key": f"u{n}", "v": first if n < 999 else last} for n in range(1000)]

    assert {plain(entry)[0] for entry in entries(stream(0.5, 1), None)} == {torch.float64}
    assert {plain(entry)[0] for entry in entries(stream("a", 1), sb.Value(), max_cuts=1)} == {list}
    for last, field in ((0.5, sb.Value(dtype="float32")), (None, sb.Value(default=-1))):
        with pytest.raises(sb.OptionError, match=r"example 'u999': 'v' is .* tensor of int64"):
            entries(stream(1, last), sb.Value())
        assert entries(stream(1, last), field)[-1][-1] == (last or -1)


TYPES = st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "i8", "u8", "f2", "f4", "f8"])
NUMBERS = st.sampled_from(
    [0, 1, -1, 0.5, 200, 2049, 40_000, 70_000, 2**24 + 1, 2**53 + 1, 2**63, 1e39, math.inf, math.nan]
)


def exact(number):
    return Fraction(number) if math.isfinite(number) else str(number)


@settings(max_examples=600)
@given(NUMBERS, TYPES, TYPES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_cast_may_round_a_float_but_loses_nothing_else(number, stored, wanted):
    values = np.array([number]).astype(stored)
    before = values.item()
    after = values.astype(wanted).item()
    rounded = stored[0] == wanted[0] == "f" and math.isfinite(before) and math.isfinite(after)
    if rounded or exact(before) == exact(after):
        assert exact(cast(values, np.dtype(wanted)).item()) == exact(after)
    else:
        with pytest.raises(sb.ExampleError, match="does not fit"):
            cast(values, np.dtype(wanted))


@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize("length", [3, 3000])
@pytest.mark.parametrize(
    "options", [{}, {"stream": True}, {"packing": True}, {"transforms": [lambda example, rng: None]}]
)
def test_a_lossy_cast_is_an_error_of_that_example(tmp_path, format, length, options):
    values = [np.full(length + n, 40_000 if n == 1 else n, np.uint16) for n in range(3)]
    shards = written(tmp_path, values, format)
    for field in (sb.Array(dtype="int16"), *([] if "packing" in options else [sb.Value(dtype="int16")])):
        with pytest.raises(sb.ExampleError, match=r"example '1': its value 40000 does not fit int16"):
            entries(shards, field, **options)
        kept = entries(shards, field, max_cuts=3, on_error="skip", **options)
        assert sum(int(row.sum()) for entry in kept for row in entry) == 2 * (length + 2)


def test_pad_values_and_collaters_do_not_overflow_either(tmp_path):
    with pytest.raises(sb.OptionError, match=r"pad value -1000000000\.0 does not fit 'v', which is float16"):
        entries(written(tmp_path, [np.ones(2)]), sb.Array(dtype="float16", pad_value=-1e9))
    with pytest.raises(sb.Error, match="does not fit float16"):
        collate_features([np.full((1, 1), 1e9)], features_dtype="float16")


@pytest.mark.parametrize("stream", [False, True])
def test_digits_stay_text_unless_all_are_plain_numbers_or_a_dtype_is_given(tmp_path, stream):
    shard = pack(tmp_path / "0.tar", {"a.id": b"007", "a.cls": b"3\n", "b.id": b"7", "b.cls": b"-4 "})
    fields = {
        "text": sb.Text("id"),
        "value": sb.Value("id"),
        "number": sb.Value("id", dtype="int32"),
        "cls": sb.Value(),
    }
    options = {"ordering": "stored", "stream": stream, "where": lambda table: np.isin(table["id"], ["007", "7"])}
    (batch,) = sb.BatchDataset(shard, fields, max_cuts=2, key="id", **options)
    assert batch["keys"] == batch["text"] == batch["value"] == ["007", "7"]
    assert (batch["number"].tolist(), batch["cls"].tolist()) == ([7, 7], [3, -4])
