"""Fetches, decodes and fills one reader's batches from one window of the plan."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray, Ints
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.originals import originals
from streambatch.corpus.values import Values
from streambatch.errors import Error, ExampleError
from streambatch.fields.audio import Audio
from streambatch.fields.base import mixed_forms
from streambatch.formats.refs import NO_FORM, Form
from streambatch.plan.integers import edges_of
from streambatch.plan.jobs import Job
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Rows
from streambatch.read.assembly import allocate, assemble, layouts, provenance, takes_parts, time_second
from streambatch.read.batch import Batch
from streambatch.read.copying import fastest_decoder
from streambatch.read.draft import Draft
from streambatch.read.failures import Failures, RowError
from streambatch.read.pad import Layout, check_pad_value, common_form
from streambatch.read.segments import segments_of_parts
from streambatch.read.setup import Setup
from streambatch.read.slots import Pool
from streambatch.read.spans import Spans, cropped_spans, spans_of
from streambatch.read.stages import Stages
from streambatch.storage.buffer import Buffer, Lazy
from streambatch.storage.checksums import damaged
from streambatch.storage.files import File


def _each(function: Callable[[Any], Any], items: list[Any], rows: Ints, failures: Failures) -> list[Any]:
    """What `function` gives for each row's item, or None where it fails."""
    results = []
    for row, item in zip(rows.tolist(), items, strict=True):
        try:
            results.append(function(item))
        except Error as error:
            failures.add(row, error)
            results.append(None)
    return results


def _keys_of_rows(corpus: Corpus, examples: Ints, place: Ints) -> AnyArray:
    return np.array(corpus.keys(examples), object)[place]


def _longest_chunk(recipe: Recipe, axis: int) -> int:
    """0 unless the axis is cut on a grid."""
    grid = recipe.grid
    if grid is None or grid.crops or axis not in grid.chunked:
        return 0
    return int((grid.size + grid.left + grid.right)[grid.chunked.index(axis), 0])


class Window:
    """One reader's jobs from one window of the plan, ready to be made into batches.

    Its rows are numbered through its jobs, and a job's number is its turn. Each row has the place of its example among
    the window's distinct examples, by which `Values` go.
    """

    def __init__(self, setup: Setup, jobs: Sequence[Job]) -> None:
        corpus = setup.corpus
        self.setup = setup
        self.jobs = jobs
        self.rows = Rows.join([job.rows for job in jobs])
        self._edges = edges_of(np.array([len(job) for job in jobs])).tolist()
        self._stages = Stages(setup.transforms, setup.own_transforms, setup.recipe, corpus, setup.seed)
        turn = np.repeat(np.arange(len(jobs)), np.diff(self._edges))
        examples, self._place = np.unique(self.rows.example, return_inverse=True)
        # Made with the first batch, when other threads are already fetching.
        self._keys = Lazy(partial(_keys_of_rows, corpus, examples, self._place))
        self._tags = corpus.tags(examples)
        self._values = {name: corpus.values(name, examples) for name in corpus.fields}

        # Each field says which bytes it needs at which turn, so that the buffer can fetch neighbours together.
        spans = {axis.name: self._spans(at, turn) for at, axis in enumerate(setup.recipe.axes)}
        kinds = {name: fastest_decoder(spans[name]) for name in spans}
        # Reading only text from afar needs no request, and verifying it would take one for each example.
        has_payload = any(values.has_payload for values in self._values.values())
        picks = (pick for values in self._values.values() for pick in values.picks)
        self._originals = originals(picks, len(examples), remote_too=has_payload)
        needs = {values: values.needs(self._place, turn) for values in self._originals}
        for name, values in self._values.items():
            needs[values] = kinds[name].needs(spans[name]) if name in spans else values.needs(self._place, turn)

        self.buffer = Buffer(itertools.chain.from_iterable(needs.values()))
        self._ranges = {values: self.buffer.ranges(needs[values]) for values in needs}
        self._decoders = {
            name: kinds[name](spans[name], self.buffer, self._ranges[self._values[name]]) for name in spans
        }
        loads_values = any(values.has_payload for name, values in self._values.items() if name not in spans)
        self.heavy = loads_values or any(decoder.heavy for decoder in self._decoders.values())

    def _spans(self, at: int, turn: Ints) -> Spans:
        axis = self.setup.recipe.axes[at]
        spans = spans_of(
            self._values[axis.name],
            axis,
            self._place,
            turn,
            self.rows.start[at],
            self.rows.size[at],
            reach=_longest_chunk(self.setup.recipe, at),
            waveform=self._stages.wants_waveform(axis),
        )
        return cropped_spans(spans, self.setup.recipe.crop_of(at), at, self.rows)

    @property
    def decodes(self) -> bool:
        return not all(decoder.copies for decoder in self._decoders.values())

    def describe(self, row: int) -> str:
        return self.setup.corpus.describe(int(self.rows.example[row]))

    def batch(self, turn: int, pool: Pool, failures: Failures) -> Batch | None:
        """The batch of this turn without the rows that `failures` takes, or None if that leaves none.

        For any other row that cannot be read, it raises an error with the shard and the key.
        """
        rows = np.arange(self._edges[turn], self._edges[turn + 1])
        try:
            return self._checked_batch(turn, rows, pool, failures)
        except RowError as failure:
            error = failure.error
            raise type(error)(f"{self.describe(failure.row)}: {error}") from error.__cause__

    def _checked_batch(self, turn: int, rows: Ints, pool: Pool, failures: Failures) -> Batch | None:
        try:
            batch = self._batch(self._draft(turn, rows, failures), pool, failures)
        except RowError as failure:
            if isinstance(failure.error, ExampleError):  # It may only seem bad, because its shard was rewritten.
                self._check_files(turn, rows)
            raise
        self._check_files(turn, rows)
        return batch

    def _check_files(self, turn: int, rows: Ints) -> None:
        """Makes sure that no shard was rewritten while these rows were read from it."""
        for file in self.buffer.files(turn):
            try:
                file.check()
            except Error as error:
                raise RowError(self._row_from(file, rows), error) from None

    def _row_from(self, file: File, rows: Ints) -> int:
        """A row that is read from this file, if possible among `rows`."""
        picks = (pick for values in self._values.values() for pick in values.picks)
        places = np.concatenate([pick.places for pick in picks if pick.index.shard.data is file])
        candidates = np.concatenate([rows, np.arange(len(self.rows))])
        return int(candidates[np.isin(self._place[candidates], places)][0])

    def _check_originals(self, values: Values, turn: int, rows: Ints, failures: Failures) -> None:
        try:
            lost = list(values.damaged(self._place[rows], self._ranges[values]))
        except Error as error:
            self._check_files(turn, rows)
            raise RowError(int(rows[0]), error) from None
        for row in rows[lost].tolist():
            failures.add(row, damaged())

    def _draft(self, turn: int, rows: Ints, failures: Failures) -> Draft:
        """With all that has no time axis."""
        job = self.jobs[turn]
        for values in self._originals:
            self._check_originals(values, turn, rows, failures)
        names = [name for name in {**self._values, **self._tags} if name not in self._decoders]
        return Draft(
            job=job,
            rows=rows,
            keys=self._keys.get()[self._edges[turn] : self._edges[turn + 1]].tolist(),
            lens=dict(zip(self._decoders, job.rows.length, strict=True)),
            values={name: self._column(name, rows, failures) for name in names},
        )

    def _column(self, name: str, rows: Ints, failures: Failures) -> list[Any]:
        """A field or tag that has no time axis, row by row."""
        corpus = self.setup.corpus
        places = self._place[rows].tolist()
        column = [None] * len(rows)
        if values := self._values.get(name):
            ranges = self._ranges[values]
            column = _each(lambda place: values.load(place, ranges), places, rows, failures)
        if tags := self._tags.get(name):
            column = [value if tags[at] is None else tags[at] for at, value in zip(places, column, strict=True)]
        entry = corpus.entries.get(name)
        if entry and not entry.takes_as_they_are(column):
            column = _each(entry.value, column, rows, failures)
        if values and corpus.fields[name].timed and takes_parts(self.setup.recipe):
            return segments_of_parts(column, self.rows[rows], self.setup.recipe)
        return column

    def _output(self, name: str, rows: Ints) -> Form:
        spans = self._decoders[name].spans
        if spans.common_output:
            return spans.common_output
        field = self.setup.corpus.sequences[name]
        outputs = spans.outputs(rows)
        if len(outputs) > 1:
            raise mixed_forms(name, field, outputs, self.describe)
        if outputs:
            return next(iter(outputs))
        if spans.used:
            return spans.used[0].output
        usual = self.setup.outputs[name]
        if isinstance(field, Audio) and self._stages.wants_waveform(spans.axis):
            return field.waveform(usual)
        return usual if usual.dtype else field.output(NO_FORM)

    def _batch(self, draft: Draft, pool: Pool, failures: Failures) -> Batch | None:
        outputs = {name: self._output(name, draft.rows) for name in self._decoders}
        for name, decoder in self._decoders.items():
            if self._stages.change_examples or not outputs[name].dtype:
                draft.arrays[name] = decoder.arrays(draft.rows, outputs[name], failures)
        stored = draft.without(failures.errors)
        draft = stored
        if draft and self._stages.change_examples:
            draft = self._stages.run(draft, outputs, self.describe, failures)
        while draft:
            failed = len(failures.errors)
            placed = self._layouts(draft)
            padded = self._fill(draft, placed, outputs, pool, failures)
            if len(failures.errors) == failed:
                return self._finish(draft, stored.without(failures.errors), padded, placed, failures)
            # The sound rows move up, with no second decoding.
            for name, out in padded.items():
                draft.arrays[name] = placed[name].views(time_second(self.setup.corpus.sequences[name], out))
            draft = draft.without(failures.errors)
        return None

    def _layouts(self, draft: Draft) -> dict[str, Layout]:
        lens = dict(draft.lens)
        for name, arrays in draft.arrays.items():  # A transform may have filled the padding too.
            lens[name] = np.array([len(array) for array in arrays])
        return layouts(self.setup.recipe, self.setup.corpus.sequences, list(lens.values()), draft.job)

    def _fill(
        self, draft: Draft, placed: dict[str, Layout], outputs: dict[str, Form], pool: Pool, failures: Failures
    ) -> dict[str, AnyArray]:
        fields = self.setup.corpus.sequences
        forms = dict(outputs)
        for name, arrays in draft.arrays.items():
            dtype, shape = common_form(arrays, repr(name))
            forms[name] = Form(dtype=dtype.str, shape=shape)
        padded = allocate(fields, placed, forms, pool)
        for name, out in padded.items():
            field = fields[name]
            if name in draft.arrays:
                check_pad_value(field.pad_value, out.dtype, repr(name))
                placed[name].write(draft.arrays[name], time_second(field, out), field.pad_value)
            else:
                self._decoders[name].fill(draft.rows, time_second(field, out), placed[name], field.pad_value, failures)
        return padded

    def _finish(
        self, draft: Draft, stored: Draft, padded: dict[str, AnyArray], placed: dict[str, Layout], failures: Failures
    ) -> Batch | None:
        try:
            batch = assemble(self.setup.corpus, self.setup.recipe, draft, stored, padded, placed)
            if self.setup.provenance:
                batch["pieces"] = provenance(draft.job, placed)
            return self._stages.finish(batch, draft.job)
        except ExampleError as error:  # From a user's collate or batch transform, which no one row can be blamed for.
            for row in draft.rows.tolist():
                failures.add(row, error)
            return None
