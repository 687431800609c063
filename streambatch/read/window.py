"""Fetches, decodes and fills one reader's batches from one window of the plan."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray, Ints
from streambatch.augment.clips import RowClips
from streambatch.corpus.catalog import spelt
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.values import Values
from streambatch.errors import Error, ExampleError
from streambatch.fields.audio import Audio
from streambatch.fields.base import mixed_forms
from streambatch.fields.binding import PROVENANCE
from streambatch.fields.derived import Derived
from streambatch.formats.refs import NO_FORM, Form
from streambatch.plan.integers import edges_of
from streambatch.plan.jobs import Job
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Rows
from streambatch.read.added import add_sequences
from streambatch.read.assembly import allocate, assemble, layouts, provenance, time_second
from streambatch.read.batch import Batch
from streambatch.read.copying import fastest_decoder
from streambatch.read.draft import Draft
from streambatch.read.failures import Failures, RowError
from streambatch.read.pad import Layout, check_pad_value, common_form
from streambatch.read.party import Party
from streambatch.read.segments import segments_of_parts
from streambatch.read.setup import Setup
from streambatch.read.slots import Pool
from streambatch.read.spans import Spans, cropped_spans, spans_of
from streambatch.read.stages import Stages
from streambatch.read.wishes import granted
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
    return corpus.key_column(examples)[place]


def _parties(corpus: Corpus, rows: Rows) -> list[Party]:
    """The rows' own examples, and then their partners."""
    names: dict[object, list[str]] = {partner: [] for partner in (None, *corpus.partners)}
    for name, field in corpus.fields.items():
        if not isinstance(field, Derived):
            names[field.partner].append(name)
    parties = [Party(corpus, rows.example, names.pop(None), is_own=True)]
    for own, examples in zip(names.values(), rows.partner, strict=True):
        parties.append(Party(corpus.home(own[0]), examples, own))
    return parties


def _longest_chunk(recipe: Recipe, axis: int) -> int:
    """0 unless the axis is cut on a grid."""
    grid = recipe.grid
    if grid is None or grid.crops or axis not in grid.chunked:
        return 0
    return int((grid.size + grid.left + grid.right)[grid.chunked.index(axis), 0])


class Window:
    """One reader's jobs from one window of the plan, ready to be made into batches.

    Its rows are numbered through its jobs, and a job's number is its turn.
    """

    def __init__(self, setup: Setup, jobs: Sequence[Job]) -> None:
        corpus = setup.corpus
        self.setup = setup
        self.jobs = jobs
        self.rows = Rows.join([job.rows for job in jobs])
        self._edges = edges_of(np.array([len(job) for job in jobs])).tolist()
        self._stages = Stages(setup)
        turn = np.repeat(np.arange(len(jobs)), np.diff(self._edges))
        parties = _parties(corpus, self.rows)
        own = parties[0]
        self._parties = {name: party for party in parties for name in party.values}
        # Made with the first batch, when other threads are already fetching.
        self._keys = Lazy(partial(_keys_of_rows, corpus, own.examples, own.place))
        self._tags = corpus.tags(own.examples)
        self._place = own.place
        self._values = {name: self._parties[name].values[name] for name in corpus.fields if name in self._parties}
        wished = granted(self._stages.wishes(self.rows, jobs), turn)

        # Each field says which bytes it needs at which turn, so that the buffer can fetch neighbours together.
        axes = setup.recipe.axes
        spans = {axis.name: self._spans(at, turn) for at, axis in enumerate(axes) if axis.name in self._values}
        kinds = {name: fastest_decoder(spans[name]) for name in spans}
        self._originals = {values: party for party in parties for values in party.originals}
        needs = {values: values.needs(party.place, turn) for values, party in self._originals.items()}
        for name, values in self._values.items():
            place = self._parties[name].place
            needs[values] = kinds[name].needs(spans[name]) if name in spans else values.needs(place, turn)

        self.buffer = Buffer(itertools.chain(*needs.values(), *(clips.needs for clips in wished)))
        self._ranges = {values: self.buffer.ranges(needs[values]) for values in needs}
        self._decoders = {
            name: kinds[name](spans[name], self.buffer, self._ranges[self._values[name]]) for name in spans
        }
        self._clip_readers = {clips.donor: clips.readers(self.buffer) for clips in wished}
        loads_values = any(values.has_payload for name, values in self._values.items() if name not in spans)
        self.heavy = loads_values or any(decoder.heavy for decoder in self._decoders.values())

    def _spans(self, at: int, turn: Ints) -> Spans:
        axis = self.setup.recipe.axes[at]
        spans = spans_of(
            self._values[axis.name],
            axis,
            self._parties[axis.name].place,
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
        picks = (pick for name, values in self._values.items() for pick in values.picks if self._parties[name].is_own)
        places = [pick.places for pick in picks if pick.index.shard.data is file]
        if not places:  # Only partners or clips lie in it, and the error names it.
            return int(rows[0])
        candidates = np.concatenate([rows, np.arange(len(self.rows))])
        return int(candidates[np.isin(self._place[candidates], np.concatenate(places))][0])

    def _check_originals(self, values: Values, turn: int, rows: Ints, failures: Failures) -> None:
        party = self._originals[values]
        try:
            lost = list(values.damaged(party.place[rows], self._ranges[values]))
        except Error as error:
            self._check_files(turn, rows)
            raise RowError(int(rows[0]), error) from None
        for row in rows[lost].tolist():
            party.blaming(failures).add(row, damaged())

    def _draft(self, turn: int, rows: Ints, failures: Failures) -> Draft:
        """With all that has no time axis."""
        job = self.jobs[turn]
        for values in self._originals:
            self._check_originals(values, turn, rows, failures)
        names = [name for name in {**self._values, **self._tags} if name not in self._decoders]
        return Draft(
            job=job,
            rows=rows,
            keys=spelt(self._keys.get()[self._edges[turn] : self._edges[turn + 1]]),
            lens=dict(zip(self.setup.corpus.sequences, job.rows.length, strict=True)),
            values={name: self._column(name, rows, failures) for name in names},
        )

    def _column(self, name: str, rows: Ints, failures: Failures) -> list[Any]:
        """A field or tag that has no time axis, row by row."""
        corpus = self.setup.corpus
        column = [None] * len(rows)
        if values := self._values.get(name):
            ranges = self._ranges[values]
            party = self._parties[name]
            failures = party.blaming(failures)
            column = _each(lambda place: values.load(place, ranges), party.place[rows].tolist(), rows, failures)
        if tags := self._tags.get(name):
            places = self._place[rows].tolist()
            column = [value if tags[at] is None else tags[at] for at, value in zip(places, column, strict=True)]
        entry = corpus.entries.get(name)
        if entry and not entry.takes_as_they_are(column):
            column = _each(entry.value, column, rows, failures)
        recipe = self.setup.recipe
        if values and corpus.fields[name].timed and (recipe.grids or recipe.splits_rows):
            return segments_of_parts(column, self.rows[rows], recipe, self.setup.clocks[name])
        return column

    def _output(self, name: str, rows: Ints) -> Form:
        if name not in self._decoders:
            return self.setup.outputs[name]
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
        outputs = {name: self._output(name, draft.rows) for name in draft.lens}
        carried = {axis.name for axis in self._stages.carried}
        for name, decoder in self._decoders.items():
            if name in carried or not (outputs[name].dtype or decoder.spans.axis.hidden):
                draft.arrays[name] = decoder.arrays(draft.rows, outputs[name], self._parties[name].blaming(failures))
        stored = draft.without(failures.errors)
        draft = stored
        if draft and self._stages.change_examples:
            draft = self._stages.run(draft, outputs, self._clips, failures)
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

    def _clips(self, row: int) -> RowClips:
        return {donor: clips for donor, of_row in self._clip_readers.items() if (clips := of_row(row))}

    def _layouts(self, draft: Draft) -> dict[str, Layout]:
        """A transform may have filled the padding or the gaps too, and what does not fit those is cut off."""
        recipe = self.setup.recipe
        lens = dict(draft.lens)
        for name in itertools.filterfalse(recipe.packs, draft.arrays):
            lens[name] = np.array([len(array) for array in draft.arrays[name]])
        placed = layouts(recipe, self.setup.corpus.sequences, list(lens.values()), draft.job)
        for name in filter(recipe.packs, draft.arrays):
            pairs = zip(draft.arrays[name], placed[name].room.tolist(), strict=True)
            draft.arrays[name] = [array[:room] for array, room in pairs]
        return placed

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
                blaming = self._parties[name].blaming(failures)
                self._decoders[name].fill(draft.rows, time_second(field, out), placed[name], field.pad_value, blaming)
        return padded

    def _finish(
        self, draft: Draft, stored: Draft, padded: dict[str, AnyArray], placed: dict[str, Layout], failures: Failures
    ) -> Batch | None:
        try:
            batch = assemble(self.setup.corpus, self.setup.recipe, draft, stored, padded, placed)
            add_sequences(batch, self.setup, draft, placed)
            if self.setup.provenance:
                batch[PROVENANCE] = provenance(draft.job, placed)
            return self._stages.finish(batch, draft.job)
        except ExampleError as error:  # From a user's collate or batch transform, which no one row can be blamed for.
            for row in draft.rows.tolist():
                failures.add(row, error)
            return None
