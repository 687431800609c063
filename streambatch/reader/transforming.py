"""Runs the transforms of a batch, stage by stage, and holds them to the plan."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from streambatch.augment.transform import STAGES, Example, Transform
from streambatch.collate.batch import Batch
from streambatch.collate.pad import pad
from streambatch.errors import Error, OptionError
from streambatch.fields.base import Form, SequenceField
from streambatch.plan.batches import Job
from streambatch.plan.integers import Ints
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Axis


def _generator(seed: int, tag: int, start: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed << 128 | tag << 64 | start % 2**64))


def _plain(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


class Transforming:
    def __init__(
        self, transforms: Sequence[Transform], recipe: Recipe, fields: Mapping[str, SequenceField], seed: int
    ) -> None:
        self._recipe, self._fields, self._seed = recipe, fields, seed
        self._stages = {stage: [transform for transform in transforms if transform.stage == stage] for stage in STAGES}
        self.active = bool(
            self._stages["waveform"] or self._stages["features"] or any(f.whole_rows for f in fields.values())
        )

    def wants_waveform(self, axis: Axis) -> bool:
        return axis.audio and bool(self._stages["waveform"] or self._fields[axis.name].whole_rows)

    def _apply(self, stage: str, example: Any, rng: np.random.Generator, where: Callable[[], str]) -> Any:
        for transform in self._stages[stage]:
            try:
                result = transform(example, rng)
            except Error as error:
                raise type(error)(f"{where()}: {error}") from error
            except Exception as error:
                raise Error(f"{where()}: the transform {transform} failed with {error!r}.") from error
            if result is not None and result is not example:
                if not isinstance(result, Mapping):
                    raise OptionError(
                        f"The transform {transform} returned {type(result).__name__}. Return the dict it was given."
                    )
                kept = dict(result)
                example.clear()
                example.update(kept)
            if lost := [name for name in self._fields if name not in example and stage != "batch"]:
                raise OptionError(
                    f"The transform {transform} removed {lost[0]!r}. Keep every sequence field, "
                    "or drop it in a collate_fn."
                )
        return example

    def run(
        self,
        job: Job,
        keys: list[str],
        arrays: dict[str, list[Ints]],
        values: dict[str, list[Any]],
        lens: dict[str, Ints],
        outputs: Mapping[str, Form],
        timed: list[str],
        describe: Callable[[int], str],
    ) -> None:
        """Replaces `arrays`, `values` and `lens` with what the transforms make of them."""
        axes, rows, examples = self._recipe.axes, job.rows, []
        longest = {axis.name: int(lens[axis.name].max()) for axis in axes}
        for at, key in enumerate(keys):
            example = Example({"key": key, **{name: column[at] for name, column in values.items()}})
            example.speed, example.timed = int(rows.speed[at]), timed
            example.time_last = [name for name, field in self._fields.items() if field.channels_first]
            rng = _generator(self._seed, int(rows.tag[at]), int(rows.start[0, at]) if axes else 0)
            for axis in axes:
                name, wave = axis.name, self.wants_waveform(axis)
                example[name] = arrays[name][at].T if self._fields[name].channels_first else arrays[name][at]
                example.rates[name] = outputs[name].rate if wave else axis.rate or outputs[name].rate
                example.room[name] = longest[name] * (axis.hop if wave else 1)
            self._apply("waveform", example, rng, lambda: describe(at))  # noqa: B023
            for axis in axes:
                if axis.hop > 1 and self.wants_waveform(axis):
                    self._extract(example, axis, longest[axis.name])
            examples.append(self._apply("features", example, rng, lambda: describe(at)))  # noqa: B023
        for axis in axes:
            name, field = axis.name, self._fields[axis.name]
            made = [np.asarray(_plain(example[name])) for example in examples]
            made = [array.T for array in made] if field.channels_first else made
            true = np.array(
                [
                    min(example.lens.get(name, len(array)), len(array))
                    for example, array in zip(examples, made, strict=True)
                ]
            )
            if (grown := np.flatnonzero(true > lens[name])).size:
                raise OptionError(
                    f"{describe(int(grown[0]))}: a transform grew {name!r} to {true[grown[0]]} frames, "
                    "beyond the planned "
                    f"{lens[name][grown[0]]}, which could break a limit. Declare it: sb.Transform(function, "
                    "lengths=...)."
                )
            # What a transform put past a row's end stays only where that is padding anyway.
            most = (
                true
                if self._recipe.packing or field.pad_side != "right"
                else np.full(len(true), axis.padded(longest[name]))
            )
            arrays[name], lens[name] = [array[:count] for array, count in zip(made, most.tolist(), strict=True)], true
        names = dict.fromkeys(
            name for example in examples for name in example if name not in arrays and (name != "key" or name in values)
        )
        values.clear()
        values.update({name: [_plain(example.get(name)) for example in examples] for name in names})

    def _extract(self, example: Example, axis: Axis, longest: int) -> None:
        name, field = axis.name, self._fields[axis.name]
        waveform = np.asarray(_plain(example[name]), np.float32)
        if waveform.ndim != 1:
            raise OptionError(
                f"Features need a mono waveform, but a transform left {name!r} with shape {waveform.shape}."
            )
        features = field.features(waveform, int(example.rates[name]), int(axis.padded(longest)))
        if name in example.lens or field.whole_rows:
            example.lens[name] = axis.frames(example.lens.get(name, len(waveform)))
        example[name] = features.T if field.channels_first else features
        example.rates[name], example.room[name] = example.rates[name] / axis.hop, longest

    @staticmethod
    def pad_new(name: str, arrays: list[Ints]) -> dict[str, torch.Tensor]:
        """A sequence that a transform added. No limit counts it."""
        padded, lens = pad(arrays, 0)
        return {name: torch.from_numpy(padded), f"{name}_lens": torch.from_numpy(lens)}

    def finish(self, batch: Batch, job: Job) -> Batch:
        if self._stages["batch"]:
            start = int(job.rows.start[0, 0]) if self._recipe.axes else 0
            first = batch["keys"][0]
            self._apply(
                "batch",
                batch,
                _generator(self._seed + 1, int(job.rows.tag[0]), start),
                lambda: f"The batch with {first!r}",
            )
        return batch
