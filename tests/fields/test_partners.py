"""Partners come from the right examples, and every promise holds with them and with derived fields."""

import json
import os
import pickle
from collections import Counter
from itertools import islice
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streambatch as sb
from tests.promises import draws
from tests.thresholds import LOW_THRESHOLDS, lowered

COUNT = 60
OTHERS = range(100, 120)


def frames(number):
    """They tell their example and their place."""
    return 1000 * number + np.arange(5 + number * 7 % 31)


def speaker(number):
    return "alone" if number == 7 else f"s{number % 5}"


def write(folder, numbers):
    examples = ({"key": str(n), "x": frames(n), "y": frames(n), "n": n, "speaker": speaker(n)} for n in numbers)
    sb.write(examples, folder, shard_examples=16, rates={"x": 10, "y": 10})
    return str(folder)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write(tmp_path_factory.mktemp("partners") / "shards", range(COUNT))


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return write(tmp_path_factory.mktemp("others") / "shards", OTHERS)


def paired(shards, partner, **options):
    fields = {"x": sb.Array(), "n": sb.Value(), "other": partner.field(sb.Value("n"))}
    return sb.BatchDataset(shards, fields, max_cuts=16, **options)


def pairs(dataset, epochs=6):
    found = []
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        found += [pair for batch in dataset for pair in zip(batch["n"].tolist(), batch["other"].tolist(), strict=True)]
    return found


def test_same_gives_any_other_of_the_group_and_the_own_example_only_if_it_is_alone(shards):
    found = pairs(paired(shards, sb.Partner(same="speaker")), 20)
    assert all(speaker(own) == speaker(other) for own, other in found)
    assert {own for own, other in found if own == other} == {7}
    assert {other for _, other in found} == set(range(COUNT))
    assert len(set(found)) > 8 * COUNT


def test_partners_are_kept_examples_that_pass_their_own_where(shards):
    partner = sb.Partner(different="speaker", where=lambda table: table["n"] % 2 == 0)
    found = pairs(paired(shards, partner, where=lambda table: table["n"] < 30))
    assert all(speaker(own) != speaker(other) for own, other in found)
    assert {other for _, other in found} == set(range(0, 30, 2))


def test_another_corpus_is_matched_by_its_columns(shards, others):
    with pytest.raises(sb.OptionError, match="'7' can have no Partner"):
        paired(shards, sb.Partner(others, same="speaker"))
    found = pairs(paired(shards, sb.Partner(others, same="speaker"), where=lambda table: table["n"] != 7))
    assert all(speaker(own) == speaker(other) for own, other in found)
    assert {other for _, other in found} == set(OTHERS)


def test_examples_with_no_value_are_not_taken_for_the_same(tmp_path):
    sb.write(({"x": frames(n), "n": n, **({"speaker": "a"} if n < 4 else {})} for n in range(8)), tmp_path / "s")
    assert all((own == other) == (own >= 4) for own, other in pairs(paired(tmp_path / "s", sb.Partner(same="speaker"))))


def test_a_second_view_is_another_crop_of_the_same_example(shards):
    fields = {"x": sb.Array(), "view": sb.Partner(same="key").field(sb.Array("x"))}
    batches = list(sb.BatchDataset(shards, fields, max_cuts=16, chunking=sb.RandomCrop(4)))
    own, view = (torch.cat([batch[name] for batch in batches]) for name in fields)
    assert own.shape == view.shape == (COUNT, 4)
    assert torch.equal(own // 1000, view // 1000)
    assert (own != view).float().mean() > 0.7


def test_a_dict_can_crop_the_partner_alone(shards):
    fields = {"x": sb.Array(), "prompt": sb.Partner().field(sb.Array("x"))}
    for batch in sb.BatchDataset(shards, fields, max_cuts=16, chunking=sb.RandomCrop({"prompt": 5})):
        assert batch["x_lens"].tolist() == [len(frames(int(key))) for key in batch["keys"]]
        assert batch["prompt"].shape[1] == 5


@pytest.mark.parametrize("short", ["pad", "wrap", "drop"])
def test_the_rule_for_short_examples_holds_for_partners_and_for_what_is_like_them(shards, short):
    other = sb.Partner().field(sb.Array("x"))
    fields = {"x": sb.Array(), "other": other, "sum": sb.Derived(np.add, ["x", other], like="x")}
    for batch in sb.BatchDataset(shards, fields, max_cuts=16, chunking=sb.RandomCrop(seconds=2, short=short)):
        assert torch.equal(batch["sum"], batch["x"] + batch["other"])
        assert set(batch["other_lens"].tolist()) == {20}
        for row in batch["other"].tolist():
            whole = frames(row[0] // 1000).tolist()
            filled = {"pad": whole + [0] * 20, "wrap": whole * 4, "drop": whole}[short]
            assert row == filled[row[0] % 1000 :][:20]


def test_the_supervisions_of_a_partner_lie_under_its_own_frames(tmp_path):
    turn = [{"start": 0.2, "duration": 0.1}]
    sb.write(({"x": frames(n), "supervisions": turn} for n in range(9)), tmp_path / "s", rates={"x": 10})
    partner = sb.Partner()
    fields = {
        "x": sb.Array(pad_side="left"),
        "other": partner.field(sb.Array("x", pad_side="left")),
        "turns": partner.field(sb.Supervisions("supervisions")),
    }
    (batch,) = sb.BatchDataset(tmp_path / "s", fields, max_cuts=9)
    assert [row[round(own["start"] * 10)] % 1000 for row, (own,) in zip(batch["other"], batch["turns"])] == [2] * 9


def test_a_second_view_stays_within_regions_and_short_examples_need_none(tmp_path):
    regions = [{"start": 0.5, "end": 1.5}]
    sb.write(({"x": frames(n), "regions": regions} for n in range(30)), tmp_path / "s", rates={"x": 10})
    fields = {"x": sb.Array(), "view": sb.Partner(same="key").field(sb.Array("x"))}
    crop = sb.RandomCrop(4, within="regions", short="drop")
    (batch,) = sb.BatchDataset(tmp_path / "s", fields, max_cuts=30, chunking=crop)
    assert len(batch["keys"]) == sum(len(frames(n)) >= 9 for n in range(30))
    assert set((batch["view"] % 1000).flatten().tolist()) == set(range(5, 15))


def test_partners_and_inputs_follow_the_names_that_a_source_maps(shards):
    fields = {
        "x": sb.Array(),
        "label": sb.Text(),
        "other": sb.Partner(same="key").field(sb.Text("label")),
        "size": sb.Derived(lambda label: [len(label)], [sb.Text("label")]),
    }
    for batch in sb.BatchDataset(sb.Source(shards, fields={"label": "speaker"}), fields, max_cuts=16):
        assert batch["other"] == batch["label"] == [speaker(int(key)) for key in batch["keys"]]
        assert batch["size"][:, 0].tolist() == list(map(len, batch["label"]))


def test_partners_that_would_hold_all_row_groups_are_refused(tmp_path, monkeypatch):
    table = pa.table({"x": [frames(n) for n in range(COUNT)]})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=10, compression="zstd")
    monkeypatch.setattr("streambatch.corpus.planning.MOST_WINDOW_BYTES", 1000)

    def build(partner):
        return sb.BatchDataset(
            tmp_path / "rows.parquet", {"x": sb.Array(), "y": partner.field(sb.Array("x"))}, max_cuts=4
        )

    assert all(torch.equal(batch["x"], batch["y"]) for batch in build(sb.Partner(same="key")))
    with pytest.raises(sb.OptionError, match="streambatch convert"):
        build(sb.Partner())


def test_a_damaged_partner_is_named(shards, tmp_path):
    folder = write(tmp_path / "one", [100])
    (shard,) = (tmp_path / "one").glob("*.tar")
    fields = {"x": sb.Array(), "other": sb.Partner(folder).field(sb.Array("x"))}
    dataset = sb.BatchDataset(shards, fields, max_cuts=4)
    stat = shard.stat()
    shard.write_bytes(shard.read_bytes().replace(frames(100)[:2].tobytes(), bytes(16)))
    os.utime(shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(sb.Error, match=r"its partner, .*'100'|00000.tar has changed"):
        list(dataset)


def test_a_lambda_in_where_does_not_keep_a_dataset_from_a_spawned_worker(shards, others):
    partner = sb.Partner(others, where=lambda table: table["n"] == 105)
    copy = pickle.loads(pickle.dumps(paired(shards, partner)))
    assert {other for _, other in pairs(copy, 1)} == {105}
    with pytest.raises(sb.OptionError, match="lost its where"):
        paired(shards, pickle.loads(pickle.dumps(partner)))


def test_a_state_is_refused_if_the_partners_would_be_others(shards):
    def loader(**options):
        fields = {"x": sb.Array(), "other": sb.Partner(**options).field(sb.Array("x"))}
        return sb.Loader(sb.BatchDataset(shards, fields, max_frames=200))

    with pytest.raises(sb.OptionError):
        loader(different="speaker").load_state_dict(loader(same="speaker").state_dict())


def test_what_cannot_be_is_refused(shards):
    with pytest.raises(sb.OptionError, match="needs an index"):
        list(paired(shards, sb.Partner(), stream=True))
    with pytest.raises(sb.OptionError, match="leads"):
        sb.BatchDataset(shards, {"x": sb.Partner().field(sb.Array())}, max_cuts=2)
    with pytest.raises(sb.OptionError, match="drawn anew"):
        sb.BatchDataset(shards, {"x": sb.Array(), "y": sb.Derived(list, sb.Partner().field(sb.Array("x")))}, max_cuts=2)


def joined(own, other, rng):
    return np.concatenate([own, other, [-1] * int(rng.random() * 3)]).astype(np.int64)


def drawn_fields(partner):
    return {
        "x": sb.Array(),
        "other": partner.field(sb.Array("x")),
        "other_y": partner.field(sb.Array("y")),
        "both": sb.Derived(joined, ["x", "other"], random=True, length=lambda t: t["x_lens"] + t["other_lens"] + 2),
        "name": sb.Derived(lambda name: list(name.encode()), ["speaker"]),
    }


def checked_rows(batch, cap, crop):
    """Each row as the frames of its fields, if it is what it must be."""
    names = ("x", "other", "other_y", "both", "name")
    assert all(batch[name].numel() <= cap for name in names)
    if "cu_seqlens" in batch:
        columns = [sb.unpack(batch, name) for name in names]
    else:
        columns = [[row[:n] for row, n in zip(batch[name], batch[f"{name}_lens"], strict=True)] for name in names]
    for key, repeated, *row in zip(batch["keys"], batch["repeated"], *columns, strict=True):
        own, other, other_y, both, name = (tuple(column.tolist()) for column in row)
        for span in (own, other):
            whole = frames(span[0] // 1000)
            assert span == tuple(whole[span[0] % 1000 :][: crop or None])
            assert len(span) == min(len(whole), crop or len(whole))
        assert own[0] // 1000 == int(key)
        assert other_y == other
        assert both[: len(own + other)] == own + other
        assert bytes(name).decode() == speaker(int(key))
        if not repeated:
            yield own, other, both


@pytest.mark.parametrize("seed", draws.seeds(8))
def test_the_promises_hold_on_several_ranks_and_across_a_resume(shards, others, seed):
    rng = Random(seed)
    partner = rng.choice([sb.Partner(), sb.Partner(same="speaker"), sb.Partner(others, different="speaker")])
    crop = rng.choice([0, 6, 20])
    is_mix = draws.sometimes(rng)
    sources = [sb.Source(shards, 3), sb.Source(others, 1)] if is_mix else rng.choice([shards, [sb.Source(shards)]])
    options = {"chunking": sb.RandomCrop(crop) if crop else None, "packing": draws.sometimes(rng), "seed": seed}

    def read(world_size, cap, state=None, steps=None, epoch=2):
        ranks = []
        for rank in range(world_size):
            dataset = sb.BatchDataset(
                sources, drawn_fields(partner), max_frames=cap, rank=rank, world_size=world_size, **options
            )
            loader = sb.Loader(dataset)
            if state:
                loader.load_state_dict(json.loads(state))
            loader.set_epoch(epoch)
            ranks.append([list(checked_rows(batch, cap, crop)) for batch in islice(loader, steps)])
            assert state or steps or len(ranks[-1]) == len(dataset)
        return [row for step in zip(*ranks, strict=True) for batch in step for row in batch], json.dumps(
            loader.state_dict()
        )

    with lowered({name: LOW_THRESHOLDS[name] for name in ("WINDOW_BATCHES",)} if seed % 2 else {}):
        world_size = rng.randint(1, 3)
        whole, _ = read(world_size, 150)
        begun, state = read(world_size, 150, steps=2)
        assert begun + read(world_size, 150, state)[0] == whole
        rest, _ = read(2, 200, state)
        later, _ = read(1, 150, epoch=3)
    assert set(later) != set(whole)
    if not is_mix:
        assert Counter(own[0] // 1000 for own, _, _ in whole) == Counter(range(COUNT))
        assert sorted(begun + rest) == sorted(whole)
