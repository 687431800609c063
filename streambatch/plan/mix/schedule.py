"""The epochs of a mix. Each is a number of steps, and goes on where the one before ended."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.epochs import Epochs
from streambatch.plan.integers import ceil_div, seed_of
from streambatch.plan.length import all_left_out
from streambatch.plan.mix import state as stored
from streambatch.plan.mix.feed import Laps
from streambatch.plan.mix.mixer import sizes_of
from streambatch.plan.mix.passes import Ahead, MixPass
from streambatch.plan.mix.position import Member, MixPosition, Progress, Stage, active
from streambatch.plan.mix.stages import Stages, blend_key, with_members
from streambatch.plan.mix.weights import WeightTree
from streambatch.plan.passes import steps_for
from streambatch.plan.position import Position, check_state, damaged_state
from streambatch.plan.recipe import Budget
from streambatch.plan.rows import Rows
from streambatch.plan.sampler import longest_rows
from streambatch.plan.stock import Stock

_PROBED_WINDOWS = 2
_REMEMBERED_ROWS = 500_000  # Where a mix stands is kept on disk after about so many, for jobs that have no state.


class _Walk(NamedTuple):
    """A position that was worked out from an earlier one, so that the next need not start there again."""

    start: MixPosition
    workers: int
    steps: int
    reached: MixPosition


class MixSchedule(Epochs[MixPosition]):
    def __init__(self, stock: Stock, tree: WeightTree, budget: Budget, epoch_steps: int | None = None) -> None:
        super().__init__(stock, budget, epoch_steps)
        self._tree = tree
        self._stages = Stages(stock)
        self._fresh = self._fresh_members()
        self._sizes, _ = sizes_of(self._sources)
        self._weights: dict[int, list[float]] = {}
        self._walks: list[_Walk] = []
        self._starts: dict[int, MixPosition] = {}  # The latest of a job that was never resumed.
        members = self._weighted(self._fresh, 0)
        mixer = self._stages.mixer(members, budget)
        if budget.oversize == "error":  # Fail now, and not hours into a job.
            served = (self._sources[source] for source in tree.sources)
            mixer.batcher.refuse_oversize(
                rows for own in served for rows in longest_rows(own.series, budget, stock.name)
            )
        natural_steps = self._natural_steps(members)
        self.length = self.epoch_steps or natural_steps

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_walks": []}

    def _fresh_members(self) -> tuple[Member, ...]:
        """A source's order depends on what it holds, and not on its place among the others."""
        members = []
        uses = Counter[int]()
        for source, identity in enumerate(self.stock.sources):
            uses[identity.saved.total] += 1
            seed = seed_of(self.stock.recipe.seed, identity.saved.total, uses[identity.saved.total]) >> 32
            members.append(Member(source=source, held=identity.table.all_shards, seed=seed))
        return tuple(members)

    @cached_property
    def _sources(self) -> list[Laps]:
        return [self._stages.feeds.laps(member, member.held, self.budget) for member in self._fresh]

    def _weighted(self, members: tuple[Member, ...], epoch: int) -> tuple[Member, ...]:
        """With the weights of an epoch, and with the sources and shards that they lack."""
        epoch = epoch if self._tree.is_scheduled else 0
        if epoch not in self._weights:
            self._weights = {epoch: self._tree.weights(epoch, self._sizes)}
        weights = self._weights[epoch]
        known = {member.source for member in members}
        members += tuple(member for member in self._fresh if member.source not in known)
        members = tuple(
            own if own.weight == weights[own.source] else replace(own, weight=weights[own.source]) for own in members
        )
        if all(member.held == self._fresh[member.source].held for member in members):
            return members
        whole = [replace(member, held=self._fresh[member.source].held) for member in members]
        grain = self._stages.mixer(whole, self.budget).sizing.grain
        return tuple(self._stages.feeds.grown(member, grain) for member in members)

    def _natural_steps(self, members: tuple[Member, ...]) -> int:
        """Those that hold as much as all sources together, going by the first rows."""
        mixer = self._stages.mixer(members, self.budget)
        ahead = Ahead(mixer, active(members), seed=0)
        rows = max(round(mixer.blend.rows_like([self._sources[source] for source in self._tree.sources])), 1)
        probed = min(rows, math.ceil(_PROBED_WINDOWS * mixer.sizing.window_rows))
        while not (batches := ahead.tally(ahead.even_edges(probed)).total):
            if probed >= mixer.telling_rows:
                raise all_left_out()
            probed *= 2
        steps = steps_for(ceil_div(batches * rows, probed), replace(self.budget, tail="split"))
        return steps // self.budget.world_size

    def _is_unchanged(self, position: MixPosition, members: tuple[Member, ...], workers: int) -> bool:
        progress = position.progress
        if progress is None:
            return True
        is_dealt_alike = progress.stage.budget == self.budget and progress.workers == self._dealt_to(workers)
        return is_dealt_alike and blend_key(members) == blend_key(progress.stage.members)

    def continues(self, position: MixPosition, workers: int) -> bool:
        return self._is_unchanged(position, self._weighted(position.members, position.epoch), workers)

    def _settled(self, position: MixPosition, workers: int) -> MixPosition:
        """Under this run's settings. Where they differ, what a pass has left goes back to its sources."""
        members = self._weighted(position.members, position.epoch)
        if position.progress and not self._is_unchanged(position, members, workers):
            members = with_members(position.members, self._stages.after_stop(position.progress))
            members = self._weighted(members, position.epoch)
            position = replace(position, number=position.number + 1, progress=None)
        end_step = position.step + self.left(position, 0, workers)
        return replace(position, members=members, end_step=end_step, whole_steps=self.length)

    def left(self, position: MixPosition, rank: int, workers: int) -> int:
        if self.epoch_steps:
            return max(self.epoch_steps - position.step, 0)
        left = max(position.end_step - position.step, 0)
        # Under other settings, the same part is still to come.
        left = ceil_div(left * self.length, position.whole_steps)
        return left + -(position.step + left) % self.budget.step_multiple

    def _stage(self, position: MixPosition) -> Stage:
        if position.progress:
            return position.progress.stage
        members = active(position.members)
        mixer = self._stages.mixer(members, self.budget)
        left = max(position.end_step - position.step, 1)
        steps = math.ceil(left / max(round(left / mixer.pass_steps), 1))
        if self.epoch_steps and not self._tree.is_scheduled and self.epoch_steps < mixer.window_steps:
            steps = mixer.window_steps  # Such an epoch has too few rows to sort, so a pass lasts for several.
        return Stage(position.number, members, self.budget, steps)

    def pass_at(self, position: MixPosition, workers: int) -> tuple[MixPass, int]:
        position = self._settled(position, workers)
        present = self._stages.pass_of(self._stage(position))
        done = position.progress.steps if position.progress else 0
        if done >= present.steps(0):
            raise damaged_state("an open pass has no step left")
        return present, done

    def _passes(self, position: MixPosition, workers: int, steps: int) -> Iterator[tuple[MixPass, int, MixPosition]]:
        """Those that the next steps lie in, each with how many of them it has and the position after those."""
        while steps:
            present = self._stages.pass_of(self._stage(position))
            done = position.progress.steps if position.progress else 0
            taken = min(steps, max(present.steps(0) - done, 0))
            steps -= taken
            position = replace(position, step=position.step + taken)
            if done + taken < present.steps(0):
                position = replace(position, progress=Progress(present.stage, self._dealt_to(workers), done + taken))
            else:
                members = with_members(position.members, present.members_after)
                position = replace(position, number=position.number + 1, members=members, progress=None)
            yield present, taken, position

    def advance(self, position: MixPosition, workers: int, steps: int) -> MixPosition:
        if not steps:
            return position
        walks = (
            walk for walk in self._walks if walk.start is position and walk.workers == workers and walk.steps <= steps
        )
        _, _, done, reached = next(walks, None) or _Walk(position, workers, 0, self._settled(position, workers))
        for _, _, after in self._passes(reached, workers, steps - done):
            reached = after
        others = [walk for walk in self._walks if walk.start is not position]
        self._walks = [_Walk(position, workers, steps, reached), *others[:1]]
        return reached

    def _begun(self, position: MixPosition, epoch: int) -> MixPosition:
        return replace(position, epoch=epoch, step=0, end_step=self.length, whole_steps=self.length, skipped=0)

    def start_after(self, position: Position, epoch: int) -> MixPosition:
        members = tuple(replace(member, lap=position.number) for member in self._fresh)
        return MixPosition(epoch, 0, position.number, members=members, end_step=self.length, whole_steps=self.length)

    def _walked(self, position: MixPosition, epoch: int, workers: int) -> MixPosition:
        while position.epoch < epoch:
            end = self.advance(position, workers, self.left(position, 0, workers))
            position = self._begun(end, position.epoch + 1)
        return position

    def _remembered(self, position: MixPosition, epoch: int, workers: int) -> MixPosition:
        def compute() -> Ints:
            return np.frombuffer(stored.as_bytes(self.save(self._walked(position, epoch, workers))), np.uint8)

        assert self.stock.remember
        weights = [self._tree.weights(own, self._sizes) for own in range(position.epoch, epoch)]
        limits = stored.saved_limits(self._stages, self._weighted(self._fresh, 0), self.budget)
        settings = [limits, vars(replace(self.budget, limits=())), self._dealt_to(workers), self._tree.is_scheduled]
        key = seed_of(self.save(position), epoch, weights, settings)
        return self.load(stored.from_bytes(self.stock.remember(key, compute).tobytes()))

    def _from_the_start(self, epoch: int, workers: int) -> MixPosition:
        latest = self._starts.get(workers)
        position = latest if latest and latest.epoch <= epoch else self.start_after(Position(0, 0, 0), 0)
        mixer = self._stages.mixer(self._weighted(self._fresh, 0), self.budget)
        stride = math.ceil(_REMEMBERED_ROWS / (self.length * self.budget.world_size * mixer.rows_per_batch))
        marks = range((position.epoch // stride + 1) * stride, epoch + 1, stride)
        for mark in marks if self.stock.remember else ():
            position = self._remembered(position, mark, workers)
        self._starts[workers] = self._walked(position, epoch, workers)
        return self._starts[workers]

    def start(self, epoch: int, known: MixPosition | None, workers: int) -> MixPosition:
        if not self.stock.recipe.shuffle and not self.epoch_steps:
            return self.start_after(Position(0, 0, 0), epoch)
        if known is None or known.epoch >= epoch:
            return self._from_the_start(epoch, workers)
        return self._walked(known, epoch, workers)

    def _rest_of_epoch(self, position: MixPosition, workers: int) -> Iterator[tuple[MixPass, int, MixPosition]]:
        return self._passes(self._settled(position, workers), workers, self.left(position, 0, workers))

    def counts(self, position: MixPosition, workers: int) -> Counter[str]:
        counts = Counter(source_gone=position.skipped)
        for present, _, _ in self._rest_of_epoch(position, workers):
            counts += present.counts()
        return sum((self._sources[source].series.numbering.dropped for source in self._tree.sources), counts)

    def laps(self, position: MixPosition, workers: int) -> list[float]:
        laps = [0.0] * len(self._sources)
        for present, steps, _ in self._rest_of_epoch(position, workers):
            for member, rows in zip(present.stage.members, present.taken().tolist(), strict=True):
                laps[member.source] += rows * steps / present.steps(0) / self._sources[member.source].series.lap_rows
        return laps

    def rows_of(self, example: int) -> Rows:
        source = int(self.stock.sources_of(np.array([example]))[0])
        return self._sources[source].series.numbering.of_example(example)

    def save(self, position: MixPosition) -> dict[str, Any]:
        return self._saved(position) | stored.save(position, self._stages)

    def load(self, state: Mapping[str, Any]) -> MixPosition:
        check_state(state, self.stock.fingerprint, endless=bool(self.epoch_steps), is_mix=True)
        return stored.load(state, self._stages, self.budget)
