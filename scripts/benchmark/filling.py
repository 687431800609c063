"""What a training step on 8 ranks holds and costs, beside Lhotse.

The lengths are those of real corpora up to 40 s, from the folder `shared` beside the checkout, tiled to 960 hours.
Nothing is read. Lhotse's `DynamicBucketingSampler` has 30 buckets that are synchronised over the ranks, and a buffer of
20,000 cuts. Under groups it has a sampler for each of 25 languages, taken in turn.

A batch of B rows that is padded to T seconds costs B x T x (1 + T / 15), and a step as much as its slowest rank's.
"""

from functools import partial
from pathlib import Path

import numpy as np
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler, RoundRobinSampler

from streambatch.plan.identity import Identity
from streambatch.plan.integers import edges_of
from streambatch.plan.limits import Buckets, Duration
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import BLOCK_BYTES, Axis
from streambatch.plan.schedule import Schedule
from streambatch.plan.stock import Stock
from streambatch.plan.table import Origin, Table

COLUMNS = (
    "lengths and rule",
    "real seconds in a step",
    "Lhotse",
    "real seconds for the slowest rank's cost",
    "Lhotse",
    "padding",
    "Lhotse",
)
LENGTHS = Path(__file__).resolve().parents[3] / "shared" / "samples" / "lengths"
NAMES = {"LibriSpeech": "librispeech_train_clean_100", "Common Voice": "commonvoice_en_delta", "AMI": "ami_train_turns"}

RATE = 16_000
RANKS = 8
SECONDS = 200
LONGEST = 40
QUADRATIC = 15
BUCKETS = 30
LANGUAGES = 25
SHARD_EXAMPLES = 1000


def durations(corpora, name):
    seconds = np.loadtxt(LENGTHS / f"{name}.txt.gz", ndmin=2)[:, 0]
    seconds = seconds[seconds <= LONGEST]
    count = int(len(seconds) * 960 * corpora.scale * 3600 / seconds.sum())
    return np.maximum(np.rint(np.resize(seconds, count) * RATE), 1) / RATE


def bucket_table(seconds):
    """The longest duration and the rows of each bucket. All hold the same time."""
    ascending = np.sort(seconds)
    ends = np.searchsorted(ascending.cumsum(), ascending.sum() * np.arange(1, BUCKETS) / BUCKETS)
    tops = np.unique([*ascending[ends], ascending[-1]])
    return [(top, int(SECONDS / top)) for top in tops.tolist()]


def ours(seconds, rule, groups):
    lengths = np.rint(seconds * RATE).astype(np.int64)
    held = edges_of(lengths * 11 // 10)  # As FLAC.
    shards = np.append(np.arange(0, len(lengths), SHARD_EXAMPLES), len(lengths))
    blocks = np.union1d(np.searchsorted(held, np.arange(0, held[-1], BLOCK_BYTES)), shards)
    ranged = np.ones(len(blocks) - 1, bool)
    origins = (Origin(0, len(lengths)),)
    table = Table([lengths], blocks, np.diff(held[blocks]), ranged, ranged, shards, origins, groups=groups)
    limit = Duration(SECONDS, QUADRATIC if rule == "quadratic" else None)
    if rule == "buckets":
        limit = Buckets([(round(top * RATE), rows) for top, rows in bucket_table(seconds)])
    schedule = Schedule(Stock([Identity(table)], Recipe((Axis("x", RATE),))), Budget((limit,), world_size=RANKS))
    start = schedule.start(0, None, 2)
    return [[job.rows.length[0] / RATE for job in schedule.jobs(start, rank, 2)] for rank in range(RANKS)]


def lhotse_sampler(cuts, rule, table, rank):
    options = {"shuffle": True, "sync_buckets": True, "buffer_size": 20_000, "world_size": RANKS, "rank": rank}
    bins = [top for top, _ in table]
    if rule != "buckets":
        quadratic = QUADRATIC if rule == "quadratic" else None
        return DynamicBucketingSampler(
            cuts, max_duration=SECONDS, quadratic_duration=quadratic, duration_bins=bins[:-1], **options
        )
    from lhotse.dataset.sampling.dynamic_bucketing import FixedBucketBatchSizeConstraint

    constraint = FixedBucketBatchSizeConstraint(bins, [rows for _, rows in table])
    return DynamicBucketingSampler(cuts, constraint=constraint, duration_bins=bins, **options)


def lhotse(seconds, rule, groups):
    order = np.random.default_rng(0).permutation(len(seconds))
    cuts = [MonoCut(str(at), 0, own, 0) for at, own in zip(order.tolist(), seconds[order].tolist(), strict=True)]
    sets = [cuts]
    if groups is not None:
        sets = [[cuts[at] for at in np.flatnonzero(groups[order] == group)] for group in range(LANGUAGES)]
    sets = list(map(CutSet, sets))
    table = bucket_table(seconds)
    ranks = []
    for rank in range(RANKS):
        samplers = [lhotse_sampler(own, rule, table, rank) for own in sets]
        sampler = RoundRobinSampler(*samplers) if groups is not None else samplers[0]
        ranks.append([np.array([cut.duration for cut in batch]) for batch in sampler])
    return ranks


def figures(ranks):
    """For one rank. Lhotse repeats some cuts to even out the last step, and those count too."""
    real = np.array([[batch.sum() for batch in step] for step in zip(*ranks, strict=False)])
    longest = np.array([[batch.max() for batch in step] for step in zip(*ranks, strict=False)])
    padded = longest * [list(map(len, step)) for step in zip(*ranks, strict=False)]
    slowest = (padded * (1 + longest / QUADRATIC)).max(axis=1)
    return f"{real.mean():.1f}", f"{real.mean() / slowest.mean():.3f}", f"{1 - real.sum() / padded.sum():.1%}"


def measure(corpora, name, rule):
    seconds = durations(corpora, name)
    groups = None
    if rule == "groups":
        shares = 1 / np.arange(1, LANGUAGES + 1)
        groups = np.random.default_rng(corpora.seed).choice(LANGUAGES, len(seconds), p=shares / shares.sum())
    both = [figures(planner(seconds, rule, groups)) for planner in (ours, lhotse)]
    return [figure for pair in zip(*both, strict=True) for figure in pair]


def rows(corpora):
    for title, name in NAMES.items():
        for rule in ("plain", "quadratic", "buckets", "groups"):
            yield f"{title}, {rule}", partial(measure, corpora, name, rule)
