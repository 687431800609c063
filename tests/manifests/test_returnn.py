"""RETURNN's HDF files and zips."""

import gzip
import zipfile

import h5py
import numpy as np
import pytest

import streambatch as sb
from streambatch.convert.corpus import convert
from streambatch.manifests.links.stored import RawFrames
from tests.corpora import encoded, signal
from tests.manifests.both import both, column, examples, put
from tests.manifests.test_kaldi import listed

INPUTS = [np.arange(8, dtype="f4").reshape(4, 2), np.ones((3, 2), "f4")]
TARGETS = {"a": [np.array([1, 2, 3, 4], "i4"), np.array([5, 6, 7], "i4")], "b": [np.array([8]), np.array([9, 10])]}


def hdf(path, lengths, inputs=None, targets=None, tags=("s0", "s1"), **storage):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["seqTags"] = np.array(tags, "S8")
        file["seqLengths"] = np.array(lengths, "i4")
        if inputs:
            file.create_dataset("inputs", data=np.concatenate(inputs), **storage)
        for name, values in (targets or {}).items():
            file.create_dataset(f"targets/data/{name}", data=np.concatenate(values), **storage)
    return path


def oggzip(path, index, folder="", count=2, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        if index:
            archive.writestr(f"{folder or path.stem}.txt", index)
        for n in range(count):
            archive.writestr(f"{folder}/{n}.flac".lstrip("/"), encoded(signal(400, n), 8000))
    return path


def index_of(word):
    rows = [{"file": f"{n}.flac", "seq_name": f"{word}/{n}", "text": word, "duration": 0.05} for n in range(2)]
    return "[\n" + "".join(f"{row},\n" for row in rows) + "]\n"


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize(
    ("lengths", "inputs", "targets"),
    [
        ([[4, 4, 1], [3, 3, 2]], INPUTS, TARGETS),
        ([[4, 1], [3, 2]], None, TARGETS),
        ([[0, 4, 1], [0, 3, 2]], None, TARGETS),
        ([[4, 0], [3, 0]], INPUTS, {}),
        ([4, 3], INPUTS, {"a": TARGETS["a"]}),
    ],
)
def test_each_layout_of_lengths(tmp_path, lengths, inputs, targets, storage):
    path = hdf(tmp_path / "x.hdf", lengths, inputs, targets, **storage)
    streams = {"features": inputs, **targets} if inputs else targets
    expected = {f"s{n}": {name: values[n] for name, values in streams.items()} for n in range(2)}
    np.testing.assert_equal(both(path), expected)
    assert {isinstance(link, RawFrames) for link in listed(path)[0][0].values.values()} == {not storage}


@pytest.mark.parametrize(
    ("lengths", "why"),
    [([[4], [3]], "do not describe"), ([[1, 4], [2, 3]], "b has 3 frames, and seqLengths gives it 7")],
)
def test_lengths_that_do_not_fit_are_refused(tmp_path, lengths, why):
    with pytest.raises(sb.Error, match=why):
        examples(hdf(tmp_path / "x.hdf", lengths, None, TARGETS))


def test_several_files_and_their_splits(tmp_path):
    for name in ("train.1", "train.2", "dev"):
        hdf(tmp_path / f"{name}.hdf", [[4, 0], [3, 0]], INPUTS, tags=[f"{name}a", f"{name}b"])
    with pytest.raises(sb.Error, match="several splits"):
        examples(tmp_path)
    assert list(both(tmp_path, split="train")) == ["train.1a", "train.1b", "train.2a", "train.2b"]
    np.testing.assert_equal(column(examples(tmp_path / "*.hdf"), "features"), INPUTS * 3)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("folder", ["out.ogg", "renamed", ""])
def test_an_oggzip(tmp_path, folder, method):
    index = "[{'file': '0.flac', 'text': 'a', 'speaker_name': 'x', 'tags': (1, 2)},\n {'file': '1.flac', 'text': 'b',\n"
    index += "  'speaker_name': 'y', 'tags': (3,), 'seq_name': 'c/1'}]"
    rows = both(oggzip(tmp_path / "out.ogg.zip", index, folder, method=method))
    expected = {
        "0.flac": {"audio": signal(400, 0), "text": "a", "speaker": "x", "tags": [1, 2]},
        "c/1": {"audio": signal(400, 1), "text": "b", "speaker": "y", "tags": [3]},
    }
    np.testing.assert_equal(rows, expected)


def test_a_separate_index(tmp_path, caplog):
    bare = oggzip(tmp_path / "a.zip", None, "a")
    full = oggzip(tmp_path / "b.zip", index_of("own"), "b")
    put(tmp_path / "a.txt.gz", gzip.compress(index_of("first").encode()))
    other = put(tmp_path / "b.txt.gz", gzip.compress(index_of("second").encode()))
    assert column(both([bare, full]), "text") == ["first", "first", "own", "own"]
    assert "b.txt.gz is not read" in caplog.text
    for source in ([full, other], [other, full], other):
        rows = examples(source)
        np.testing.assert_equal(rows["second/1"], {"audio": signal(400, 1), "text": "second", "duration": 0.05})


def test_an_index_is_never_run(tmp_path):
    index = f"[\n{{'file': open({str(tmp_path / 'ran')!r}, 'w')}},\n]"
    with pytest.raises(sb.Error, match="no plain Python list"):
        examples(oggzip(tmp_path / "a.zip", index, "a"))
    assert not (tmp_path / "ran").exists()


def test_a_plain_zip_with_splits(tmp_path, caplog):
    path = oggzip(tmp_path / "a.zip", None, "train")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("test/5.flac", encoded(signal(400, 5), 8000))
        archive.writestr("labels.csv", "0,yes")
    with pytest.raises(sb.Error, match="several splits"):
        examples(path)
    np.testing.assert_equal(both(path, split="test"), {"5": {"audio": signal(400, 5)}})
    assert "labels.csv" in caplog.text


def test_converting_checks_the_zips_checksums(tmp_path):
    path = oggzip(tmp_path / "a.zip", None, count=1)
    data = bytearray(path.read_bytes())
    data[400] ^= 1
    with pytest.raises(sb.Error, match="CRC"):
        convert([put(path, bytes(data))], tmp_path / "out", jobs=1)


@pytest.mark.parametrize("seed", range(3))
def test_what_returnn_writes_is_read_as_it_reads_it(tmp_path, seed):
    returnn = pytest.importorskip("returnn.datasets.hdf")
    static = pytest.importorskip("returnn.datasets.generating").StaticDataset
    rng = np.random.default_rng(seed)
    names = ["data", "zeta", "alpha"][seed % 2 :]
    data = [{name: rng.integers(0, 9, rng.integers(2, 9)).astype("i4") for name in names} for _ in range(4)]
    dumped = returnn.HDFDatasetWriter(str(tmp_path / "dumped.hdf"))
    dims = dict.fromkeys(names, (9, 1))
    dumped.dump_from_dataset(static(data, ["alpha", "zeta"], output_dim=dims), use_progress_bar=False)
    dumped.close()
    with returnn.SimpleHDFWriter(str(tmp_path / "simple.hdf"), dim=3) as simple:
        for n, values in enumerate(data):
            extra = {name: values[name][None] for name in ("alpha", "zeta")} if seed else None
            simple.insert_batch(rng.normal(size=(1, n + 2, 3)).astype("f4"), [n + 2], [f"t{n}"], extra)
    for path in tmp_path.glob("*.hdf"):
        oracle = returnn.HDFDataset([str(path)])
        oracle.initialize()
        fields = {key: "features" if key == "data" else key for key in oracle.get_data_keys()}
        expected = {
            tag: {field: oracle.get_data_by_seq_tag(tag, key) for key, field in fields.items()}
            for tag in oracle.get_all_tags()
        }
        np.testing.assert_equal(both(path), expected)


def test_a_stream_of_strings_is_text(tmp_path):
    path = hdf(tmp_path / "x.hdf", [[4, 1], [3, 1]], INPUTS)
    with h5py.File(path, "a") as file:
        file.create_dataset("targets/data/orth", data=["zwölf", "two words"], dtype=h5py.string_dtype())
    assert column(both(path), "orth") == ["zwölf", "two words"]


def test_a_file_that_the_program_has_open_too(tmp_path):
    path = hdf(tmp_path / "x.hdf", [[4, 0], [3, 0]], INPUTS, chunks=True)
    with h5py.File(path):
        np.testing.assert_equal(column(examples(path), "features"), INPUTS)


def test_next_gen_files_give_what_returnn_parses(tmp_path):
    parsers = pytest.importorskip("returnn.datasets.hdf").NextGenHDFDataset.parsers
    segments = [np.array([[3, 2], [5, 1]], "i4"), np.array([[4, 1]], "i4")]
    streams = {"feature_sequence": INPUTS, "sparse": TARGETS["a"], "segment_alignment": segments}
    names = {"set/one": "set\\one", "two": "two"}
    with h5py.File(tmp_path / "x.hdf", "w") as file:
        file["seq_names"] = list(names)
        for parser, values in streams.items():
            stream = file.create_group(f"streams/{parser}")
            stream.attrs["parser"] = parser
            stream["feature_names"] = list("abcdefgh")
            stream.create_dataset("data/set\\one", data=values[0], compression="gzip")
            stream["data/two"] = values[1]
        oracles = {name: parsers[name](names.values(), stream) for name, stream in file["streams"].items()}
        wanted = {key: {name: own.get_data(names[key]) for name, own in oracles.items()} for key in names}
    np.testing.assert_equal(both(tmp_path / "x.hdf"), wanted)
