"""What is read is what was planned and written: every frame in its place, and padding everywhere else."""

from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import streambatch as sb
from tests.corpora import same_batches, signal
from tests.promises import draws, oracles
from tests.promises.cases import Case, Shape, fresh_rows
from tests.promises.checks import as_stored, check_batch, is_split
from tests.promises.oracles import Chunks, Crops
from tests.promises.pool import KINDS, Example, Kind, numbered, write_corpus


def change_nothing(example, rng):
    """Makes the rows go through arrays of their own, and not straight into the batch."""


def read_and_check(case, epoch, *, rank=0, workers=0, **options):
    """All batches are kept before any is checked, so one whose memory was reused would show."""
    dataset = case.dataset(rank, **options)
    loader = sb.Loader(dataset, num_workers=workers)
    loader.set_epoch(epoch)
    promised = len(loader)
    batches = list(loader)
    assert len(batches) == promised
    steps = [check_batch(case, batch) for batch in batches]
    assert steps == case.planned(dataset.plan(epoch, num_workers=workers))
    return steps


@pytest.mark.parametrize("seed", draws.seeds(25))
def test_batches_are_the_planned_ones_and_hold_what_was_written(pool, thresholds, seed):
    rng = Random(f"{thresholds} {seed}")
    draw = rng.choice([draws.fixed_case, draws.fixed_case, draws.varying_case])
    case = draws.with_ranks(rng, draw(rng, pool), sizes=[2, 3, 4])
    read_and_check(
        case,
        rng.randrange(50),
        rank=rng.randrange(case.world_size),
        workers=2 if seed % 13 == 0 else 0,
        threads=rng.choice([1, 3]),
        provenance=draws.sometimes(rng, 0.5),
        verify=draws.sometimes(rng, 0.7),
        transforms=[change_nothing] if draws.sometimes(rng, 0.2) else [],
    )


@pytest.mark.parametrize("seed", draws.seeds(24))
def test_crops_and_packed_fields_keep_time(pool, seed):
    rng = Random(seed)
    case = draws.draw_data(rng, pool)
    if seed % 4:
        case = draws.with_crops(rng, case)
    if case.kind.codec and draws.sometimes(rng, 0.5):
        case = draws.with_speeds(case)
    if seed % 2 == 0:
        case = draws.with_packing(rng, case)
    case = draws.with_ranks(rng, draws.with_limits(rng, case), tails=["split"], sizes=[3])
    transforms = [change_nothing] if draws.sometimes(rng) else []
    steps = read_and_check(case, seed, provenance=True, transforms=transforms)
    assert is_split(case) or Counter(as_stored(case, row) for row in fresh_rows([steps])) <= Counter(case.rows)


@pytest.mark.parametrize("name", [kind.name for kind in KINDS])
@pytest.mark.parametrize("threads", [1, 3])
def test_each_corpus_reads_back_whole(pool, name, threads):
    shapes = {"x": Shape(pad_value=-1), "y": Shape(pad_side="left", dtype="int64"), "z": Shape(-100, "both")}
    case = Case([pool[name]], shapes, (oracles.MaxCuts(8),))
    assert Counter(fresh_rows([read_and_check(case, 0, threads=threads)])) == Counter(case.rows)


@pytest.fixture(scope="module", params=["FLAC", "WAV", None])
def recordings(request, tmp_path_factory):
    """One that is decoded in several parts, and one that is decoded at once."""
    kind = Kind("long", "tar", 2, 2, hop=160, width=1, codec=request.param)
    examples = []
    for number, length in enumerate([600_001, 70_000]):
        lead = signal(length, number) if kind.codec else numbered(number, (length, 1), np.float32)
        examples.append(Example(number, {"x": lead, "y": numbered(number, (-(-length // kind.hop),), np.int32)}))
    return write_corpus(kind, examples, tmp_path_factory.mktemp("long"))


@pytest.mark.parametrize(
    "cutting", [Chunks(16_000, 12_000, left=300, right=500), Chunks(160_000, 160_000, "shift"), Crops(8000, 9)], ids=str
)
def test_parts_of_long_recordings_are_slices_of_the_whole(recordings, cutting):
    case = Case([recordings], {"x": Shape(), "y": Shape()}, (oracles.MaxCuts(4),), cutting, ("x", "y"))
    steps = read_and_check(case, 1, buffer_bytes=1 << 20)
    assert len(fresh_rows([steps])) == len(case.rows)


@pytest.mark.parametrize("name", ["wav tar", "flac parquet"])
def test_small_chunks_are_right_across_the_parts_that_are_decoded_at_once(pool, lower, name):
    lower("TILE")
    case = Case([pool[name]], {"x": Shape()}, (oracles.MaxCuts(64),), Chunks(200, 190, left=30, right=26))
    assert Counter(fresh_rows([read_and_check(case, 0)])) == Counter(case.rows)


def add_noise(example, rng):
    example["x"] = example["x"] + rng.random(example["x"].shape, np.float32)


def test_threads_and_storage_change_no_batch_and_no_random_draw(pool, tmp_path):
    corpus = pool["flac tar"]
    case = Case([corpus], {"x": Shape()}, (oracles.MaxCuts(7),), Crops(800, 2), speeds=draws.SPEEDS)
    moved = replace(case, corpora=[write_corpus(corpus.kind, corpus.examples, tmp_path / "moved")])
    options = {"transforms": [add_noise], "drop": 0.1}
    wanted = list(case.dataset(threads=1, **options))
    same_batches(list(case.dataset(threads=3, **options)), wanted)
    same_batches(list(moved.dataset(cache_dir=tmp_path / "cache", **options)), wanted)


def test_a_rows_random_draws_depend_on_seed_epoch_and_row_alone(pool):
    def draws_by_row(epoch, max_cuts, world_size=1, **options):
        def note(example, rng):
            example["draw"] = int(rng.integers(2**62))

        case = Case([pool["wide tar"]], {"x": Shape()}, (oracles.MaxCuts(max_cuts),), Chunks(30, 30))
        found = {}
        for rank in range(world_size):
            dataset = replace(case, world_size=world_size).dataset(rank, transforms=[note], **options)
            dataset.set_epoch(epoch)
            for batch in dataset:
                found.update(zip(case.step_of(batch).rows, batch["draw"].tolist(), strict=True))
        return found

    first = draws_by_row(1, 8)
    assert draws_by_row(1, 5, 3, buffer_bytes=100_000) == first
    values = [*first.values(), *draws_by_row(2, 8).values(), *draws_by_row(1, 8, seed=1).values()]
    assert len(set(values)) == 3 * len(first)
