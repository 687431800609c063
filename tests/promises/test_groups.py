"""Groups, temperatures, schedules, own transforms and text beside speech, on several ranks and across resumes."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain, islice
from random import Random

import pytest

import streambatch as sb
from tests.promises import draws, oracles
from tests.promises.pool import FAMILIES

EPOCH_STEPS = 20
SLOW = 0.8
TWO_BATCHES = 16
TEXT_NUMBERS = range(5000, 5040)


@dataclass(frozen=True)
class Leaf:
    folder: str
    lengths: dict  # By each example's number.
    marked: bool = False
    slowed: bool = False


@dataclass(frozen=True)
class Group:
    members: list
    weights: list | None  # For each member, its weight in epoch 0, and from then on.
    temperature: float | None


@pytest.fixture(scope="module")
def leaves(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text") / "shards"
    sb.write(({"key": f"u{number}", "n": number} for number in TEXT_NUMBERS), folder)
    corpora = [pool[name] for name in FAMILIES[2]]
    speech = [Leaf(own.folder, {one.number: one.length("x") for one in own.examples}) for own in corpora]
    return [*speech, Leaf(str(folder), dict.fromkeys(TEXT_NUMBERS, 0))]


def draw_group(rng, leaves):
    if len(leaves) == 1:
        return leaves[0]
    edges = sorted(rng.sample(range(1, len(leaves)), rng.randint(1, len(leaves) - 1)))
    members = [draw_group(rng, leaves[low:high]) for low, high in zip([0, *edges], [*edges, len(leaves)], strict=True)]
    if draws.sometimes(rng, 0.4):
        return Group(members, None, rng.choice([0.5, 1, 3]))
    weights = [rng.choice([(0, 0), (1, 1), (3, 3), (0, 2), (4, 1), (2, 0)]) for _ in members]
    weights[0] = rng.choice([(1, 1), (1, 5)])
    return Group(members, weights, None)


def size(tree):
    """The examples of all that can ever be served."""
    if isinstance(tree, Leaf):
        return len(tree.lengths)
    weights = tree.weights or [(1, 1)] * len(tree.members)
    return sum(size(member) for member, weight in zip(tree.members, weights, strict=True) if any(weight))


def shares(tree, epoch):
    if isinstance(tree, Leaf):
        return {tree.folder: 1}
    if tree.weights:
        weights = [weight[min(epoch, 1)] for weight in tree.weights]
    else:
        weights = [size(member) ** (1 / tree.temperature) for member in tree.members]
    found = {}
    for member, weight in zip(tree.members, weights, strict=True):
        found |= {folder: share * weight / sum(weights) for folder, share in shares(member, epoch).items()}
    return found


def mark(example, _):
    example["n"] = -example["n"]


def source_of(tree, weights=None):
    weight = weights and (weights[0] if weights[0] == weights[1] else lambda epoch: weights[min(epoch, 1)])
    if isinstance(tree, Leaf):
        transforms = [mark] * tree.marked + [sb.Speed([SLOW])] * tree.slowed
        return sb.Source(tree.folder, weight, transforms=transforms)
    members = list(map(source_of, tree.members, tree.weights or [None] * len(tree.members)))
    return sb.Source(members, weight, temperature=tree.temperature)


def read(tree, settings, state, epoch, steps=None):
    """The batches of all ranks, each as the numbers and lengths of its rows, and the state after them."""
    fields = {"x": sb.Audio(optional=True), "n": sb.Value()}
    ranks = []
    states = set()
    for rank in range(settings["world_size"]):
        dataset = sb.BatchDataset(
            source_of(tree), fields, weight_by="examples", epoch_steps=EPOCH_STEPS, rank=rank, **settings
        )
        loader = sb.Loader(dataset)
        if state:
            loader.load_state_dict(json.loads(state))
        loader.set_epoch(epoch)
        ranks.append([])
        for batch in islice(loader, steps):
            assert batch["x"].numel() <= settings["max_frames"]
            assert len(batch["x"]) <= settings["max_cuts"]
            assert not batch["repeated"].any()
            ranks[-1].append(list(zip(batch["n"].tolist(), batch["x_lens"].tolist(), strict=True)))
        states.add(json.dumps(loader.state_dict()))
    (state,) = states
    return [batch for step in zip(*ranks, strict=True) for batch in step], state


def draw_settings(rng, fixed):
    limits = {"max_frames": rng.choice([16_000, 30_000]), "max_cuts": rng.randint(5, 8)}
    return {**fixed, **limits, "world_size": rng.randint(2, 3)}


@pytest.mark.parametrize("seed", draws.seeds(2))
def test_each_source_gets_its_share_and_its_transforms_whatever_the_stops(leaves, thresholds, seed):
    rng = Random(f"{thresholds} {seed}")
    leaves = [
        replace(leaf, marked=draws.sometimes(rng, 0.5), slowed=any(leaf.lengths.values()) and draws.sometimes(rng, 0.5))
        for leaf in rng.sample(leaves, len(leaves))
    ]
    leaf_of = {number: leaf for leaf in leaves for number in leaf.lengths}
    fixed = {"seed": seed, "shuffle": rng.choice([True, "examples"])}
    tree = draw_group(rng, leaves)
    settings = draw_settings(rng, fixed)
    first, state = read(tree, settings, None, 0)
    unbroken, _ = read(tree, settings, state, 1)
    begun, state = read(tree, settings, state, 1, rng.randint(1, 5))
    assert begun + read(tree, settings, state, 1)[0] == unbroken

    changed = draw_group(rng, leaves)
    rest, state = read(changed, draw_settings(rng, fixed), state, 1)
    # The first mix again, in batches that are large enough to take every row which the stop left waiting.
    after, _ = read(tree, {**fixed, "max_frames": 60_000, "max_cuts": 8, "world_size": 3}, state, 2)
    for batches, wanted in [(first, shares(tree, 0)), (rest, shares(changed, 1)), (after, shares(tree, 2))]:
        served = Counter(leaf_of[abs(number)].folder for batch in batches for number, _ in batch)
        for folder, share in wanted.items():
            assert served[folder] == pytest.approx(share * served.total(), abs=TWO_BATCHES if share else 0)

    times = Counter()
    for number, length in chain(*first, *begun, *rest, *after):
        leaf = leaf_of[abs(number)]
        assert (number < 0) == leaf.marked
        assert length == oracles.at_speed(leaf.lengths[abs(number)], SLOW if leaf.slowed else 1)
        times[abs(number)] += 1
    for leaf in leaves:
        own = [times[number] for number in leaf.lengths]
        assert max(own) - min(own) <= 1
