"""Makes the passes of a mix, and replays those that were stopped."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from streambatch.plan.mix.feed import Feeds
from streambatch.plan.mix.mixer import Blend, Mixer
from streambatch.plan.mix.passes import MixPass
from streambatch.plan.mix.position import Member, Progress, Stage, Waiting, active, in_order
from streambatch.plan.position import damaged_state
from streambatch.plan.recipe import Budget
from streambatch.plan.rows import Rows
from streambatch.plan.stock import Stock

_KEPT = 3  # Of mixers and of passes.


class _Made(NamedTuple):
    blend: list[object]
    mixer: Mixer


def blend_key(members: Sequence[Member]) -> list[object]:
    """All of those with a weight, but their places."""
    return [(member.source, member.held, member.seed, member.weight) for member in active(members)]


def with_members(members: Sequence[Member], changed: Sequence[Member]) -> tuple[Member, ...]:
    by_source = {member.source: member for member in changed}
    return tuple(by_source.get(member.source, member) for member in members)


class Stages:
    def __init__(self, stock: Stock) -> None:
        self.stock = stock
        self.feeds = Feeds(stock, self._waiting_rows)
        self._mixers: list[_Made] = []
        self._passes: list[MixPass] = []

    def __getstate__(self) -> dict[str, Any]:
        """A worker plans its own passes."""
        return {**vars(self), "_passes": []}

    def blend(self, members: Sequence[Member], budget: Budget) -> Blend:
        return Blend(self.stock, self.feeds, active(members), budget)

    def mixer(self, members: Sequence[Member], budget: Budget) -> Mixer:
        blend = blend_key(members)
        for made in self._mixers:
            if made.blend == blend and made.mixer.budget == budget:
                return made.mixer
        mixer = Mixer(self.stock, self.feeds, active(members), budget)
        self._mixers = [_Made(blend, mixer), *self._mixers][:_KEPT]
        return mixer

    def pass_of(self, stage: Stage) -> MixPass:
        for made in self._passes:
            if made.stage is stage or made.stage == stage:
                return made
        made = MixPass(self.mixer(stage.members, stage.budget), stage)
        self._passes = [made, *self._passes][:_KEPT]
        return made

    def unserved(self, progress: Progress) -> dict[int, Rows]:
        """By source. Each stopped pass is replayed once, the earliest first."""
        if progress.unserved is None:
            for own in in_order([progress]):
                if own.unserved is None:
                    own.unserved = self.pass_of(own.stage).unserved(own.workers, own.steps)
        assert progress.unserved is not None
        return progress.unserved

    def _waiting_rows(self, waiting: Waiting, source: int) -> Rows:
        rows = self.unserved(waiting.progress).get(source)
        if rows is None or len(rows) < waiting.rows:
            raise damaged_state("more rows wait than were left")
        return rows

    def after_stop(self, progress: Progress) -> list[Member]:
        """What a pass had not served goes to the front of its sources."""
        unserved = self.unserved(progress)
        members = []
        for member in self.pass_of(progress.stage).members_after:
            if rows := unserved.get(member.source):
                member = replace(member, waiting=(Waiting(progress, len(rows)), *member.waiting))
            members.append(replace(member, credit=0))
        return members
