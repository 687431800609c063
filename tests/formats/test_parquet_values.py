import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import streambatch as sb
from streambatch.cli.main import main
from streambatch.formats.listing import Column
from streambatch.formats.parquet.extents import ColumnExtent, PageExtent
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.refs import Measure
from streambatch.storage.checksums import checksum_of
from streambatch.storage.files import LocalFile
from streambatch.storage.settings import Storage
from tests.corpora import encoded, signal
from tests.formats.test_parquet import WRITERS

LAYOUTS = [
    lambda kind: pa.list_(pa.list_(kind, 300), 4),
    lambda kind: pa.list_(pa.list_(kind, 300)),
    lambda kind: pa.large_list(pa.list_(kind)),
]


def read(path, field=None, **options):
    batches = sb.BatchDataset(path, field and {"x": field}, max_cuts=1, shuffle=False, **options)
    return {batch["keys"][0]: batch["x"][0].tolist() for batch in batches}


def write(path, column, **settings):
    pq.write_table(pa.table({"id": [str(n) for n in range(len(column))], "x": column}), path, **settings)
    return path


def opened(path):
    return ParquetShard.scan(LocalFile.at(str(path)), Storage())


def refs_of(path, kind):
    return opened(path).refs(Column(("x",), kind), lambda ref: Measure())


def test_lists_with_nulls_are_what_pyarrow_reads(tmp_path_factory):
    extents = []

    @given(
        WRITERS,
        st.sampled_from(["f4", "f8", "i2", "i4", "i8"]),
        st.sampled_from(LAYOUTS),
        st.sampled_from([None, "BYTE_STREAM_SPLIT", "DELTA_BINARY_PACKED"]),
        st.sets(st.integers(0, 7), max_size=2),
        st.sampled_from([None, "list", "element"]),
    )
    def check(settings, dtype, layout, encoding, nulls, inner):
        rows = np.random.default_rng(0).integers(0, 30_000, (9, 4, 300)).astype(dtype).tolist()
        rows = [None if n in nulls else row for n, row in enumerate(rows)]
        if inner == "list":
            rows[8][1] = None
        elif inner == "element":
            rows[8][1][5] = None
        if encoding and not settings["use_dictionary"] and (dtype[0] == "i" or encoding == "BYTE_STREAM_SPLIT"):
            leaf = "x.list.element.list.element"
            settings = {**settings, "use_compliant_nested_type": True, "column_encoding": {leaf: encoding}}
        column = pa.array(rows, layout(pa.from_numpy_dtype(np.dtype(dtype))))
        try:
            path = write(tmp_path_factory.mktemp("lists") / "0.parquet", column, **settings)
            stored = pq.read_table(path)["x"].to_pylist()[: 8 if inner else 9]
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Older pyarrow has no null fixed-size lists.
            reject()
        for stream in (False, True):
            got = read(path, sb.Array(optional=True), stream=stream, on_error="skip" if inner else "raise")
            assert got == {str(n): row or [] for n, row in enumerate(stored)}
        extents.extend(refs_of(path, "lists").extents)

    check()
    assert set(map(type, extents)) == {PageExtent, ColumnExtent}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_tensors_have_their_shape_and_order(tmp_path, order, stream):
    values = np.arange(3 * 600, dtype=np.float32).reshape(3, 5, 6, 20)
    kind = pa.fixed_shape_tensor(pa.float32(), [5, 6, 20], permutation=order)
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(values.ravel(), 600))
    got = read(write(tmp_path / "0.parquet", column, use_dictionary=False), stream=stream)
    assert got == {str(n): row.transpose(order).tolist() for n, row in enumerate(values)}


MONO, STEREO = signal(900), signal(900, channels=2)


def samples(array, rate=16_000, **others):
    return {"array": None if array is None else array.tolist(), "sampling_rate": rate, **others}


def typed(array, dtype):
    kind = pa.struct([("array", pa.list_(pa.from_numpy_dtype(dtype))), ("sampling_rate", pa.int32())])
    return pa.array([samples(array.astype(dtype))], kind)


@pytest.mark.parametrize(
    ("column", "wanted"),
    [
        (typed(MONO * 2**15, np.int16), MONO),
        (typed(MONO * 2**31, np.int32), MONO),
        ([samples(STEREO), samples(STEREO.T)], STEREO.T),
        ([samples(MONO, path="gone.flac"), samples(None, path="a.flac")], MONO),
        ([samples(MONO, bytes=None, path=None), samples(None, None, bytes=encoded(MONO), path=None)], MONO),
        ([{"bytes": None, "path": "a.flac"}], MONO),
    ],
)
def test_audio_structs_agree_in_place_streamed_and_converted(tmp_path, column, wanted):
    (tmp_path / "a.flac").write_bytes(encoded(MONO))
    path = write(tmp_path / "0.parquet", column, use_dictionary=False)
    main(["convert", str(path), str(tmp_path / "out")])
    for source, stream in ((path, False), (path, True), (tmp_path / "out", False)):
        assert read(source, sb.Audio(), stream=stream) == {str(n): wanted.tolist() for n in range(len(column))}


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (typed(MONO * 2**15, np.int64), "full scale"),
        (typed(MONO * 2**15, np.int32), "full scale"),
        ([samples(np.ones((20, 20)))], "channels from time"),
        ([samples(MONO, None)], "sampling rate"),
    ],
)
def test_samples_that_would_be_a_guess_are_refused(tmp_path, column, cause):
    path = write(tmp_path / "0.parquet", column)
    for stream in (False, True):
        with pytest.raises(sb.Error, match=cause):
            read(path, sb.Audio(), stream=stream)
    value = pq.read_table(path)["x"].to_pylist()[0]
    with pytest.raises(sb.Error, match=cause):
        sb.write([{"audio": value}], tmp_path / "out")


@pytest.mark.parametrize("stream", [False, True])
def test_a_bare_list_is_held_to_the_same_rules_if_it_is_read_as_audio(tmp_path, stream):
    path = write(tmp_path / "0.parquet", [STEREO.T.tolist(), STEREO.tolist()])
    assert read(path, sb.Audio(), stream=stream) == {"0": STEREO.T.tolist(), "1": STEREO.T.tolist()}
    path = write(tmp_path / "1.parquet", [(MONO * 2**15).astype(int).tolist()])
    with pytest.raises(sb.ExampleError, match="full scale"):
        read(path, sb.Audio(), stream=stream)


def test_a_refused_row_can_be_skipped_in_place_streamed_and_converted(tmp_path):
    path = write(tmp_path / "0.parquet", [samples(MONO, None), samples(MONO)])
    assert main(["convert", str(path), str(tmp_path / "refused")]) == 1
    assert main(["convert", str(path), str(tmp_path / "out"), "--skip-bad"]) == 0
    for source, stream in ((path, False), (path, True), (tmp_path / "out", False)):
        assert read(source, sb.Audio(), stream=stream, on_error="skip") == {"1": MONO.tolist()}


def test_a_stream_of_dicts_may_mix_samples_files_and_paths(tmp_path):
    (tmp_path / "a.flac").write_bytes(encoded(MONO))
    values = [(MONO, 16e3), encoded(MONO), samples(MONO), samples(None, path=str(tmp_path / "a.flac"))]
    assert read([{"x": value} for value in values], sb.Audio()) == {str(n): MONO.tolist() for n in range(4)}


MEMBER = st.none() | st.integers(-9, 9)
STRUCT = st.fixed_dictionaries(
    {
        "n": MEMBER,
        "ids": st.none() | st.lists(st.integers(0, 9), max_size=3),
        "blob": st.none() | st.sampled_from([b"", b"a" * 9000, b"b" * 7000]),
    }
)
STRUCT_TYPE = pa.struct([("n", pa.int32()), ("ids", pa.list_(pa.int64())), ("blob", pa.binary())])


@given(WRITERS, st.lists(st.none() | st.fixed_dictionaries({"inner": st.none() | STRUCT}), min_size=1, max_size=7))
def test_members_of_structs_with_nulls_at_every_level_are_what_pyarrow_reads(tmp_path_factory, settings, rows):
    column = pa.array(rows, pa.struct([("inner", STRUCT_TYPE)]))
    path = write(tmp_path_factory.mktemp("structs") / "0.parquet", column, **settings)
    stored = [(row or {}).get("inner") or {} for row in pq.read_table(path)["x"].to_pylist()]
    fields = {
        "n": sb.Value("x.inner.n", default=99),
        "ids": sb.Array("x.inner.ids", optional=True),
        "blob": sb.Bytes("x.inner.blob"),
    }
    (batch,) = sb.BatchDataset(path, fields, max_cuts=9, ordering="stored")
    assert batch["n"].tolist() == [99 if row.get("n") is None else row["n"] for row in stored]
    assert [row[:n].tolist() for row, n in zip(batch["ids"], batch["ids_lens"])] == [
        row.get("ids") or [] for row in stored
    ]
    assert batch["blob"] == [row.get("blob") for row in stored]


@given(
    WRITERS,
    st.sampled_from(
        [
            pa.bool_(),
            pa.int8(),
            pa.uint16(),
            pa.uint32(),
            pa.int64(),
            pa.float32(),
            pa.string(),
            pa.large_string(),
            pa.dictionary(pa.int8(), pa.string()),
        ]
    ),
    st.lists(st.none() | st.integers(0, 99), min_size=1, max_size=7),
    st.booleans(),
)
def test_scalar_columns_are_what_pyarrow_reads(tmp_path_factory, settings, kind, rows, stream):
    column = pa.array(rows, pa.int64())
    column = column.cast(pa.string()).dictionary_encode() if pa.types.is_dictionary(kind) else column.cast(kind)
    path = write(tmp_path_factory.mktemp("scalars") / "0.parquet", column, **settings)
    (batch,) = sb.BatchDataset(path, {"x": sb.Value()}, max_cuts=9, ordering="stored", stream=stream)
    assert (batch["x"] if isinstance(batch["x"], list) else batch["x"].tolist()) == pq.read_table(path)["x"].to_pylist()


@pytest.mark.parametrize("stream", [False, True])
def test_hugging_face_arrays_and_empty_row_groups(tmp_path, stream):
    import datasets

    values = np.arange(2 * 6 * 200, dtype=np.float32).reshape(2, 6, 200).tolist()
    features = datasets.Features({"id": datasets.Value("string"), "x": datasets.Array2D((None, 200), "float32")})
    table = datasets.Dataset.from_dict({"id": ["0", "1"], "x": values}, features).data.table
    with pq.ParquetWriter(tmp_path / "0.parquet", table.schema, use_dictionary=False) as writer:
        for rows in (table[:0], table[:1], table[:0], table[1:]):
            writer.write_table(rows)
    assert read(tmp_path / "0.parquet", stream=stream) == {"0": values[0], "1": values[1]}


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_damage_in_a_compressed_page_is_caught(tmp_path, version):
    settings = {"use_dictionary": False, "write_page_checksum": True, "data_page_version": version}
    path = write(tmp_path / "0.parquet", [np.arange(2000.0)] * 4, **settings)
    extents = refs_of(path, "lists").extents
    data = bytearray(path.read_bytes())
    data[extents[0].offset + 100] ^= 1
    path.write_bytes(data)
    with pytest.raises(sb.ShardError, match="CRC"):
        opened(path).load(extents[0])


@pytest.mark.parametrize("crc", [False, True])
def test_directly_read_values_have_checksums_if_their_pages_have_crcs(tmp_path, crc):
    rows = list(np.random.default_rng(0).random((4, 900)))
    settings = {"use_dictionary": False, "compression": "none", "write_page_checksum": crc}
    for kind, column in (("bytes", [row.tobytes() for row in rows]), ("lists", rows)):
        checksum = refs_of(write(tmp_path / f"{kind}.parquet", column, **settings), kind).checksum
        assert checksum.tolist() == list(map(checksum_of, rows)) if crc else checksum is None


def test_rows_are_counted_by_row_group(tmp_path):
    path = tmp_path / "0.parquet"
    pq.write_table(pa.table({"x": [[1.0]] * 6}), path)
    path.write_bytes(path.read_bytes().replace(b"\x16\x0c\x19\x1c", b"\x16\x00\x19\x1c"))
    assert pq.read_metadata(path).num_rows == 0
    assert list(read(path).values()) == [[1.0]] * 6


@pytest.mark.parametrize("at", [7, 10], ids=["decompressed", "stored"])
def test_a_page_that_claims_gigabytes_is_refused_before_pyarrow_reads_it(tmp_path, at):
    path = tmp_path / "0.parquet"
    rows = [np.random.default_rng(0).random(50)]
    pq.write_table(pa.table({"x": rows}), path, use_dictionary=False, compression="zstd")
    data = bytearray(path.read_bytes())
    assert data[at - 1] == 0x15  # Thrift's mark of the next 32-bit number, which here takes two bytes.
    data[at : at + 2] = b"\xfe\xff\xff\xff\x0f"
    path.write_bytes(data)
    with pytest.raises(sb.ShardError, match="impossible size"):
        sb.BatchDataset(path, max_cuts=1)


def test_pages_with_long_statistics_are_read(tmp_path):
    texts = ["a" * 4000, "b" * 4000]
    shard = opened(write(tmp_path / "0.parquet", texts, use_dictionary=False))
    assert shard.small_values(Column(("x",), "text")).to_pylist() == texts
