"""Mutates JSON data by its structure. Changes of single bytes mostly give text that does not parse."""

import copy

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    7,
    1000,
    2**31,
    10**12,
    2**63 - 1,
    10**30,
    0.5,
    1e308,
    float("nan"),
    "",
    "x",
    "<f4",
    "O",
    [],
    [[]],
    [0],
    [1] * 5,
    {},
    {"x": 1},
]


def places(value):
    """Every container in the data, with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(value, data):
    """Each three bytes choose a place, and remove it, copy another to it, or give it an odd value."""
    value = copy.deepcopy(value)
    for at in range(0, min(len(data), 15) - 2, 3):
        found = list(places(value))
        if not found:
            break
        holder, key = found[int.from_bytes(data[at : at + 2], "little") % len(found)]
        choice = data[at + 2]
        if choice < 200:
            holder[key] = copy.deepcopy(ODD_VALUES[choice % len(ODD_VALUES)])
        elif choice < 220:
            del holder[key]
        else:
            other, other_key = found[choice * 7 % len(found)]
            holder[key] = copy.deepcopy(other[other_key])
    return value
