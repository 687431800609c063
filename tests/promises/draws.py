"""Random cases. Each function takes a `random.Random`, so a test's seed names its case."""

import math
import os
from dataclasses import replace
from fractions import Fraction

from tests.promises import oracles
from tests.promises.cases import Case, Packed, Shape
from tests.promises.oracles import Chunks, Crops
from tests.promises.pool import FAMILIES, LONGEST_LABELS

ORDERINGS = ["bucketed"] * 4 + ["random", "stored", "sorted", "sorted_reverse", "laplace", "laplace:3", "laplace:.8"]
SPEEDS = (0.9, 1.0, 1.1)


def seeds(count):
    """The profile that makes hypothesis search for longer does the same here."""
    return range(count * 10 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else count)


def sometimes(rng, chance=0.3):
    return rng.random() < chance


def draw_shape(rng, hop, *, audio=False):
    return Shape(
        pad_value=rng.choice([0, -1, -100]),
        pad_side=rng.choice(["right", "right", "left", "both"]),
        pad_to=rng.choice([0, 0, 0, 5 * hop]),
        pad_multiple=rng.choice([1, 1, 1, 8]),
        dtype=None if audio else rng.choice([None, None, "float64", "int32"]),
    )


def draw_data(rng, pool, *, sources=None):
    """Corpora and fields, with no limits yet."""
    names = rng.sample(rng.choice(FAMILIES), sources or rng.choice([1, 1, 1, 2]))
    corpora = [pool[name] for name in names]
    kind = corpora[0].kind
    shapes = {"x": draw_shape(rng, kind.hop, audio=bool(kind.codec))}
    for name in rng.choice(["", "y", "z", "yz"]):
        shapes[name] = draw_shape(rng, 1)
    options = {"seed": rng.randrange(100), "shuffle": not sometimes(rng, 0.15), "ordering": rng.choice(ORDERINGS)}
    if sometimes(rng, 0.7):  # Several windows, each of several blocks.
        example_bytes = LONGEST_LABELS * kind.hop * (1 if kind.codec else 2 * kind.width)
        options["buffer_bytes"] = example_bytes * rng.choice([15, 30, 60])
    return Case(corpora, shapes, filtered=sometimes(rng), options=options)


def with_options(case, **options):
    return replace(case, options={**case.options, **options})


def with_cutting(rng, case, cutting):
    chunked = ("x", "y") if "y" in case.shapes and sometimes(rng, 0.7) else ("x",)
    return replace(case, cutting=cutting, chunked=chunked)


def with_chunks(rng, case):
    hop = case.kind.hop
    size = rng.randint(3, 12)
    step = rng.choice([size, size, rng.randint(size // 2 + 1, size + 4)])
    chunks = Chunks(size * hop, step * hop, rng.choice(["keep", "trim", "shift", "drop"]))
    if sometimes(rng):
        chunks = replace(chunks, min_size=rng.randint(1, size - 1) * hop)
    if sometimes(rng):
        chunks = replace(chunks, left=rng.randint(0, 2 * hop), right=rng.randint(0, 2 * hop))
    return with_cutting(rng, case, chunks)


def with_crops(rng, case):
    within = sometimes(rng, 0.4)
    size = rng.randint(2, 6 if within else 12) * case.kind.hop
    short = rng.choice(["keep", "pad", "wrap", "drop"])
    return with_cutting(rng, case, Crops(size, rng.randint(1, 3), short, within, in_seconds=sometimes(rng, 0.5)))


def with_speeds(case):
    """Labels cannot follow a change of speed, so they go."""
    shapes = {name: shape for name, shape in case.shapes.items() if name != "y"}
    return replace(case, shapes=shapes, chunked=("x",), speeds=SPEEDS)


def with_weights(rng, case):
    weights = tuple(rng.choice([0.5, 1, 2, 3]) for _ in case.corpora)
    return with_options(replace(case, weights=weights), weight_by=rng.choice(["hours", "examples"]))


def widest(case):
    """The widest batch of one row, in each field."""
    widths = {name: side.width for name, side in case.sides(case.rows).items()}
    if isinstance(case.cutting, Crops):
        widths |= {name: case.shapes[name].width(case.cutting.size // hop) for name, hop in case.hops.items()}
    elif case.speeds:
        widths["x"] = case.shapes["x"].width(oracles.at_speed(widths["x"], min(case.speeds)))
    return widths


def with_packing(rng, case):
    shapes = {name: replace(shape, pad_side="right", pad_to=0) for name, shape in case.shapes.items()}
    if not case.speeds and not getattr(case.cutting, "fills", False) and sometimes(rng):
        case = replace(case, shapes={"x": shapes["x"]}, chunked=("x",))
        packed = Packed(split=True)
    else:
        fields = tuple(rng.sample(list(shapes), rng.randint(1, len(shapes)))) if sometimes(rng, 0.6) else None
        case = replace(case, shapes=case.shapes | {name: shapes[name] for name in fields or shapes})
        packed = Packed(gap=rng.choice([0, 1, 3]), aligned=sometimes(rng), fields=fields)
    packed = replace(packed, position_ids=sometimes(rng, 0.5))
    if sometimes(rng, 0.6):
        longest = max(widest(case).values())
        packed = replace(packed, row_frames=oracles.round_up(rng.randint(longest, 2 * longest), 8))
    return replace(case, packed=packed)


def draw_packed_rules(rng, case):
    if case.packed.row_frames and not case.packed.aligned and not case.packed.split and sometimes(rng, 0.5):
        return tuple(rule for rule in draw_rules(rng, case) if not isinstance(rule, oracles.Padding))
    longest = case.packed.row_frames or oracles.round_up(max(widest(case).values()), 8)
    frames = rng.randint(longest, 3 * longest)
    rules = [rng.choice([oracles.MaxFrames(frames), oracles.Duration(Fraction(frames, case.rate), case.rate)])]
    if sometimes(rng):
        rules.append(oracles.MaxCuts(rng.randint(2, 5)))
    return tuple(rules)


def draw_rules(rng, case, *, least=1.0):
    """One or two limits, each with room for `least` of the widest row, or for a few times that."""
    widths = widest(case)

    def room(frames):
        return math.ceil(frames * least * rng.uniform(1, 4))

    def caps():
        named = ["x", *(name for name in list(widths)[1:] if sometimes(rng, 0.7))]
        return rng.choice([room(max(widths.values())), {name: room(widths[name]) for name in named}])

    lead = widths["x"]
    numel = sometimes(rng, 0.5)
    bins = sum(width * case.elements(name) if numel else width for name, width in widths.items())
    plain = [oracles.MaxFrames(caps()), oracles.Duration(Fraction(room(lead), case.rate), case.rate)]
    special = [
        oracles.MaxCuts(rng.randint(1, 9)),
        oracles.Duration(Fraction(room(3 * lead), case.rate), case.rate, quadratic=Fraction(lead, 2 * case.rate)),
        oracles.TotalFrames(caps()),
        oracles.Bins(room(bins), numel, padding=sometimes(rng, 0.5)),
        oracles.Folded(rng.randint(2, 12), {name: width // 3 + 1 for name, width in widths.items()}),
        oracles.Buckets([(lead // 4 + 1, 7), (lead // 2 + 2, 4), (lead + 2, 2)]),
        oracles.Attention(room(lead * lead)),
    ]
    rules = [rng.choice(plain + special)]
    if sometimes(rng, 0.4):
        padding = oracles.Padding({name: max(width // 2, case.shapes[name].width(1)) for name, width in widths.items()})
        others = [rule for rule in [*plain, *special, padding, padding] if type(rule) is not type(rules[0])]
        rules.append(rng.choice(others))
    return tuple(rules)


def with_limits(rng, case):
    return replace(case, rules=draw_packed_rules(rng, case) if case.packed else draw_rules(rng, case))


def with_ranks(rng, case, *, tails=("split", "split", "uneven", "drop"), sizes=(1, 2, 2, 3)):
    tail = rng.choice(tails)
    if tail == "drop" and isinstance(case.cutting, Crops) and len(oracles.greedy(case.rows, case.fits)) < 8:
        tail = "split"  # Small crops may fill too few batches for a step.
    step_multiple = 1 if tail == "uneven" else rng.choice([1, 1, 2, 3])
    world_size = rng.choice(sizes)
    if tail == "drop" and world_size * step_multiple > 4:  # That might leave no step.
        step_multiple = 1
    return with_options(replace(case, world_size=world_size), tail=tail, step_multiple=step_multiple)


def with_arrangement(rng, case):
    """Packing, or the options that only padded batches have. Groups go with either."""
    if sometimes(rng, 0.25):
        case = with_options(case, group_by="speaker")
    if sometimes(rng, 0.25):
        return with_packing(rng, case)
    return with_options(
        case,
        row_multiple=rng.choice([1, 1, 2, 4]),
        min_cuts=rng.choice([1, 1, 3]),
        sort_in_batch=rng.choice([None, None, "ascending", "descending"]),
    )


def fixed_case(rng, pool):
    """A case whose rows are the same in every epoch."""
    case = draw_data(rng, pool)
    if sometimes(rng, 0.5):
        case = with_chunks(rng, case)
    return with_limits(rng, with_arrangement(rng, case))


def varying_case(rng, pool):
    """A case whose rows are drawn in each epoch, by one or more of crops, a drop, speeds and weights."""
    cause = rng.choice(["crops", "drop", "weights"])
    case = draw_data(rng, pool, sources=2 if cause == "weights" else None)
    if cause == "crops" or sometimes(rng):
        case = with_crops(rng, case)
    elif sometimes(rng):
        case = with_chunks(rng, case)
    if cause == "drop" or sometimes(rng):
        case = with_options(case, drop=0.25)
    if cause == "weights":
        case = with_weights(rng, case)
    if case.kind.codec and sometimes(rng, 0.5):
        case = with_speeds(case)
    return with_limits(rng, with_arrangement(rng, case))
