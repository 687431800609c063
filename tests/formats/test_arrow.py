"""Arrow files as shards, with `datasets` and Parquet as oracles, and what tables of either format convert to."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from streambatch.cli.main import main
from streambatch.convert.corpus import convert
from streambatch.storage.files import LocalFile
from tests.corpora import encoded, pack, signal
from tests.manifests.both import both, column, examples

COUNT = 7
SOUNDS = [signal(300 + number, number) for number in range(COUNT)]


def struct(sound, path=None):
    return {"bytes": encoded(sound, 8000, "WAV"), "path": path}


def write(path, table, rows=3, new=pa.ipc.new_stream, **options):
    if path.suffix == ".parquet":
        pq.write_table(table, path, rows)
        return path
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, rows)
    return path


@pytest.fixture(scope="module")
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def dataset(datasets):
    table = pa.table(
        {
            "audio": [struct(sound, f"u{number}.wav") for number, sound in enumerate(SOUNDS)],
            "text": [f"text {number}" for number in range(COUNT)],
            "fbank": [np.full((number + 1, 2), number + 0.5).tolist() for number in range(COUNT)],
        }
    )
    features = {"audio": datasets.Audio(decode=False), "fbank": datasets.Array2D((None, 2), "float32")}
    return datasets.Dataset(table).cast(datasets.Features({**features, "text": datasets.Value("string")}))


def test_a_saved_dataset_gives_what_datasets_loads(datasets, dataset, tmp_path):
    dataset.save_to_disk(tmp_path, num_shards=2)
    loaded = datasets.load_from_disk(tmp_path)
    loaded.map(lambda text: {"text": text.upper()}, input_columns="text")
    assert list(tmp_path.glob("cache-*.arrow"))
    expected = {
        row["audio"]["path"].removesuffix(".wav"): {**row, "audio": sound, "fbank": np.float32(row["fbank"])}
        for row, sound in zip(loaded, SOUNDS, strict=True)
    }
    np.testing.assert_equal(both(tmp_path), expected)
    np.testing.assert_equal(examples(tmp_path, stream=True), expected)
    assert main(["index", str(tmp_path)]) == 0
    assert main(["check", str(tmp_path)]) == 0
    np.testing.assert_equal(examples(tmp_path), expected)
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(sb.Error, match=r"lacks 1 of the 2 files that its state\.json lists"):
        examples(tmp_path)


@pytest.mark.parametrize("other", ["test", "other"])
def test_a_dataset_dict_needs_a_split(datasets, dataset, tmp_path, other):
    datasets.DatasetDict({"train": dataset.select(range(5)), other: dataset.select([6, 5])}).save_to_disk(tmp_path)
    with pytest.raises(sb.Error, match="Choose one with --split"):
        examples(tmp_path)
    assert list(both(tmp_path, split=other)) == ["u6", "u5"]


def test_arrow_joins(tmp_path):
    lead = write(tmp_path / "a.arrow", pa.table({"id": ["a", "b"], "audio": [struct(sound) for sound in SOUNDS[:2]]}))
    side = write(tmp_path / "b.arrow", pa.table({"id": ["b", "a"], "text": ["two", "one"]}))
    assert column(examples(lead, join=side), "text") == ["one", "two"]


def every_type():
    some = [number if number % 3 else None for number in range(COUNT)]
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(COUNT * 6, dtype=np.int16).reshape(COUNT, 2, 3))
    return pa.table(
        {
            "nothing": pa.nulls(COUNT),
            "speaker": pa.array([f"s{number % 2}" for number in range(COUNT)]).dictionary_encode(),
            "audio": [{"array": sound, "sampling_rate": 8000} for sound in SOUNDS],
            "stereo": [{"array": [sound.tolist(), (-sound).tolist()], "sampling_rate": 8000} for sound in SOUNDS],
            "wide": [{"array": np.int32(sound * 2**31), "sampling_rate": 8000} for sound in SOUNDS],
            "clean": [number and encoded(SOUNDS[number], 8000, "FLAC") for number in some],
            "ids": pa.array([number and [number] * number for number in some], pa.large_list(pa.int32())),
            "mask": [[True, False, number > 2] for number in range(COUNT)],
            "grid": tensors,
            "meta": [{"tags": ["a"] * number, "score": number / 2} for number in range(COUNT)],
        }
    )


@pytest.mark.parametrize(
    "options", [{}, {"new": pa.ipc.new_file}, {"compression": "zstd"}, {"new": pa.ipc.new_file, "compression": "lz4"}]
)
def test_columns_mean_what_they_do_in_parquet(tmp_path, options):
    expected = examples(write(tmp_path / "a.parquet", every_type()))
    np.testing.assert_equal(column(expected, "audio"), SOUNDS)
    np.testing.assert_equal(examples(write(tmp_path / "a.arrow", every_type(), **options)), expected)


def test_views_and_dictionaries_that_change(tmp_path):
    schema = pa.schema(
        {"text": pa.string_view(), "speaker": pa.dictionary(pa.int32(), pa.string()), "x": pa.list_(pa.int8())}
    )
    texts = ["a text that is too long to lie inline", "b"]
    with pa.ipc.new_stream(tmp_path / "a.arrow", schema) as out:
        for number, text in enumerate(texts):
            out.write_table(pa.table({"text": [text], "speaker": [text[0]], "x": [[number]]}, schema))
    rows = examples(tmp_path)
    np.testing.assert_equal([column(rows, name) for name in schema.names], [texts, ["a", "b"], [[0], [1]]])


@pytest.mark.parametrize("as_samples", [False, True])
def test_opening_reads_little_and_an_epoch_reads_each_byte_once(tmp_path, monkeypatch, as_samples):
    sounds = [signal(60_000, number) for number in range(40)]
    audio = [{"array": sound, "sampling_rate": 8000} if as_samples else struct(sound) for sound in sounds]
    path = write(tmp_path / "a.arrow", pa.table({"audio": audio, "text": ["yes"] * len(audio)}), rows=None)
    sizes = []
    read_into = LocalFile.read_into

    def counted(file, offset, out):
        sizes.append(len(out) if file.location == str(path) else 0)
        read_into(file, offset, out)

    monkeypatch.setattr(LocalFile, "read_into", counted)
    monkeypatch.delattr(LocalFile, "read")
    dataset = sb.BatchDataset(path, max_cuts=4, buffer_bytes=1 << 20)
    assert sum(sizes) < path.stat().st_size / 5
    sizes.clear()
    assert sum(len(batch["keys"]) for batch in dataset) == len(sounds)
    assert sum(sizes) < 1.1 * path.stat().st_size


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_cut_or_joined_file_is_refused(tmp_path, new):
    whole = write(tmp_path / "a.arrow", pa.table({"x": [[1], [2]]}), 1, new).read_bytes()
    damaged = [whole[:-8], whole[: len(whole) // 2], *([whole * 2] if new is pa.ipc.new_stream else [])]
    for number, data in enumerate(damaged):
        (tmp_path / f"{number}.arrow").write_bytes(data)
        with pytest.raises(sb.Error, match="is cut or damaged"):
            examples(tmp_path / f"{number}.arrow")


def test_damaged_offsets_are_refused(tmp_path):
    path = write(tmp_path / "a.arrow", pa.table({"x": [[1] * 77, [2] * 11]}))
    path.write_bytes(path.read_bytes().replace(np.int32([0, 77, 88]).tobytes(), np.int32([0, 10**9, 88]).tobytes()))
    with pytest.raises(sb.Error, match="is cut or damaged"):
        examples(path)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("held", [struct, lambda sound: {"array": sound, "sampling_rate": 8000}])
def test_a_list_of_clips_is_a_field_for_each(tmp_path, suffix, held):
    takes = [SOUNDS[:1], [], SOUNDS[1:3], None]
    table = pa.table({"audio": [struct(SOUNDS[6])] * 4, "takes": [some and list(map(held, some)) for some in takes]})
    path = write(tmp_path / f"a{suffix}", table, 2)
    rows = both(path)
    assert list(rows["0"]) == ["audio", "takes_0", "takes_1"]
    none = np.zeros(0)
    np.testing.assert_equal(column(rows, "takes_0"), [SOUNDS[0], none, SOUNDS[1], none])
    np.testing.assert_equal(column(rows, "takes_1"), [none, none, SOUNDS[2], none])
    np.testing.assert_equal(examples(path, stream=True), rows)


def test_other_nested_bytes_are_refused_by_name(tmp_path):
    path = write(tmp_path / "a.parquet", pa.table({"x": [[1]], "blobs": [[b"a", b"b"]]}))
    with pytest.raises(sb.Error, match="'blobs' holds bytes inside lists"):
        convert([path], tmp_path / "out", jobs=1)
    assert main(["convert", str(path), str(tmp_path / "out"), "--only", "x", "--jobs", "1"]) == 0


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_repeated_id_column_is_kept_but_repeated_tar_keys_are_refused(tmp_path, format):
    tables = [
        write(tmp_path / f"{number}.parquet", pa.table({"id": ["SA1", f"SX{number}"], "x": [[number], [9]]}))
        for number in range(2)
    ]
    convert(tables, tmp_path / "out", format=format, seed=None, jobs=1)
    rows = examples(tmp_path / "out")
    assert list(rows) == ["SA1", "SX0", "SA1-3", "SX1"]
    assert column(rows, "id") == ["SA1", "SX0", "SA1", "SX1"]
    tars = [pack(tmp_path / f"{number}.tar", {"a.txt": b"%d" % number}) for number in range(2)]
    with pytest.raises(sb.Error, match="'a' is repeated"):
        convert(tars, tmp_path / "again", jobs=1)
