"""Runs one transform on one example or batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.augment.example import Example
from streambatch.augment.transform import Transform
from streambatch.errors import Error, OptionError


def _call(transform: Transform, given: dict[str, Any], rng: np.random.Generator) -> None:
    try:
        result = transform(given, rng)
    except Error:
        raise
    except Exception as error:
        raise Error(f"the transform {transform} failed with {error!r}.") from error
    if result is None or result is given:
        return
    if not isinstance(result, Mapping):
        raise OptionError(f"The transform {transform} returned {type(result).__name__}. Return the dict it was given.")
    kept = dict(result)
    given.clear()
    given.update(kept)


def _without_padding(example: Example) -> dict[str, AnyArray]:
    """Takes the filled padding off. Gives each sequence as it was."""
    padded = {name: example.frames(name) for name in example.lens}
    for name, frames in padded.items():
        example.set_frames(name, frames[: example.lens[name]])
    return padded


def _restore_padding(example: Example, name: str, padded: AnyArray, true: int) -> None:
    """It no longer goes with a sequence whose length or frames have changed."""
    frames = example.frames(name)
    if frames.shape == (true, *padded.shape[1:]) and name not in example.lens:
        example.set_frames(name, np.concatenate([frames, padded[true:].astype(frames.dtype)]))
        example.lens[name] = true


def run_transform(transform: Transform, given: dict[str, Any], rng: np.random.Generator) -> None:
    """Changes `given` in place. A user's transform never sees padding."""
    if not isinstance(given, Example):
        _call(transform, given, rng)
        return
    sequences = [name for name in given.rates if name in given]
    padded = {}
    lens = given.lens
    if lens and not transform.knows_padding:
        padded = _without_padding(given)
        given.lens = {}
    _call(transform, given, rng)
    if lost := [name for name in sequences if name not in given]:
        raise OptionError(
            f"The transform {transform} removed {lost[0]!r}. Keep every sequence field, or drop it in a collate_fn."
        )
    for name, frames in padded.items():
        _restore_padding(given, name, frames, lens[name])
