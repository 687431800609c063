"""Random corpora and options for the planner, and a check of every limit that shares no code with it."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from streambatch.plan.chunking import Chunking, RandomCrop
from streambatch.plan.identity import Identity
from streambatch.plan.limits import Bins, Buckets, Cuts, Duration, Folded, Frames, Function, Padding, TotalFrames
from streambatch.plan.mix.schedule import MixSchedule
from streambatch.plan.mix.weights import WeightTree
from streambatch.plan.packing import Packing
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.regions import Regions
from streambatch.plan.rows import Axis
from streambatch.plan.schedule import Schedule
from streambatch.plan.stock import Stock
from streambatch.plan.table import Origin, Table

RATE = 10


def table(*lengths, block=4, row_bytes=100, ranged=False, shard=None, **options):
    """Unless it is `ranged`, it is read in whole blocks, so a small buffer makes many windows."""
    count = len(lengths[0])
    blocks = np.append(np.arange(0, count, block), count)
    return Table(
        lengths=[np.asarray(own) for own in lengths],
        blocks=blocks,
        block_bytes=np.diff(blocks) * row_bytes,
        seekable=np.full(len(blocks) - 1, ranged),
        ranged=np.full(len(blocks) - 1, ranged),
        shards=np.append(np.arange(0, count, shard or count), count),
        origins=(Origin(0, count),),
        **options,
    )


def planned(tables, recipe, budget, epoch_steps=None, weights=None):
    """The schedule of some sources, which `weights` make a mix."""
    firsts = np.cumsum([0, *map(len, tables)]).tolist()
    numbered = [replace(own, origins=(own.origins[0]._replace(first=first),)) for own, first in zip(tables, firsts)]
    stock = Stock(list(map(Identity, numbered)), recipe)
    if weights is None:
        return Schedule(stock, budget, epoch_steps)
    members = tuple(WeightTree(weight=weight, source=source) for source, weight in enumerate(weights))
    return MixSchedule(stock, WeightTree(members=members), budget, epoch_steps)


def attention(longest):
    return 40_000 // longest["x"] ** 2


# Every one of these admits a single row of up to 80 x 24 frames.
PLAIN = st.one_of(
    st.builds(Frames, st.integers(80, 400)),
    st.builds(Duration, st.integers(8, 40)),
    st.builds(Cuts, st.integers(1, 12)),
)
LIMITS = st.one_of(
    PLAIN,
    st.builds(Frames, st.fixed_dictionaries({"x": st.integers(80, 400), "y": st.integers(24, 90)})),
    st.builds(Duration, st.integers(30, 90), st.just(4)),
    st.builds(TotalFrames, st.integers(80, 400)),
    st.builds(Padding, st.integers(8, 60)),
    st.builds(Bins, st.integers(400, 900), st.booleans(), st.booleans()),
    st.builds(Folded, st.integers(1, 12), st.just({"x": 20})),
    st.just(Buckets([(15, 6), (40, 3), (80, 2)])),
    st.just(Buckets([((30, 10), 5), ((30, 24), 4), ((80, 24), 2)], ["x", "y"])),
    st.just(Function(attention)),
)
CHUNKINGS = st.one_of(
    st.none(),
    st.builds(
        Chunking,
        st.just({"x": 20}),
        st.sampled_from([None, {"x": 7}, {"x": 25}]),
        tail=st.sampled_from(["keep", "trim", "shift"]),
    ),
)
CROPS = st.builds(
    RandomCrop,
    st.just({"x": 20}),
    st.just(2),
    short=st.sampled_from(["keep", "pad", "wrap", "drop"]),
    within=st.sampled_from([None, "regions"]),
)
PACKINGS = st.sampled_from(
    [Packing(), Packing(80, gap=2), Packing(split=True), Packing(fields="x"), Packing(40, gap=1, fields="y")]
)
ORDERINGS = st.sampled_from(["bucketed", "bucketed", "random", "stored", "sorted", "sorted_reverse", "laplace:.8"])


@st.composite
def setups(draw, random_rows=False):
    """Tables and a recipe. With `random_rows`, which rows exist may differ from epoch to epoch."""
    rng, count = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(1, 120))
    packing = draw(st.one_of(st.none(), PACKINGS))
    x, y = rng.integers(1, 61, count), rng.integers(1, 25, count)
    split = packing and packing.split
    groups = rng.integers(3, size=count) if draw(st.booleans()) else None
    keep = (rng.random(count) < 0.7) | (np.arange(count) == 0) if draw(st.booleans()) else None
    axes = (Axis("x", RATE, audio=True, elements=4, pad_multiple=draw(st.sampled_from([1, 8]))), Axis("y", timed=False))
    random = st.one_of(CROPS, st.just(Chunking({"x": 20}, variance=0.5)))
    chunking = None if split else draw(st.one_of(CHUNKINGS, random) if random_rows else CHUNKINGS)
    regions = None
    if isinstance(chunking, RandomCrop):
        x[0] = 60  # Long enough for any crop.
        if chunking.within:
            frames = np.stack([[x * 0, x // 2], [x // 2, x]]).transpose(0, 2, 1)
            regions = Regions(np.full(count, 2), frames.reshape(2, -1) / RATE)
    recipe = Recipe(
        axes,
        chunking=chunking,
        ordering=draw(ORDERINGS),
        shuffle=draw(st.booleans()),
        seed=draw(st.integers(0, 3)),
        speeds=(1000,) if split else draw(st.sampled_from([(1000,), (900, 1000, 1100)])),
        packing=packing,
        row_multiple=1 if packing else draw(st.sampled_from([1, 1, 4])),
        min_cuts=1 if packing else draw(st.sampled_from([1, 1, 3])),
    )
    options = {"block": draw(st.integers(1, 9)), "ranged": draw(st.booleans())}
    return [table(x, x if split else y, groups=groups, keep=keep, regions=regions, **options)], recipe


@st.composite
def budgets(draw, recipe, tails=("split",)):
    limits, tail = (
        draw(st.lists(PLAIN if recipe.packing else LIMITS, min_size=1, max_size=2)),
        draw(st.sampled_from(tails)),
    )
    return Budget(
        tuple(limits),
        world_size=draw(st.sampled_from([1, 1, 2, 3, 5, 8, 64])),
        tail=tail,
        step_multiple=1 if tail == "uneven" else draw(st.sampled_from([1, 1, 3])),
        buffer_bytes=draw(st.sampled_from([None, 3200, 6400])),
    )


def frames_in(jobs):
    """Each row that is not a repeat, frame by frame, so that it does not matter where packing divides it."""
    return sorted(
        (int(tag), frame)
        for job in jobs
        if not job.repeated
        for tag, start, size in zip(job.rows.tag, job.rows.start[0], job.rows.size[0], strict=True)
        for frame in range(start, start + size)
    )


def assert_within_limits(job, recipe, budget):
    lengths, count, pieces = job.rows.length, len(job), len(job)
    assert count > 0
    assert len(set(job.rows.group.tolist())) == 1
    if packing := recipe.packing:
        lines = [lengths[:, job.line == line] for line in np.unique(job.line)]
        count = len(lines)
        packed = packing.fields or ("x", "y")
        gaps = np.array([[packing.gap * (name == packed[0])] for name in "xy"])
        filled = np.array([(own + gaps).sum(axis=1) - gaps[:, 0] for own in lines]).T
        lengths = [filled[at] if name in packed else lengths[at] for at, name in enumerate("xy")]
        assert lengths["xy".index(packed[0])].max() <= packing.row_frames if packing.row_frames else count == 1
    held = dict(zip("xy", map(len, lengths), strict=True))
    assert count <= recipe.row_multiple or count % recipe.row_multiple == 0
    multiple = recipe.axes[0].pad_multiple
    longest = {"x": -(-int(lengths[0].max()) // multiple) * multiple, "y": int(lengths[1].max())}
    total, seconds = dict(zip("xy", (int(own.sum()) for own in lengths), strict=True)), longest["x"] / RATE
    for limit in budget.limits:
        match limit:
            case Cuts(most):
                assert (pieces if packing and not packing.row_frames else count) <= most
            case Frames(caps):
                assert all(
                    held[name] * longest[name] <= (caps if isinstance(caps, int) else caps[name]) for name in "xy"
                )
            case Duration(most, quadratic):
                assert held["x"] * (seconds + (seconds**2 / quadratic if quadratic else 0)) <= most + 1e-6
            case TotalFrames(most):
                assert max(total.values()) <= most
            case Padding(most):
                assert all(count * longest[name] - total[name] <= most for name in "xy")
            case Bins(most, numel, padding):
                cost = {name: count * longest[name] if padding else total[name] for name in "xy"}
                assert cost["x"] * (4 if numel else 1) + cost["y"] <= most
            case Folded(size, _):
                assert count <= max(size // (1 + longest["x"] // 20), 1)
            case Buckets(rows, _):
                assert count <= next(
                    most for bounds, most in rows if all(n <= bound for n, bound in zip(longest.values(), bounds))
                )
            case Function(_):
                assert count * longest["x"] ** 2 <= 40_000
