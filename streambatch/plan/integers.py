"""Random draws and sorts on integers, with the same result on every CPU and NumPy version."""

import hashlib
import json
from typing import overload

import numpy as np

from streambatch.arrays import Floats, Ints

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 / phi: its multiples cover the range more evenly than any other step's.
_FEISTEL_ROUNDS = 4


def seed_of(*parts: object) -> int:
    """A 64-bit seed that names `parts`, which are JSON data."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest(), "little")


def draw(seed: int, ids: Ints) -> Ints:
    """A uniform 32-bit number for each id (SplitMix64), so any row can be drawn without the others."""
    x = np.asarray(ids, np.int64).view(np.uint64) * np.uint64(GOLDEN)
    x += np.uint64(seed)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x >>= np.uint64(32)
    return x.view(np.int64)


def chances(seed: int, ids: Ints) -> Floats:
    """A uniform number in [0, 1) for each id."""
    return np.asarray(draw(seed, ids) / 2**32)


def below(seed: int, ids: Ints, bound: Ints | int) -> Ints:
    """A uniform number in [0, bound) for each id, for bounds under 2**31."""
    scaled: Ints = draw(seed, ids) * bound
    return scaled >> 32


def even_draw(seed: int, ids: Ints) -> Ints:
    """Like `draw`, but any run of consecutive ids covers the range evenly."""
    return ((ids.astype(np.uint64) * np.uint64(GOLDEN) + np.uint64(seed)) >> np.uint64(32)).view(np.int64)


def stable_order(*keys: Ints) -> Ints:
    """The order that sorts by non-negative `keys`, the first mattering most. Ties keep their order."""
    count = len(keys[0])
    widths = [int(key.max(initial=0)).bit_length() for key in keys]
    place_bits = count.bit_length()
    if sum(widths) + place_bits > 63:
        return np.lexsort(keys[::-1])
    # With the position packed in, all values differ, so the fast unstable sort has only one answer.
    packed = np.arange(count, dtype=np.int64)
    shift = place_bits
    for key, width in zip(keys[::-1], widths[::-1], strict=True):
        if width:
            packed |= key.astype(np.int64, copy=False) << shift
            shift += width
    packed.sort()
    packed &= (1 << place_bits) - 1
    return packed


def permutation(seed: int, count: int) -> Ints:
    return stable_order(draw(seed, np.arange(count)))


def permuted(seed: int, places: Ints, count: int) -> Ints:
    """What a random permutation of `count` things has at these places, without the rest of it (a Feistel network)."""
    half_bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    found = places.copy()
    pending: Ints = np.arange(len(places))
    while len(pending):  # The network permutes a power of four, so a value that is too large goes through it again.
        left = found[pending] >> half_bits
        right = found[pending] & mask
        for turn in range(_FEISTEL_ROUNDS):
            mixed = left ^ (draw(seed_of(seed, turn), right) & mask)
            left = right
            right = mixed
        found[pending] = (left << half_bits) | right
        pending = pending[found[pending] >= count]
    return found


def ranks(values: Ints | Floats) -> Ints:
    """Each value's place in the stable ascending order."""
    places = np.empty(len(values), np.int64)
    places[np.argsort(values, kind="stable")] = np.arange(len(values))
    return places


@overload
def ceil_div(amount: int, step: int) -> int: ...
@overload
def ceil_div(amount: Ints, step: Ints | int) -> Ints: ...
def ceil_div(amount: Ints | int, step: Ints | int) -> Ints | int:
    """Division that rounds up, and stays exact where floats would not."""
    return -(-amount // step)


def edges_of(sizes: Ints) -> Ints:
    """The n + 1 boundaries of n runs laid end to end."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=edges[1:])
    return edges


def run_edges(*keys: Ints) -> Ints:
    """The boundaries of the runs over which all `keys` stay the same."""
    change = np.ones(len(keys[0]) + 1, bool)
    change[1:-1] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return np.flatnonzero(change)


def places_in_runs(sizes: Ints) -> Ints:
    """For runs of these sizes laid end to end: each item's number within its run."""
    return spread(np.zeros_like(sizes), sizes)


def spread(starts: Ints, sizes: Ints) -> Ints:
    """The ranges [start, start + size), concatenated."""
    edges = edges_of(sizes)
    out: Ints = np.repeat(starts - edges[:-1], sizes)
    out += np.arange(edges[-1])
    return out
