"""Holds steps and batches against the oracles."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

import streambatch as sb
from tests.promises import oracles
from tests.promises.oracles import Crops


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
    sides = case.sides(step.rows)
    for name, side in sides.items():
        if name in case.packed_names:
            rows, width = (1, *step.shapes[name])[:2] if flat else step.shapes[name][:2]
            sides[name] = replace(side, rows=rows, width=width)
            assert side.frames <= rows * width
        else:
            assert step.shapes[name][:2] == (side.rows, side.width)
    first = sides[case.packed_names[0]]
    assert flat or first.width <= case.packed.row_frames
    by_lines = {name: replace(side, rows=first.rows) for name, side in sides.items()}
    for rule in case.rules:
        if flat and isinstance(rule, oracles.MaxCuts):
            assert len(step.rows) <= rule.rows
        elif isinstance(rule, oracles.MaxCuts | oracles.Folded | oracles.Buckets | oracles.Attention):
            assert rule.allows(by_lines)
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


def _is_crop_at(case, row, factor):
    crop = case.cutting
    low, left = case.room_of(case.examples[row.key], row.start)
    is_inside = all(left[name] * hop >= crop.needed(factor) for name, hop in case.hops.items())
    length = crop.size if crop.fills else min(oracles.at_speed(left["x"], factor), crop.size)
    return (is_inside or row.start == low) and row.start % case.unit == 0 and row.lens[0] == length


def as_stored(case, row):
    """The row of `case.rows` that this one was drawn from. Fails unless it is a crop or speed that may be drawn."""
    example = case.examples[row.key]
    factors = case.speeds or [1]
    plain = case.row(example, row.start + getattr(case.cutting, "left", 0))
    assert row.lens[1:] == plain.lens[1:]
    if isinstance(case.cutting, Crops):
        assert any(_is_crop_at(case, row, factor) for factor in factors)
        return case.row(example, case.starts(example)[0])
    assert row.lens[0] in {oracles.at_speed(plain.lens[0], factor) for factor in factors}
    return plain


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


def _packed_room(case, row, name):
    """From the start of a piece to that of the next. The gap is that of the first packed field."""
    names = case.packed_names
    lens = {own: length for own, length in zip(case.shapes, row.lens, strict=True) if own in names}
    gap = case.packed.gap
    if case.packed.aligned:
        return max(lens.values()) + gap
    if name == "z" or not {"x", "y"} <= lens.keys():
        return lens[name] + (gap if name == names[0] else 0)
    hop = case.kind.hop
    lead_gap = {"x": oracles.round_up(gap, hop), "y": gap * hop, "z": 0}[names[0]]
    lead = max(oracles.round_up(lens["x"], hop), lens["y"] * hop) + lead_gap
    return lead // case.hop(name)


def _packed_places(case, batch, rows, name):
    """Each piece's row and offset. Which pieces share a row is the packer's choice."""
    lens = batch[f"{name}_lens"].tolist()
    lines = batch["rows"].tolist() if case.packed.row_frames else [0] * len(rows)
    assert lines[0] == 0
    assert all(after - before in (0, 1) for before, after in pairwise(lines))
    offsets = oracles.packed_offsets([_packed_room(case, row, name) for row in rows], lines)
    assert batch[f"{name}_offsets"].tolist() == offsets
    assert batch[f"{name}_cu_seqlens"].tolist() == [0, *accumulate(lens)]
    assert batch["cu_seqlens"].equal(batch[f"{case.packed_names[0]}_cu_seqlens"])
    return lines, offsets


def _check_attention(batch, name, lines, offsets, width):
    lens = batch[f"{name}_lens"].tolist()
    owners = np.full((lines[-1] + 1, width), -1)
    for piece, (line, offset, length) in enumerate(zip(lines, offsets, lens, strict=True)):
        owners[line, offset : offset + length] = piece
    assert batch[f"{name}_seq_idx"].reshape(owners.shape).tolist() == owners.tolist()
    assert batch[f"{name}_position_ids"].reshape(owners.shape).tolist() == list(map(oracles.positions, owners.tolist()))
    assert batch[f"{name}_max_seqlen"] == max(lens)


def _check_sequence(case, batch, rows, name):
    shape = case.shapes[name]
    spans = _spans(case, rows, name)
    lens = [case.length(name, span) for span in spans]
    assert batch[f"{name}_lens"].tolist() == lens
    assert batch[f"{name}_lens"].numpy().dtype == np.int64
    if name in case.packed_names:
        lines, offsets = _packed_places(case, batch, rows, name)
        width = shape.width(max(offset + length for offset, length in zip(offsets, lens)))
        if case.packed.position_ids:
            _check_attention(batch, name, lines, offsets, width)
    else:
        lines = list(range(len(rows)))
        width = shape.width(max(lens))
        offsets = [oracles.padding_before(length, width, shape.pad_side) for length in lens]
    arrays = [case.examples[row.key].arrays[name] for row in rows]
    wanted = np.full((lines[-1] + 1, width, *arrays[0].shape[1:]), shape.pad_value, shape.dtype or arrays[0].dtype)
    for array, span, line, offset, length in zip(arrays, spans, lines, offsets, lens, strict=True):
        frames = _frames(array, span)
        if length > len(span) and case.cutting.short == "wrap":
            frames = frames[np.arange(length) % len(span)]
        wanted[line, offset : offset + len(frames)] = frames
    if name in case.packed_names and not case.packed.row_frames:
        wanted = wanted[0]
    got = batch[name].numpy()
    assert got.dtype == wanted.dtype
    assert np.array_equal(got, wanted), f"{name} of {rows}"
    if case.packed:
        pieces = [wanted.reshape(lines[-1] + 1, width, *arrays[0].shape[1:])[line] for line in lines]
        for piece, row, offset, length in zip(sb.unpack(batch, name), pieces, offsets, lens, strict=True):
            assert np.array_equal(piece.numpy(), row[offset : offset + length])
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
