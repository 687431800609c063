import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streambatch as sb
from tests.corpora import encoded, npy, signal

WRITERS = st.fixed_dictionaries(
    {
        "compression": st.sampled_from(["none", "snappy", "zstd", "gzip", "lz4", "brotli"]),
        "use_dictionary": st.booleans(),
        "dictionary_pagesize_limit": st.sampled_from([2000, 1 << 20]),
        "data_page_version": st.sampled_from(["1.0", "2.0"]),
        "data_page_size": st.sampled_from([3000, 1 << 20]),
        "write_batch_size": st.sampled_from([2, 1024]),
        "row_group_size": st.sampled_from([1, 5, 99]),
        "use_compliant_nested_type": st.booleans(),
        "write_page_checksum": st.booleans(),
    }
)
LISTS = [
    lambda kind: pa.list_(pa.list_(kind, 40)),
    lambda kind: pa.large_list(pa.list_(kind)),
    lambda kind: pa.list_(pa.field("v", pa.list_(kind), False)),
]


@given(
    WRITERS,
    st.sampled_from(["f2", "f4", "f8", "i2", "i4", "u4", "i8", "u1", "?"]),
    st.sampled_from(LISTS),
    st.integers(0, 9),
    st.booleans(),
)
def test_any_writer_settings_give_the_stored_values(tmp_path_factory, settings, dtype, lists, seed, stream):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("parquet") / "0.parquet"
    arrays = [(rng.random((n, 40)) * 200 - (dtype == "?") * 100).clip(0).astype(dtype) for n in rng.integers(0, 90, 12)]
    waves = [signal(n, seed % 2 * n) for n in rng.choice([900, 3000, 8000], 12)]
    columns = {
        "x": pa.array(
            [None if at == seed else list(array) for at, array in enumerate(arrays)],
            lists(pa.from_numpy_dtype(np.dtype(dtype))),
        ),
        "audio": [{"bytes": encoded(wave), "path": None} for wave in waves],
        "blob": pa.array(map(npy, waves), pa.large_binary()),
    }
    pq.write_table(pa.table(columns), path, **settings)
    fields = {"x": sb.Array(optional=True), "audio": sb.Audio(), "blob": sb.Array()}
    batches = list(sb.BatchDataset(path, fields, max_cuts=5, stream=stream))
    assert sum(len(batch["keys"]) for batch in batches) == 12
    for batch in batches:
        for row, at in enumerate(int(key.rpartition("/")[2]) for key in batch["keys"]):
            for name, wanted in (("x", arrays[at][: 99 * (at != seed)]), ("audio", waves[at]), ("blob", waves[at])):
                assert batch[name][row, : batch[f"{name}_lens"][row]].tolist() == wanted.tolist()


def test_structs_json_scalars_and_keys(tmp_path):
    table = {
        "name": [7, 8],
        "meta": [{"speaker": "a", "inner": {"ids": [1, 2]}}, {"speaker": None, "inner": {"ids": [3]}}],
        "raw": ['{"a.b": [4, 5], "c": {"d": 0.1}}', '{"a.b": [6], "c": {"d": 2}}'],
        "embedding": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "words": [["x"], []],
    }
    pq.write_table(pa.table(table), tmp_path / "0.parquet")
    fields = {
        "ids": sb.Array("meta.inner.ids"),
        "who": sb.Text("meta:speaker", default="?"),
        "ab": sb.Array("raw:a.b"),
        "d": sb.Value("raw:c.d"),
        "embedding": sb.Value(),
        "words": sb.Value(),
    }
    (batch,) = sb.BatchDataset(tmp_path, fields, max_cuts=2, key="name", ordering="stored")
    assert [getattr(batch[name], "tolist", lambda name=name: batch[name])() for name in ("keys", *fields)] == [
        ["7", "8"], [[1, 2], [3, 0]], ["a", "?"], [[4, 5], [6, 0]], [0.1, 2], [[1, 2], [3, 4]], [["x"], []]
    ]  # fmt: skip


def test_nulls_and_ragged_rows_in_an_array_are_named(tmp_path):
    for number, (rows, message) in enumerate(
        [([[1], None], "has no 'x'"), ([[1], [None]], "null|not a list"), ([[[1]], [[1], [2, 3]]], "differ|failed")]
    ):
        pq.write_table(pa.table({"id": ["a", "b"], "x": rows}), tmp_path / f"{number}.parquet")
        with pytest.raises(sb.Error, match=f"example 'b'.*({message})"):
            sb.BatchDataset(tmp_path / f"{number}.parquet", {"x": sb.Array()}, max_cuts=2)


@pytest.mark.parametrize("group_rows", [20, 10_000])
def test_a_file_twenty_times_the_buffer_is_held_a_window_at_a_time(tmp_path, group_rows):
    values, buffer = np.random.default_rng(0).random(20 << 20, np.float32), 4 << 20
    pq.write_table(
        pa.table({"x": pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 10_240, dtype=np.int32), values)}),
        tmp_path / "0.parquet",
        row_group_size=group_rows,
        data_page_size=1 << 17,
    )
    dataset = sb.BatchDataset(tmp_path, max_cuts=8, buffer_bytes=buffer, threads=1)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() - before for _ in dataset) < 2 * buffer
