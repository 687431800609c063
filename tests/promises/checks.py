"""Holds steps and batches against the oracles."""

from collections import Counter
from itertools import accumulate, pairwise

import numpy as np

from tests.promises import oracles
from tests.promises.oracles import Crops, Side


def check_step(case, step):
    """The limits hold, the shapes follow from the lengths, and the rows belong together."""
    assert step.rows
    assert not step.repeated or len(step.rows) == 1
    if "group_by" in case.options:
        assert len({case.examples[row.key].speaker for row in step.rows}) == 1
    if case.packed:
        _check_packed_limits(case, step)
        return
    for name, side in case.sides(step.rows).items():
        assert step.shapes[name][:2] == (side.rows, side.width)
    assert case.fits(step.rows) or (case.options.get("oversize") == "alone" and len(step.rows) == 1)
    multiple = case.options.get("row_multiple", 1)
    assert len(step.rows) < multiple or len(step.rows) % multiple == 0
    leads = [row.lens[0] for row in step.rows]
    if order := case.options.get("sort_in_batch"):
        assert leads == sorted(leads, reverse=order == "descending")
    for rule in case.rules:
        if isinstance(rule, oracles.Buckets):
            assert len({rule.rows_for(case.shapes["x"].width(lead)) for lead in leads}) == 1


def _check_packed_limits(case, step):
    flat = case.packed.row_frames is None
    sides = {}
    for at, name in enumerate(case.shapes):
        rows, width = (1, *step.shapes[name])[:2] if flat else step.shapes[name][:2]
        sides[name] = Side(rows, width, sum(row.lens[at] for row in step.rows), case.elements(name))
        assert sides[name].frames <= rows * width
    assert flat or sides["x"].width <= case.packed.row_frames
    for rule in case.rules:
        if flat and isinstance(rule, oracles.MaxCuts):
            assert len(step.rows) <= rule.rows
        else:
            assert rule.allows(sides)


def check_step_counts(case, ranks, done=0):
    """`done` is the number of steps before a resume."""
    counts = [len(steps) for steps in ranks]
    if case.options.get("tail") == "uneven":
        assert max(counts) - min(counts) <= 1
    else:
        assert set(counts) == {counts[0]}
        assert (done + counts[0]) % case.options.get("step_multiple", 1) == 0


def is_split(case):
    return bool(case.packed and case.packed.split)


def contents(case, rows):
    """What these rows hold, in a form that can be compared however they were batched."""
    return oracles.lead_frames(rows) if is_split(case) else Counter(rows)


def as_stored(case, row):
    """The row of `case.rows` that this one was drawn from. Fails unless it is a crop or speed that may be drawn."""
    example = case.examples[row.key]
    cropped = isinstance(case.cutting, Crops)
    if cropped:
        assert 0 <= row.start <= max(example.length("x") - case.cutting.size, 0)
        assert row.start % case.unit == 0
    context = 0 if cropped or not case.cutting else case.cutting.left
    plain = case.row(example, row.start + context)
    assert row.lens[0] in {oracles.at_speed(plain.lens[0], factor) for factor in case.speeds or [1]}
    assert row.lens[1:] == plain.lens[1:]
    return case.row(example, 0) if cropped else plain


def _frames(array, span):
    """Zeros stand for what lies outside the example."""
    out = np.zeros((len(span), *array.shape[1:]), array.dtype)
    places = np.arange(span.start, span.stop)
    inside = (places >= 0) & (places < len(array))
    out[inside] = array[places[inside]]
    return out


def _spans(case, rows, name):
    if is_split(case):
        return [range(row.start, row.start + row.lens[0]) for row in rows]
    context = getattr(case.cutting, "left", 0)
    return [case.span(case.examples[row.key], name, row.start + context) for row in rows]


def _packed_places(case, batch, rows, name):
    """Each piece's row and offset. Which pieces share a row is the packer's choice."""
    lens = batch[f"{name}_lens"].tolist()
    lines = batch["rows"].tolist() if case.packed.row_frames else [0] * len(rows)
    assert lines[0] == 0
    assert all(after - before in (0, 1) for before, after in pairwise(lines))
    extents = [max(row.lens) for row in rows] if case.packed.aligned else lens
    offsets = oracles.packed_offsets(extents, lines, case.packed.gap)
    assert batch[f"{name}_offsets"].tolist() == offsets
    assert batch[f"{name}_cu_seqlens"].tolist() == [0, *accumulate(lens)]
    assert batch["cu_seqlens"].equal(batch["x_cu_seqlens"])
    return lines, offsets


def _check_sequence(case, batch, rows, name):
    shape = case.shapes[name]
    spans = _spans(case, rows, name)
    lens = [len(span) for span in spans]
    assert batch[f"{name}_lens"].tolist() == lens
    assert batch[f"{name}_lens"].numpy().dtype == np.int64
    if case.packed:
        lines, offsets = _packed_places(case, batch, rows, name)
        width = shape.width(max(offset + length for offset, length in zip(offsets, lens)))
    else:
        lines = list(range(len(rows)))
        width = shape.width(max(lens))
        offsets = [oracles.padding_before(length, width, shape.pad_side) for length in lens]
    arrays = [case.examples[row.key].arrays[name] for row in rows]
    wanted = np.full((lines[-1] + 1, width, *arrays[0].shape[1:]), shape.pad_value, shape.dtype or arrays[0].dtype)
    for array, span, line, offset in zip(arrays, spans, lines, offsets, strict=True):
        wanted[line, offset : offset + len(span)] = _frames(array, span)
    if case.packed and not case.packed.row_frames:
        wanted = wanted[0]
    got = batch[name].numpy()
    assert got.dtype == wanted.dtype
    assert np.array_equal(got, wanted), f"{name} of {rows}"
    if "pieces" in batch:
        assert {what: column.tolist() for what, column in batch["pieces"][name].items()} == {
            "start": [span.start for span in spans],
            "stop": [span.stop for span in spans],
            "row": lines,
            "offset": offsets,
        }


def check_batch(case, batch):
    """Every number of the batch is the one that was written, or padding. A change of speed hides the lead's."""
    step = case.step_of(batch)
    check_step(case, step)
    examples = [case.examples[key] for key in batch["keys"]]
    assert batch["text"] == [example.text for example in examples]
    assert batch["n"].tolist() == [example.number for example in examples]
    for name in case.shapes:
        if name != "x" or not case.speeds:
            _check_sequence(case, batch, step.rows, name)
    return step
