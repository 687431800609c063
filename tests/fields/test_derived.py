"""Derived fields hold what their function gives, within the plan."""

import pickle

import numpy as np
import pytest
import torch

import streambatch as sb
from streambatch.read.copying import Copier

COUNT = 40
RATE = 8000


def samples(number):
    return (np.arange(400 + 80 * number) + 100 * number).astype(np.int16)


def text(number):
    return "ab" * (number % 7 + 1)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("derived") / "shards"
    turn = [{"start": 0.02, "duration": 0.02}]
    examples = (
        {"key": str(n), "audio": (samples(n), RATE), "text": text(n), "lang": n % 3, "supervisions": turn}
        for n in range(COUNT)
    )
    sb.write(examples, folder, shard_examples=12)
    return str(folder)


def rows(dataset, name):
    """Each row's key and frames."""
    for batch in dataset:
        if "cu_seqlens" in batch:
            yield from zip(batch["keys"], sb.unpack(batch, name), strict=True)
        else:
            pairs = zip(batch[name], batch[f"{name}_lens"], strict=True)
            yield from zip(batch["keys"], (row[:length] for row, length in pairs), strict=True)


def prompt(words, lang, audio_lens):
    return [lang] + [0] * (audio_lens // 200) + list(words.encode())


def prompt_of(number):
    return prompt(text(number), number % 3, len(samples(number)))


def prompted(**options):
    return {"audio": sb.Audio(), "ids": sb.Derived(prompt, ["text", "lang", "audio_lens"], **options)}


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"packing": True}])
def test_a_measured_field_is_capped_and_its_inputs_stay_out_of_the_batch(shards, options):
    dataset = sb.BatchDataset(shards, prompted(), max_frames={"ids": 90}, **options)
    assert {key: row.tolist() for key, row in rows(dataset, "ids")} == {str(n): prompt_of(n) for n in range(COUNT)}
    for batch in dataset:
        assert batch["ids"].numel() <= 90
        assert batch["ids"].dtype == torch.int64
        assert not {"text", "lang"} & batch.keys()


def test_the_plan_and_where_know_measured_lengths(shards):
    dataset = sb.BatchDataset(shards, prompted(pad_multiple=4), max_cuts=5, where=lambda table: table["ids_lens"] < 20)
    assert dataset.table["ids_lens"].tolist() == [len(ids) for ids in map(prompt_of, range(COUNT)) if len(ids) < 20]
    assert dataset.plan(0).shapes == [
        {name: tuple(batch[name].shape) for name in ("audio", "ids")} for batch in dataset
    ]
    assert list(dataset.fields) == ["audio", "ids"]


def test_lengths_that_are_taken_follow_the_speed(shards):
    dataset = sb.BatchDataset(shards, prompted(), max_frames={"ids": 90}, transforms=[sb.Speed([0.5, 1, 2])])
    for batch in dataset:
        assert batch["ids"].numel() <= 90
        for key, audio, ids in zip(batch["keys"], batch["audio_lens"], batch["ids_lens"], strict=True):
            assert ids == 1 + audio // 200 + len(text(int(key)))


def test_lengths_are_cached_until_the_function_behaves_otherwise(tmp_path, monkeypatch):
    monkeypatch.setattr("streambatch.corpus.deriving.SAMPLE_ROWS", 8)
    monkeypatch.setattr("streambatch.corpus.lengthcache._EXTREMES", 1)
    sb.write(({"key": str(n), "n": n} for n in range(200)), tmp_path / "s")
    calls = []
    sizes = [n + 1 for n in range(200)]

    def build():
        calls.clear()
        field = sb.Derived(lambda n: calls.append(n) or [1] * sizes[n], ["n"])
        return sb.BatchDataset(tmp_path / "s", {"x": field}, max_cuts=16, on_error="skip")

    build()
    assert build().table["x_lens"].tolist() == sizes
    assert len(calls) < 30
    sizes[0] = 5
    assert build().table["x_lens"].tolist() == sizes
    sizes[100] = 7  # No sample holds it.
    with pytest.raises(sb.ShardError, match=r"'100'.*measured at 101"):
        list(build())
    assert {key: len(row) for key, row in rows(build(), "x")} == {str(n): size for n, size in enumerate(sizes)}


def pieces(words, rng):
    return np.ones(len(words) + int(rng.random() * len(words)), np.int32)


def test_a_random_field_is_new_in_each_epoch_and_the_same_on_any_workers(shards):
    fields = {
        "ids": sb.Tokens("text", lambda words: list(words.encode())),
        "pieces": sb.Derived(pieces, ["text"], random=True, length=lambda table: 2 * table["ids_lens"]),
    }

    def lengths(epoch, workers):
        loader = sb.Loader(sb.BatchDataset(shards, fields, max_frames=64), num_workers=workers)
        loader.set_epoch(epoch)
        return {key: len(row) for key, row in rows(loader, "pieces")}

    assert lengths(0, 0) == lengths(0, 2) != lengths(1, 0)


@pytest.mark.parametrize("options", [{}, {"packing": sb.Packing(8000, gap=5)}, {"chunking": sb.RandomCrop(300)}])
def test_a_field_like_another_lies_under_it(shards, options):
    side = "right" if "packing" in options else "left"
    fields = {
        "audio": sb.Audio(channels=2, pad_side=side, pad_multiple=16),
        "twice": sb.Derived(lambda audio: 2 * audio, ["audio"], like="audio"),
    }
    for batch in sb.BatchDataset(shards, fields, max_cuts=4, transforms=[sb.Speed()], **options):
        assert torch.equal(batch["twice"], 2 * batch["audio"])


def test_features_of_hidden_audio_lead_and_are_chunked_by_their_own_rate(shards):
    def activity(audio, turns):
        frames = np.zeros((len(audio) // 80, 2), np.float32)
        frames[:, 0] = audio[::80][: len(frames)] * 32768
        for turn in turns:
            frames[round(turn["start"] * 100) : round((turn["start"] + turn["duration"]) * 100), 1] = 1
        return frames

    audio = sb.Audio()
    fields = {"x": sb.Derived(activity, [audio, "supervisions"], like=audio, rate=100)}
    dataset = sb.BatchDataset(shards, fields, max_frames=16, chunking=3)
    found = {}
    for batch in dataset:
        assert batch["x"].shape[0] * batch["x"].shape[1] <= 16
        for key, row, length in zip(batch["keys"], batch["x"], batch["x_lens"], strict=True):
            found.setdefault(int(key), []).extend(row[:length].tolist())
    for number in range(COUNT):
        assert sorted(found[number]) == [[value, at in (2, 3)] for at, value in enumerate(samples(number)[::80])]
    assert dataset.plan(0)[0].shapes["x"][2] == 2


def test_sources_bring_their_own_tags_names_and_functions(shards, tmp_path):
    sb.write(({"key": f"o{n}", "sentence": "xyz"} for n in range(9)), tmp_path / "other")
    backwards = sb.Derived(lambda words: list(words.encode())[::-1], ["text"])
    sources = [
        sb.Source(shards, tags={"task": 1}),
        sb.Source(tmp_path / "other", tags={"task": 2}, fields={"text": "sentence", "ids": backwards}),
    ]
    fields = {
        "ids": sb.Derived(lambda words: list(words.encode()), ["text"]),
        "tagged": sb.Derived(lambda ids, task, key: [task, len(key), *ids], ["ids", "task", "key"]),
    }
    found = {key: row.tolist() for key, row in rows(sb.BatchDataset(sources, fields, max_cuts=6), "tagged")}
    assert found["o3"] == [2, 2, *b"zyx"]
    assert found["1"] == [1, 1, *b"abab"]


def test_a_field_object_never_takes_the_place_of_a_named_column(shards):
    letters = sb.Tokens("text", lambda words: list(words.encode()))
    fields = {"x": sb.Derived(lambda ids, words: [ids[0], words.count("b")], [letters, "text"])}
    assert dict(rows(sb.BatchDataset(shards, fields, max_cuts=8), "x"))["2"].tolist() == [97, 3]
    short = sb.BatchDataset(shards, {"x": sb.Derived(list, [letters])}, max_cuts=8, where=lambda t: t["text"] == "ab")
    assert set(short.table["text_lens"]) == {2}


def test_a_function_may_fail_on_examples_that_where_leaves_out(shards):
    fields = {"x": sb.Derived(lambda lang: [6 // lang], ["lang"])}
    dataset = sb.BatchDataset(shards, fields, max_cuts=8, where=lambda table: table["lang"] > 0)
    assert {int(row) for _, row in rows(dataset, "x")} == {3, 6}
    with pytest.raises(sb.Error, match=r"'0'.*ZeroDivisionError"):
        sb.BatchDataset(shards, fields, max_cuts=8, on_error="skip")


def test_a_field_is_derived_in_all_sources_or_in_none(shards):
    sources = [sb.Source(shards), sb.Source(shards, fields={"ids": sb.Derived(list, ["lang"])})]
    with pytest.raises(sb.OptionError, match="derived in only one"):
        sb.BatchDataset(sources, {"ids": sb.Tokens("text", lambda words: [1])}, max_cuts=8)


def test_labels_stay_under_their_ids_across_gaps(shards):
    field = sb.Derived(lambda words: list(words.encode()), ["text"])
    fields = {"ids": field, "labels": sb.Derived(list, ["ids"]), "more": sb.Derived(list, ["ids"], length=20)}
    for batch in sb.BatchDataset(shards, fields, max_cuts=3, packing=sb.Packing(64, gap=2)):
        assert torch.equal(batch["ids"], batch["labels"])
        assert torch.equal(batch["ids"], batch["more"])


def test_a_plain_size_is_refused_where_it_would_cut_tokens_and_not_their_audio(shards):
    fields = {"ids": sb.Tokens("text", lambda words: [1]), "audio": sb.Audio()}
    with pytest.raises(sb.OptionError, match="leave 'audio' whole"):
        sb.BatchDataset(shards, fields, max_cuts=3, chunking=sb.RandomCrop(400))


def test_a_field_that_is_mostly_empty_has_one_form(shards):
    fields = {"x": sb.Derived(lambda key: [[0.5, 1.5]] * (key == "33"), ["key"])}
    batches = list(sb.BatchDataset(shards, fields, max_cuts=1, ordering="stored"))
    assert {(batch["x"].dtype, batch["x"].shape[2]) for batch in batches} == {(torch.float64, 2)}


def test_a_function_shares_nothing_with_the_batch(shards):
    reused = np.zeros(1, np.int64)

    def careless(turns, audio, lang):
        turns.pop()
        audio[:] = 0
        reused[0] = lang
        return reused

    fields = {"audio": sb.Audio(), "supervisions": sb.Supervisions(), "lang": sb.Value()}
    fields["x"] = sb.Derived(careless, ["supervisions", "audio", "lang"], length=1)
    for batch in sb.BatchDataset(shards, fields, max_cuts=8):
        assert torch.equal(batch["x"][:, 0], batch["lang"])
        assert all(batch["supervisions"])
        assert batch["audio"][:, 1].all()


def test_a_measured_field_can_be_split_between_rows(shards):
    fields = {"ids": sb.Derived(lambda words: list(words.encode()), "text")}
    dataset = sb.BatchDataset(shards, fields, max_cuts=2, packing=sb.Packing(9, split=True), ordering="stored")
    assert bytes(torch.cat([row for _, row in rows(dataset, "ids")]).tolist()).decode() == "".join(
        map(text, range(COUNT))
    )


@pytest.mark.parametrize("options", [{}, {"length": 1}])
def test_a_rejected_example_is_named_or_skipped_and_counted(shards, options):
    def fussy(key):
        if key == "13":
            raise sb.ExampleError("it is unlucky.")
        return [1]

    fields = {"x": sb.Derived(fussy, ["key"], **options)}
    with pytest.raises(sb.ExampleError, match="'13': it is unlucky"):
        list(sb.BatchDataset(shards, fields, max_cuts=8))
    dataset = sb.BatchDataset(shards, fields, max_cuts=8, on_error="skip")
    assert len(list(rows(dataset, "x"))) == COUNT - 1
    assert sum(dataset.counts().values()) == 1


def test_other_fields_go_straight_into_the_batch(tmp_path, monkeypatch):
    sb.write(({"x": np.ones((900, 4), "f4"), "text": "a"} for _ in range(6)), tmp_path / "s")
    monkeypatch.setattr(Copier, "arrays", None)
    fields = {"x": sb.Array(), "ids": sb.Derived(lambda words, frames: [len(words), frames], ["text", "x_lens"])}
    assert next(iter(sb.BatchDataset(tmp_path / "s", fields, max_cuts=2)))["ids"].tolist() == [[1, 900]] * 2


def test_a_dataset_with_derived_fields_can_be_pickled(shards):
    dataset = sb.BatchDataset(shards, prompted(), max_cuts=7, shuffle=False)
    assert torch.equal(next(iter(pickle.loads(pickle.dumps(dataset))))["ids"], next(iter(dataset))["ids"])


@pytest.mark.parametrize(
    ("field", "options", "message"),
    [
        (lambda: sb.Derived(len, ["text"]), {}, "list or array of numbers"),
        (lambda: sb.Derived(pieces, ["text"], random=True), {}, "length= or like="),
        (lambda: sb.Derived(list, ["x"]), {}, "derived from itself"),
        (lambda: sb.Derived(range, ["lang"], rate=50, length=9), {"chunking": 160}, "takes nothing that is cut"),
        (lambda: sb.Derived(range, ["lang"], rate=50, length=9), {"transforms": [sb.Speed()]}, "takes nothing"),
        (
            lambda: sb.Derived(lambda key: [[1, 2]] * (key == "33"), ["key"], length=1),
            {"ordering": "stored"},
            "np.zeros",
        ),
        (lambda: sb.Derived(list, ["txet"]), {}, "txet"),
        (lambda: sb.Derived(list, ["audio"]), {"transforms": [sb.Speed()]}, "cannot be measured"),
        (lambda: sb.Derived(range, ["audio_lens"]), {"chunking": 100}, "cannot be measured"),
        (lambda: sb.Derived(list, ["audio"], length=5), {}, "'0'.*beyond the planned 5"),
        (lambda: sb.Derived(list, ["audio"], length=lambda table: table["audo_lens"]), {}, "Did you mean"),
        (lambda: sb.Derived(list, ["audio"], length=lambda table: table["x_lens"]), {}, "depends on itself"),
        (lambda: sb.Derived(lambda audio: audio[1:], ["audio"], like="audio"), {}, "should have"),
        (lambda: sb.Derived(list, ["audio"], like="audio"), {"chunking": {"x": 9}}, "Give its inputs a size"),
        (lambda: sb.Derived(lambda words: 1 / 0, ["text"]), {}, "'0'.*ZeroDivisionError"),
        (lambda: sb.Derived(lambda n: [1] * 2 if n else [0.5], ["lang"]), {}, "int64.*float64"),
        (lambda: sb.Derived(lambda n: np.ones((2, 3)), ["lang"]), {"limits": sb.limits.Bins(9999, True)}, "numel"),
    ],
)
def test_mistakes_are_named(shards, field, options, message):
    with pytest.raises(sb.Error, match=message):
        list(sb.BatchDataset(shards, {"audio": sb.Audio(), "x": field()}, max_cuts=4, **options))


def test_a_list_of_clips_lies_end_to_end(tmp_path):
    def clips(number):
        return [samples(number + place) for place in range(number % 4)]

    examples = ({"key": str(n), "n": n, "clips": [(clip, RATE) for clip in clips(n)] or None} for n in range(12))
    sb.write(examples, tmp_path / "s")
    fields = {
        "audio": sb.Clips(sb.Audio("clips"), most=5),
        "ids": sb.Derived(lambda sizes: [size // 80 for size in sizes], ["audio_sizes"], dtype="int64"),
    }
    dataset = sb.BatchDataset(tmp_path / "s", fields, max_duration=9000 / RATE, shuffle=False)
    for (key, audio), (_, sizes), (_, ids) in zip(
        *(rows(dataset, own) for own in dataset.fields if own != "ids"), rows(dataset, "ids")
    ):
        wanted = clips(int(key))
        assert [(part * 32768).tolist() for part in audio.split(sizes.tolist()) if len(part)] == [
            clip.tolist() for clip in wanted
        ]
        assert ids.tolist() == [len(clip) // 80 for clip in wanted]
    assert all(batch["audio"].numel() <= 9000 for batch in dataset)
    with pytest.raises(sb.OptionError, match="more than 2 clips"):
        sb.BatchDataset(tmp_path / "s", {"audio": sb.Clips(sb.Audio("clips"), most=2)}, max_cuts=2)
