"""A source's options add to the dataset's, and a join never replaces payload unasked."""

import json
import tarfile

import numpy as np
import pytest

import streambatch as sb
from tests.corpora import once, pack, seen, write_features


def batch_of(shards, fields=None, **options):
    return next(iter(sb.BatchDataset(shards, fields, max_cuts=99, ordering="stored", **options)))


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_sources_where_adds_to_the_datasets(tmp_path):
    shards = write_features(tmp_path, range(1, 11))
    sources = [sb.Source(shards, where=lambda table: table["n"] != 1), sb.Source(shards)]
    dataset = sb.BatchDataset(sources, max_cuts=9, where=lambda table: table["x_lens"] < 4)
    assert (seen(dataset), dataset.counts()) == ({"u0": 2, "u1": 1, "u2": 2}, {"where": 15})


def test_a_sources_join_adds_to_the_datasets(tmp_path):
    shards = write_features(tmp_path / "shards", [3])
    shared = lines(tmp_path / "shared.jsonl", [{"key": "u0", "text": "shared", "lang": "en"}])
    own = lines(tmp_path / "own.jsonl", [{"key": "u0", "text": "own"}])
    batch = batch_of([sb.Source(shards, join=own), sb.Source(shards)], join=shared)
    assert (batch["text"], batch["lang"]) == (["own", "shared"], ["en", "en"])


@pytest.mark.parametrize(
    ("shared", "defaults", "wanted"),
    [(None, ["en", "de"], ["en", "de"]), ("?", [None, "de"], ["?", "de"]), (None, ["en", None], ["en", None])],
)
def test_each_source_has_its_own_default_or_else_the_datasets(tmp_path, shared, defaults, wanted):
    sb.write([{"x": np.ones(2), "lang": "stored"}, {"x": np.ones(2)}], tmp_path)
    sources = [sb.Source(tmp_path, fields={"lang": sb.Text("lang", default=default)}) for default in defaults]
    batch = batch_of(sources, {"x": sb.Array(), "lang": sb.Text(default=shared)})
    assert batch["lang"] == ["stored", wanted[0], "stored", wanted[1]]


def test_a_sources_field_keeps_the_options_that_it_does_not_set(tmp_path):
    sb.write([{"speech": (np.zeros(10), 8000)}, {"speech": (np.zeros(9), 8000)}], tmp_path)
    source = sb.Source(tmp_path, fields={"audio": sb.Audio("speech", channels=1)})
    batch = batch_of([source], {"audio": sb.Audio(rate=16_000, pad_value=-1)})
    assert (batch["audio_lens"].tolist(), batch["audio"][1, -1]) == ([20, 18], -1)
    other = sb.Source(tmp_path, fields={"audio": sb.Audio("speech", pad_value=1)})
    with pytest.raises(sb.OptionError, match=r"pad_value=-1 in .* but 1 in .*the dataset's fields"):
        batch_of([source, other], {"audio": sb.Audio(pad_value=-1)})


def test_an_option_that_a_source_gives_at_its_default_still_counts(tmp_path):
    sb.write([{"x": np.ones(2)}, {"x": np.ones(1)}, {"n": 1}], tmp_path)
    source = sb.Source(tmp_path, fields={"x": sb.Array(pad_value=0)})
    batch = batch_of([source], {"x": sb.Array(pad_value=-1, pad_side="left", optional=True)})
    assert batch["x"].tolist() == [[1, 1], [0, 1], [0, 0]]


def test_all_sources_that_have_a_value_must_agree_on_its_type(tmp_path):
    shards = write_features(tmp_path, [1])
    typed = [sb.Source(shards, fields={"n": sb.Value(dtype=dtype)}) for dtype in ("float16", "float64")]
    with pytest.raises(sb.OptionError, match=r"dtype=float16 in .* but float64"):
        batch_of([sb.Source(shards, tags={"n": 1}), *typed], {"x": sb.Array()})


@pytest.mark.parametrize("holder", [set, lambda paths: iter(sorted(paths))])
@pytest.mark.parametrize("wrap", [lambda own: own, sb.Source, lambda own: [sb.Source(own)]])
def test_sets_and_iterators_of_paths_are_indexed_in_one_order(tmp_path, holder, wrap):
    write_features(tmp_path, [1] * 12, shard_examples=1)
    dataset = sb.BatchDataset(wrap(holder(map(str, tmp_path.glob("*.tar")))), max_cuts=99, ordering="stored")
    assert dataset.plan().keys == [[f"u{n}" for n in range(12)]]


@pytest.fixture(params=["tar", "parquet"])
def pair(request, tmp_path):
    for name, level in (("noisy", 0.5), ("clean", 0.25)):
        example = {"key": "a", "labels": np.full(4, 4 * level), "audio": (np.full(80, level), 8000), "text": name}
        sb.write([example], tmp_path / name, format=request.param)
    return tmp_path / "noisy", tmp_path / "clean"


def firsts(batch):
    names = [name for name in batch if name not in ("keys", "repeated") and not name.endswith("_lens")]
    return {name: batch[name][0] if isinstance(batch[name], list) else batch[name][0, 0].item() for name in names}


def test_a_named_join_gives_its_lead_that_name_and_its_other_fields_a_prefix(pair):
    noisy, clean = pair
    join = {"clean": clean}
    assert firsts(batch_of(noisy, join=join, where=lambda table: table["clean_text"] == "clean")) == {
        "audio": 0.5,
        "labels": 2,
        "text": "noisy",
        "clean": 0.25,
        "clean_labels": 1,
        "clean_text": "clean",
    }
    fields = {"wave": sb.Audio(), "clean": sb.Audio("flac"), "target": sb.Audio("clean"), "y": sb.Array("clean_labels")}
    assert firsts(batch_of(noisy, fields, join=join)) == {"wave": 0.5, "clean": 0.25, "target": 0.25, "y": 1}


def test_a_join_replaces_payload_only_by_name(pair):
    noisy, clean = pair
    for fields in (None, {"audio": sb.Audio()}, {"wave": sb.Audio()}, {"x": sb.Array("labels")}):
        with pytest.raises(sb.OptionError, match=r"could be .* of \S+noisy\S+, or .* of \S+clean\S+ Name the join"):
            batch_of(noisy, fields, join=clean)
    assert batch_of(noisy, {"text": sb.Text()}, join=clean)["text"] == ["clean"]
    for fields in ({"audio": sb.Audio()}, {"wave": sb.Audio()}, {"wave": sb.Audio("flac")}):
        assert list(firsts(batch_of(noisy, fields, join={"audio": clean})).values()) == [0.25]
    assert firsts(batch_of(noisy, join={"audio": clean}))["audio"] == 0.25


def test_neither_a_manifests_path_column_nor_a_tag_hides_audio(pair, tmp_path):
    with pytest.raises(sb.OptionError, match="'audio' could be"):
        batch_of(pair[0], join=lines(tmp_path / "side.jsonl", [{"key": "a", "audio": "a.wav"}]))
    for tag in ("audio", "audio_lens", "keys"):
        with pytest.raises(sb.OptionError, match=f"The tag '{tag}' would replace"):
            batch_of([sb.Source(pair[0], tags={tag: "a"})])


def test_a_joined_column_of_the_same_kind_does_not_stand_in_for_a_field_that_the_shards_have(pair, tmp_path):
    (tmp_path / "utt2spk").write_text("a anna\n")
    assert batch_of(pair[0], {"text": sb.Text()}, join=tmp_path / "utt2spk")["text"] == ["noisy"]


def test_a_named_table_is_named_too(pair, tmp_path):
    one = lines(tmp_path / "one.jsonl", [{"id": "a", "text": "hallo"}])
    two = lines(tmp_path / "two.jsonl", [{"id": "a", "text": "guess", "score": "low"}])
    got = firsts(batch_of(pair[0], join={"german": one, "asr": two}))
    assert (got["text"], got["german"], got["asr_text"], got["asr_score"]) == ("noisy", "hallo", "guess", "low")


def test_repeated_keys_in_the_shards_make_a_join_an_error(tmp_path):
    for shard in range(2):
        pack(tmp_path / "shards" / f"{shard}.tar", {"u0.txt": b"a"})
    assert seen(sb.BatchDataset(tmp_path / "shards", max_cuts=1)) == once(1) + once(1)
    with pytest.raises(sb.OptionError, match=r"1\.tar: example 'u0' comes twice"):
        batch_of(tmp_path / "shards", join=lines(tmp_path / "side.jsonl", [{"key": "u0", "n": 1}]))


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_the_table_is_a_mapping(tmp_path, format):
    sb.write([{"key": "a", "x": np.ones(3), "blob": b"1", "n": 4, "text": "b"}], tmp_path, format=format)
    tables = []
    sb.BatchDataset(tmp_path, max_cuts=1, where=lambda table: tables.append(table) or table["n"] > 0)
    (table,) = tables
    assert [name in table for name in ("n", "lang", "duration", "blob")] == [True, False, False, False]
    assert table.get("lang", 7) == 7
    columns = {name: column.tolist() for name, column in table.items()}
    assert columns.items() >= {"key": ["a"], "x_lens": [3], "n": [4], "text": ["b"]}.items()
    with pytest.raises(sb.OptionError, match=r"^\S+ has no column 'txet'.*Choose from: 'key'"):
        table["txet"]


class Counted(str):
    comparisons = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        Counted.comparisons += 1
        return str.__eq__(self, other)


@pytest.mark.parametrize("container", [list, set, tuple, lambda keys: np.array(keys, object)])
def test_a_block_list_is_looked_up_and_not_compared_pair_by_pair(tmp_path, container):
    shards = write_features(tmp_path, [1] * 200, format="parquet", shard_examples=999)
    blocked = container([Counted(f"u{n}") for n in range(100, 300)])
    for column in (lambda table: table["key"], lambda table: np.strings.strip(table["key"][:])):
        Counted.comparisons = 0
        dataset = sb.BatchDataset(
            shards, max_cuts=99, where=lambda table, of=column: np.isin(of(table), blocked, invert=True)
        )
        assert seen(dataset) == once(100) and Counted.comparisons == 100


def test_nothing_takes_the_place_of_a_batchs_own_entries(tmp_path):
    shards = write_features(tmp_path / "shards", [3])
    side = lines(tmp_path / "side.jsonl", [{"key": "u0", "x_lens": 77}])
    batch = batch_of(shards, join=side)
    assert (batch["x_lens"].tolist(), batch["x_lens_"].tolist()) == ([3], [77])
    named = sb.write([{"key": "u0", "y": np.ones(9), "lens": 77}], tmp_path / "named")
    assert batch_of(shards, join={"c": named})["c_lens"].tolist() == [9]
    with pytest.raises(sb.OptionError, match="A join cannot be called 'keys'"):
        batch_of(shards, join={"keys": named})
    with pytest.raises(sb.OptionError, match="A transform set 'x_lens'"):
        batch_of(shards, transforms=[lambda example, rng: example.update(x_lens=1)])


def test_a_sources_join_does_not_replace_the_datasets_payload(tmp_path):
    shards, one, other = (write_features(tmp_path / name, [3]) for name in "abc")
    with pytest.raises(sb.OptionError, match="are both joined as 'clean'"):
        batch_of([sb.Source(shards, join={"clean": one})], join={"clean": other})


@pytest.mark.parametrize(("suffix", "mode"), [("txz", "w:xz"), ("tbz2", "w:bz2"), ("tgz", "w:gz")])
def test_a_compressed_tar_can_be_joined_under_any_of_its_suffixes(tmp_path, suffix, mode):
    sb.write([{"key": "a", "x": np.ones(2)}], tmp_path / "main")
    (tmp_path / "a.txt").write_text("joined")
    with tarfile.open(tmp_path / f"side.{suffix}", mode) as tar:
        tar.add(tmp_path / "a.txt", "a.txt")
    (batch,) = sb.BatchDataset(tmp_path / "main", join=tmp_path / f"side.{suffix}", max_cuts=1)
    assert batch["text"] == ["joined"]
