"""Runs the transforms of a batch, stage by stage, and holds them to the plan."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from streambatch.arrays import AnyArray, Ints
from streambatch.augment.transform import Example, Transform
from streambatch.corpus.corpus import Corpus
from streambatch.errors import Error, ExampleError, OptionError
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.infer import is_batch_entry
from streambatch.formats.refs import Form
from streambatch.plan.jobs import Job
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Axis
from streambatch.read.batch import Batch
from streambatch.read.draft import Draft
from streambatch.read.failures import Failures


def _generator(seed: int, tag: int, start: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed << 128 | tag << 64 | start % 2**64))


def _needs_waveform(field: Field) -> bool:
    return isinstance(field, Audio) and field.needs_waveform


def _plain(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


class Stages:
    def __init__(
        self, shared: Sequence[Transform], own: Sequence[Sequence[Transform]], recipe: Recipe, corpus: Corpus, seed: int
    ) -> None:
        """Each source's `own` transforms run before the `shared` ones."""
        fields = corpus.fields
        self._shared = shared
        self._own = own
        self._firsts = corpus.firsts
        self._recipe = recipe
        self._seed = seed
        self._fields = {name: field for name, field in fields.items() if isinstance(field, SequenceField)}
        self._timed = [name for name, field in fields.items() if field.timed]
        self._stages = {transform.stage for transform in itertools.chain(shared, *own)}
        has_example_stage = not self._stages <= {"batch"}
        self.change_examples = has_example_stage or any(map(_needs_waveform, self._fields.values()))

    def wants_waveform(self, axis: Axis) -> bool:
        return axis.audio and ("waveform" in self._stages or _needs_waveform(self._fields[axis.name]))

    def _apply(
        self,
        stage: str,
        transforms: Sequence[Transform],
        example: Any,
        rng: np.random.Generator,
        where: Callable[[], str],
    ) -> Any:
        for transform in transforms:
            if transform.stage != stage:
                continue
            try:
                result = transform(example, rng)
            except ExampleError:
                raise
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

    def _example(self, draft: Draft, at: int, outputs: Mapping[str, Form], longest: Mapping[str, int]) -> Example:
        example = Example({"key": draft.keys[at], **{name: column[at] for name, column in draft.values.items()}})
        example.speed = int(draft.job.rows.speed[at])
        example.crop = self._recipe.crop_samples
        example.timed = self._timed
        example.time_last = [name for name, field in self._fields.items() if field.channels_first]
        for axis in self._recipe.axes:
            name = axis.name
            wave = self.wants_waveform(axis)
            array = draft.arrays[name][at]
            example[name] = array.T if self._fields[name].channels_first else array
            example.rates[name] = outputs[name].rate if wave else axis.rate or outputs[name].rate
            example.room[name] = axis.samples(longest[name]) if wave else longest[name]
        return example

    def _transform(
        self,
        source: int,
        example: Example,
        rng: np.random.Generator,
        longest: Mapping[str, int],
        where: Callable[[], str],
    ) -> None:
        transforms = [*self._own[source], *self._shared]
        self._apply("waveform", transforms, example, rng, where)
        for axis in self._recipe.axes:
            if axis.hop > 1 and self.wants_waveform(axis):
                self._extract(example, axis, longest[axis.name], rng)
        self._apply("features", transforms, example, rng, where)

    def run(
        self, draft: Draft, outputs: Mapping[str, Form], describe: Callable[[int], str], failures: Failures
    ) -> Draft:
        """What the transforms make of the rows that they do not reject. `describe` takes a row of the window."""
        rows = draft.job.rows
        longest = {name: int(lens.max()) for name, lens in draft.lens.items()}
        sources = (np.searchsorted(self._firsts, rows.example, "right") - 1).tolist()
        examples = []
        for at, row in enumerate(draft.rows.tolist()):
            example = self._example(draft, at, outputs, longest)
            rng = _generator(self._seed, int(rows.tag[at]), int(rows.start[0, at]) if self._recipe.axes else 0)
            try:
                self._transform(sources[at], example, rng, longest, partial(describe, row))
            except ExampleError as error:
                failures.add(row, error)
            else:
                examples.append(example)
        draft = draft.without(failures.errors)
        if not examples:
            return draft
        done = Draft(draft.job, draft.rows, draft.keys, {})
        for axis in self._recipe.axes:
            done.arrays[axis.name], done.lens[axis.name] = self._sequence(axis, examples, draft, describe)
        names = dict.fromkeys(name for example in examples for name in example)
        for name in names:
            if is_batch_entry(name, self._fields):
                raise OptionError(
                    f"A transform set {name!r}, which batches use themselves. Choose another name. "
                    "A sequence's length follows its array."
                )
            if name not in done.arrays and (name != "key" or name in draft.values):
                done.values[name] = [_plain(example.get(name)) for example in examples]
        return done

    def _sequence(
        self, axis: Axis, examples: list[Example], draft: Draft, describe: Callable[[int], str]
    ) -> tuple[list[AnyArray], Ints]:
        """One field of the transformed examples, with time first, and its true lengths."""
        name = axis.name
        field = self._fields[name]
        planned = draft.lens[name]
        made = [np.asarray(_plain(example[name])) for example in examples]
        if field.channels_first:
            made = [array.T for array in made]
        pairs = zip(examples, made, strict=True)
        true = np.array([min(example.lens.get(name, len(array)), len(array)) for example, array in pairs])
        for at in np.flatnonzero(true > planned).tolist():
            raise OptionError(
                f"{describe(int(draft.rows[at]))}: a transform grew {name!r} to {true[at]} frames, beyond the planned "
                f"{planned[at]}, which could break a limit. Declare it: sb.Transform(function, lengths=...)."
            )
        # What a transform put past a row's end stays only where that is padding anyway.
        most = true
        if not self._recipe.packs(name) and field.pad_side == "right":
            most = np.full(len(true), axis.padded(int(planned.max())))
        return [array[:count] for array, count in zip(made, most.tolist(), strict=True)], true

    def _extract(self, example: Example, axis: Axis, longest: int, rng: np.random.Generator) -> None:
        name = axis.name
        field = self._fields[name]
        assert isinstance(field, Audio)
        waveform = np.asarray(_plain(example[name]), np.float32)
        if waveform.ndim != 1:
            raise OptionError(
                f"Features need a mono waveform, but a transform left {name!r} with shape {waveform.shape}."
            )
        features = field.features(waveform, int(example.rates[name]), int(axis.padded(longest)), rng)
        if name in example.lens or field.whole_rows:
            example.lens[name] = axis.frames(example.lens.get(name, len(waveform)))
        example[name] = features.T if field.channels_first else features
        example.rates[name] /= axis.hop
        example.room[name] = longest

    def finish(self, batch: Batch, job: Job) -> Batch:
        """Runs the batch transforms."""
        if "batch" in self._stages:
            start = int(job.rows.start[0, 0]) if self._recipe.axes else 0
            rng = _generator(self._seed + 1, int(job.rows.tag[0]), start)
            first = batch["keys"][0]
            self._apply("batch", self._shared, batch, rng, lambda: f"The batch with {first!r}")
        return batch
