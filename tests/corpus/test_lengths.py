"""Cached lengths follow what a user's code does, and nothing else about it."""

import numpy as np
import pytest

import streambatch as sb
from streambatch.cli.main import main
from streambatch.corpus import lengths
from tests.corpora import load, npy, once, pack, seen

COUNT = 600
RARE = 301


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(lengths, "SAMPLE_ROWS", 32)


@pytest.fixture(params=["tar", "parquet"])
def shards(request, tmp_path):
    """Example RARE is outside the sample, and neither the longest nor the shortest."""
    texts = ("a rare a" if n == RARE else " ".join("a" * (n % 9 + 1)) for n in range(COUNT))
    examples = ({"key": f"u{n}", "text": text} for n, text in enumerate(texts))
    sb.write(examples, tmp_path / "shards", format=request.param, shard_examples=200)
    return tmp_path / "shards"


class Phones(sb.SequenceField):
    def __init__(self, lexicon):
        super().__init__("text")
        self.lexicon = lexicon

    def decode(self, data):
        return np.array([phone for word in data.decode().split() for phone in self.lexicon[word]], np.int64)


def tokens(lexicon):
    return sb.Tokens("text", lambda text: [token for word in text.split() for token in lexicon[word]])


KINDS = pytest.mark.parametrize("kind", [Phones, tokens])


def dataset_of(shards, field, **options):
    return sb.BatchDataset(shards, {"x": field}, **{"max_cuts": 50, "cache_dir": shards.parent / "cache", **options})


def lens_of(dataset, workers=0):
    batches = load(dataset, workers)
    return {key: length for batch in batches for key, length in zip(batch["keys"], batch["x_lens"].tolist())}


def cache_size(shards):
    return sum(path.stat().st_size for path in (shards.parent / "cache").rglob("*") if path.is_file())


@KINDS
def test_other_behaviour_gives_other_lengths(shards, kind):
    for size in (1, 2, 1):
        assert lens_of(dataset_of(shards, kind({"a": [7] * size, "rare": [8]})))["u2"] == 3 * size


def test_two_fields_of_one_class_keep_their_own_lengths(shards):
    fields = {name: tokens({"a": [7] * size, "rare": [8]}) for name, size in (("one", 1), ("two", 2))}
    for stream in (False, True):
        batch = next(iter(sb.BatchDataset(shards, fields, max_cuts=2, ordering="stored", stream=stream)))
        assert (batch["one_lens"].tolist(), batch["two_lens"].tolist()) == ([1, 2], [2, 4])


@KINDS
def test_the_same_behaviour_is_measured_once_whatever_the_code_holds(shards, kind):
    class Lexicon(dict):
        def __getitem__(self, word):
            calls.append(word)
            return [1]

    sizes = set()
    for rank in range(3):
        calls = []
        dataset_of(shards, kind(Lexicon(rank=rank)), rank=rank, world_size=3)
        sizes.add(cache_size(shards))
        assert ("rare" in calls) == (rank == 0)
    assert len(sizes) == 1


def test_forcing_an_index_drops_the_lengths_of_its_own_corpus_only(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMBATCH_CACHE", str(tmp_path / "cache"))
    calls = []
    field = sb.Tokens("text", lambda text: calls.append(text) or [1])
    dataset_of(shards, field)
    for forced, times in ((pack(tmp_path / "other" / "0.tar", {"a.txt": b"a"}), 1), (shards, 2)):
        main(["index", "--force", str(forced)])
        dataset_of(shards, field)
        assert calls.count("a rare a") == times


def test_a_new_version_is_measured_again(shards):
    for version, size in enumerate((1, 2)):
        field = tokens({"a": [7], "rare": [8] * size})
        field.version = version
        assert lens_of(dataset_of(shards, field))[f"u{RARE}"] == 2 + size


@KINDS
@pytest.mark.parametrize("workers", [0, 1])
def test_a_length_that_proves_wrong_is_never_skipped_and_is_right_from_then_on(shards, kind, workers):
    old = kind({"a": [7], "rare": [8]})
    new = kind({"a": [7], "rare": [8, 8]})
    dataset_of(shards, old)
    with pytest.raises(sb.ShardError, match=rf"example 'u{RARE}'.*the index says 3 frames.*start the job again"):
        load(dataset_of(shards, new, on_error="skip"), workers)
    assert [lens_of(dataset_of(shards, field))[f"u{RARE}"] for field in (new, old, new)] == [4, 3, 4]


@KINDS
def test_examples_that_old_code_kept_out_are_measured_again_at_the_start(shards, kind):
    options = {"max_frames": 60, "on_error": "skip", "oversize": "skip"}
    for rare, reason in ((None, "unreadable"), ([8] * 99, "oversize")):
        lexicon = {"a": [7 if rare else 6] * (1 if rare else 2)}
        assert dataset_of(shards, kind(lexicon | ({"rare": rare} if rare else {})), **options).counts() == {reason: 1}
        assert seen(dataset_of(shards, kind(lexicon | {"rare": [8]}), **options)) == once(COUNT)


def test_an_empty_row_is_confirmed_too(tmp_path):
    sb.write(({"key": f"u{n}", "text": "rare" if n == RARE else ""} for n in range(COUNT)), tmp_path / "shards")
    dataset_of(tmp_path / "shards", tokens({"rare": []}))
    with pytest.raises(sb.ShardError, match=rf"'u{RARE}'.*the index says 0 frames"):
        list(dataset_of(tmp_path / "shards", tokens({"rare": [1]})))


def test_the_cached_lengths_are_bounded(shards):
    def start(token, **options):
        return dataset_of(shards, tokens({"a": [token], "rare": [8]}), **options)

    first = start(0)
    sizes = []
    for token in range(1, 12):
        start(token)
        sizes.append(cache_size(shards))
    assert sizes[0] < sizes[6] == sizes[-1]
    start(99, cache_bytes=1)
    assert cache_size(shards) < sizes[0]
    assert seen(load(first, 1)) == once(COUNT)


class Doubled(sb.Array):
    def decode(self, data):
        return np.repeat(super().decode(data), 2, axis=0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_subclass_of_array_decodes_and_is_measured_by_its_own_code(tmp_path, format, stream):
    sb.write([{"x": np.arange(n)} for n in (1, 2)], tmp_path, format=format)
    fields = {"x": Doubled(dtype="int16"), "plain": sb.Array("x")}
    batch = next(iter(sb.BatchDataset(tmp_path, fields, max_frames=8, ordering="stored", stream=stream)))
    assert (batch["x"].tolist(), batch["x"].numpy().dtype) == ([[0, 0, 0, 0], [0, 0, 1, 1]], np.int16)
    assert (batch["x_lens"].tolist(), batch["plain_lens"].tolist()) == ([2, 4], [1, 2])
    chunks = next(iter(sb.BatchDataset(tmp_path, {"x": Doubled()}, max_cuts=9, chunking=3, ordering="stored")))
    assert chunks["x"].tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 0]]


def test_a_decode_that_would_not_be_called_is_refused(tmp_path):
    class Louder(sb.Audio):
        def decode(self, data):
            return 2 * super().decode(data)

    with pytest.raises(sb.OptionError, match=r"`decode` of its own.*sb\.Transform"):
        sb.BatchDataset(pack(tmp_path / "0.tar", {"a.npy": npy(np.ones(2))}), {"audio": Louder()}, max_cuts=1)
