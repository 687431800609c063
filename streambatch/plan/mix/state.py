"""The stored form of a position in a mix.

It has each member's place, and the stopped passes whose rows still wait. The last of those may be the present one.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from streambatch.errors import fraction, whole
from streambatch.plan.identity import Saved, match
from streambatch.plan.limits import save_limit
from streambatch.plan.mix.position import Member, MixPosition, Progress, Stage, Strand, Waiting, active, in_order
from streambatch.plan.mix.stages import Stages
from streambatch.plan.position import (
    load_place,
    load_stop,
    reading_state,
    refuse_long_history,
    save_settings,
    saved_limit,
)
from streambatch.plan.recipe import Budget
from streambatch.plan.series import Grain
from streambatch.plan.table import Held

log = logging.getLogger("streambatch")

_MOST_CREDIT = 1e15
_MOST_COUNT = 2**40
_MOST_OPEN_ROWS = 2**25


class _SavedMember(NamedTuple):
    source: int
    seed: int
    weight: float
    credit: float
    lap: int
    strands: Sequence[Sequence[Any]]
    waiting: Sequence[Sequence[int]]  # Pairs of a pass in the history and a number of rows.
    held: Sequence[Sequence[int]]

    @staticmethod
    def of(saved: Sequence[Any]) -> "_SavedMember":
        source, seed, weight, credit, lap, strands, waiting, *held = saved
        return _SavedMember(source, seed, weight, credit, lap, strands, waiting, held)


def as_bytes(state: Mapping[str, Any]) -> bytes:
    return json.dumps(state).encode()


def from_bytes(data: bytes) -> dict[str, Any]:
    return dict(json.loads(data))


def saved_limits(stages: Stages, members: Sequence[Member], budget: Budget) -> list[object]:
    saved: list[object] = list(map(save_limit, budget.limits))
    if all(saved):
        return saved
    sample = stages.blend(members, budget).sample
    return [saved_limit(limit, stages.stock.recipe.axes, sample) for limit in budget.limits]


class _Saver:
    def __init__(self, position: MixPosition, stages: Stages) -> None:
        self._stages = stages
        self._settings: list[object] = []
        roots = [waiting.progress for member in position.members for waiting in member.waiting]
        self._numbers = {progress: at for at, progress in enumerate(in_order(roots))}

    def _held(self, source: int, held: Held) -> list[list[int]]:
        return [] if held == self._stages.stock.tables[source].all_shards else list(map(list, held))

    def _member(self, member: Member) -> list[Any]:
        strands = [[own.offset, *own.grain, *self._held(member.source, own.held)] for own in member.strands]
        waiting = [[self._numbers[own.progress], own.rows] for own in member.waiting]
        held = self._held(member.source, member.held)
        return [member.source, member.seed, member.weight, member.credit, member.lap, strands, waiting, *held]

    def _progress(self, progress: Progress) -> list[int]:
        stage = progress.stage
        at = save_settings(self._settings, stage.budget, saved_limits(self._stages, stage.members, stage.budget))
        return [stage.number, stage.most_steps, at, stage.budget.world_size, progress.workers, progress.steps]

    def saved(self, position: MixPosition) -> dict[str, Any]:
        history = [[self._progress(own), list(map(self._member, own.stage.members))] for own in self._numbers]
        mix = {
            "length": [position.end_step, position.whole_steps],
            "skipped": position.skipped,
            "members": list(map(self._member, position.members)),
        }
        if progress := position.progress:
            # Without all of its sources a pass cannot be replayed, and then these say where the others go on.
            present = self._stages.pass_of(progress.stage)
            rows = present.open_rows(progress.workers, progress.steps)
            mix["open"] = [self._progress(progress), list(present.sizing.grain), list(map(list, rows))]
        return {"settings": self._settings, "history": history, "mix": mix}


def save(position: MixPosition, stages: Stages) -> dict[str, Any]:
    return _Saver(position, stages).saved(position)


def _count(what: str, value: object, least: int = 0, most: int = _MOST_COUNT) -> int:
    count = whole(what, value, least)
    if count > most:
        raise ValueError(f"{what} is {count}")
    return count


def _grain(rows: object, piece: object) -> Grain:
    return Grain(_count("grain", rows, 1, 2**31 - 1), _count("piece", piece))


def _saved_members(saved: Sequence[Sequence[Any]]) -> list[_SavedMember]:
    members = list(map(_SavedMember.of, saved))
    sources = [_count("a source", member.source) for member in members]
    if len(set(sources)) < len(sources):
        raise ValueError("a source comes twice")
    return members


class _Loader:
    def __init__(self, state: Mapping[str, Any], stages: Stages, budget: Budget) -> None:
        self._state = state
        self._stages = stages
        self._budget = budget
        self._matches = match(list(map(Saved.parse, state["sources"])), stages.stock.sources)
        self._history: list[Progress | None] = []  # None for a pass that had a source which is gone.
        self.skipped = 0
        refuse_long_history(state["history"])
        for saved, members in state["history"]:
            self._history.append(self._progress(saved, _saved_members(members)))

    def _member(self, saved: _SavedMember) -> Member:
        """One whose source is still there."""
        found = self._matches[saved.source]
        assert found
        if not abs(saved.credit) < _MOST_CREDIT:
            raise ValueError(f"a credit is {saved.credit}")
        stopped = [(self._history[_count("a pass", at)], _count("waiting", rows, 1)) for at, rows in saved.waiting]
        return Member(
            source=found.source,
            held=found.held(saved.held),
            seed=whole("seed", saved.seed, 0),
            weight=fraction("weight", saved.weight),
            credit=saved.credit,
            lap=_count("lap", saved.lap),
            strands=tuple(
                Strand(found.held(own), _grain(rows, piece), _count("offset", offset))
                for offset, rows, piece, *own in saved.strands
            ),
            waiting=tuple(Waiting(progress, rows) for progress, rows in stopped if progress),
        )

    def _is_whole(self, saved: _SavedMember) -> bool:
        """Whether a member's rows can all be had again."""
        return self._matches[saved.source] is not None and all(self._history[at] for at, _ in saved.waiting)

    def _progress(self, saved: Sequence[Any], saved_members: Sequence[_SavedMember]) -> Progress | None:
        if not all(map(self._is_whole, saved_members)):
            return None
        members = tuple(map(self._member, saved_members))
        if not members or members != active(members):
            raise ValueError("a pass has members with no weight")
        own_limits = list(zip(saved_limits(self._stages, members, self._budget), self._budget.limits, strict=True))
        number, most_steps, *saved_stop = saved
        stop = load_stop(self._state, saved_stop, own_limits)
        stage = Stage(_count("pass", number), members, stop.budget, _count("steps", most_steps, 1))
        return Progress(stage, stop.workers, stop.steps)

    def _past_open_windows(self, saved: _SavedMember, grain: Grain, open_rows: Sequence[int]) -> Member:
        """A member of a pass that cannot be replayed."""
        member = self._member(saved)
        taken, waiting = (_count("rows", rows, 0, _MOST_OPEN_ROWS) for rows in open_rows)
        self.skipped += waiting
        kept = []
        for at, rows in saved.waiting:
            left = max(rows - taken, 0)
            taken = max(taken - rows, 0)
            if left and (progress := self._history[at]):
                kept.append(Waiting(progress, left))
            else:
                self.skipped += left
        moved = self._stages.feeds.after(replace(member, waiting=()), taken, self._budget, grain)
        return replace(moved, waiting=tuple(kept), credit=0)

    def position(self) -> MixPosition:
        mix = self._state["mix"]
        epoch, step, number = load_place(self._state)
        saved_members = _saved_members(mix["members"])
        progress = None
        open_rows = {}
        grain = Grain(1)
        if "open" in mix:
            saved_pass, saved_grain, saved_rows = mix["open"]
            in_pass = [saved for saved in saved_members if saved.weight]
            progress = self._progress(saved_pass, in_pass)
            if progress is None:
                number += 1
                grain = _grain(*saved_grain)
                open_rows = {saved.source: rows for saved, rows in zip(in_pass, saved_rows, strict=True)}
        members = []
        for saved in saved_members:
            if self._matches[saved.source] is None:
                continue
            if open_rows or not self._is_whole(saved):
                members.append(self._past_open_windows(saved, grain, open_rows.get(saved.source, (0, 0))))
            else:
                members.append(self._member(saved))
        end_step, whole_steps = mix["length"]
        return MixPosition(
            epoch,
            step,
            number,
            members=tuple(members),
            end_step=_count("length", end_step),
            whole_steps=_count("length", whole_steps, 1),
            progress=progress,
            skipped=_count("skipped", mix["skipped"]) + self.skipped,
        )


def load(state: Mapping[str, Any], stages: Stages, budget: Budget) -> MixPosition:
    with reading_state():
        loader = _Loader(state, stages, budget)
        position = loader.position()
    if loader.skipped:
        log.warning(
            "A source of this state is gone, so %d row(s) of the others that were waiting beside its own are skipped. "
            "A weight of 0 would keep them.",
            loader.skipped,
        )
    return position
