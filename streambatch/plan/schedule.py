"""The epochs of a corpus whose sources have no weights. A pass is one lap through all of them."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from streambatch.plan.epochs import Epochs
from streambatch.plan.identity import Match, Saved, match, other_examples
from streambatch.plan.integers import seed_of
from streambatch.plan.length import CountedPasses, Passes
from streambatch.plan.passes import Pass
from streambatch.plan.position import (
    Holding,
    LapPosition,
    Position,
    Stop,
    check_share,
    check_state,
    load_place,
    load_stop,
    reading_state,
    refuse_long_history,
    save_settings,
    saved_limit,
)
from streambatch.plan.quotas import QuotaPasses, part_count
from streambatch.plan.recipe import Budget
from streambatch.plan.rest import Rest
from streambatch.plan.rows import Rows
from streambatch.plan.sampler import Sampler, refuse_oversize
from streambatch.plan.stock import Stock
from streambatch.plan.table import Table

log = logging.getLogger("streambatch")

_Holdings = tuple[Holding, ...]


class _Known(NamedTuple):
    holdings: _Holdings
    passes: Passes
    saved_limits: list[object]


class _Latest(NamedTuple):
    holdings: _Holdings
    stops: tuple[Stop, ...]
    found: Pass


class Schedule(Epochs[LapPosition]):
    def __init__(
        self, stock: Stock, budget: Budget, epoch_steps: int | None = None, *, share: list[int] | None = None
    ) -> None:
        super().__init__(stock, budget, epoch_steps)
        self.share = share  # The rank and the number of ranks, if it is the schedule of one alone.
        if self.epoch_steps:  # The ranks must reach the end of a pass together, to keep one position.
            self.budget = replace(budget, step_multiple=1, tail="split" if budget.tail == "uneven" else budget.tail)
        self._tables: dict[_Holdings, Table] = {}
        self._known: list[_Known] = []  # For each budget that has come up.
        self._latest: _Latest | None = None
        self._sampler: Sampler | None = None
        self.pass_steps = self._under(self.budget, ()).passes.whole(0).steps(0)

    def _table(self, holdings: _Holdings) -> Table:
        if holdings not in self._tables:
            tables = self.stock.tables
            self._tables[holdings] = Table.join([tables[source].only(held) for source, held in holdings] or tables)
        return self._tables[holdings]

    def _mark(self, budget: Budget, holdings: _Holdings) -> object:
        limits = self._under(budget, holdings).saved_limits
        settings = [limits, budget.oversize, budget.tail == "drop", budget.buffer_bytes]
        return [self.stock.fingerprint, self.stock.saved_sources, holdings, settings]

    def _passes(self, budget: Budget, holdings: _Holdings) -> Passes:
        stock = self.stock
        sampler = Sampler(self._table(holdings), stock.recipe, budget, stock.name)
        if self._sampler is None:
            self._sampler = sampler
            if budget.oversize == "error":  # Fail now, and not hours into a job.
                refuse_oversize(sampler.batcher, sampler.series, stock.name)
        kind = QuotaPasses if part_count(sampler) > 1 else CountedPasses
        return kind(sampler, partial(self._mark, budget, holdings), stock.remember)

    def _under(self, budget: Budget, holdings: _Holdings) -> _Known:
        for known in self._known:
            if known.holdings == holdings and known.passes.batcher.budget == budget:
                return known
        passes = self._passes(budget, holdings)
        limits = [saved_limit(limit, self.stock.recipe.axes, passes.batcher.sample) for limit in budget.limits]
        self._known.append(_Known(holdings, passes, limits))
        return self._known[-1]

    def continues(self, position: LapPosition, workers: int) -> bool:
        if not position.stops:
            return True
        last = position.stops[-1]
        return last.budget == self.budget and last.workers == self._dealt_to(workers)

    def _split(self, position: LapPosition, workers: int) -> tuple[tuple[Stop, ...], int]:
        """The stops after which the pass was dealt anew, and the steps since then."""
        if position.stops and self.continues(position, workers):
            return position.stops[:-1], position.stops[-1].steps
        return position.stops, 0

    def _pass(self, number: int, holdings: _Holdings, stops: tuple[Stop, ...]) -> Pass:
        latest = self._latest
        if latest and (latest.found.number, latest.holdings, latest.stops) == (number, holdings, stops):
            return latest.found
        budgets = [*(stop.budget for stop in stops), self.budget]
        found = self._under(budgets[0], holdings).passes.whole(number)
        history: object = number
        for stop, budget in zip(stops, budgets[1:], strict=True):
            settings = vars(replace(stop.budget, limits=()))
            history = seed_of(
                history, self._under(stop.budget, holdings).saved_limits, settings, stop.workers, stop.steps
            )
            passes = self._under(budget, holdings).passes
            found = Rest(found, stop, passes.batcher, partial(passes.recall, ["rest", history]))
        self._latest = _Latest(holdings, stops, found)
        return found

    def pass_at(self, position: LapPosition, workers: int) -> tuple[Pass, int]:
        stops, step = self._split(position, workers)
        found = self._pass(position.number, position.holdings, stops)
        if self.epoch_steps and step >= found.steps(0):  # Nothing was left of a resumed pass.
            return self._pass(position.number + 1, (), ()), 0
        return found, step

    def advance(self, position: LapPosition, workers: int, steps: int) -> LapPosition:
        if not steps:
            return position
        number = position.number
        holdings = position.holdings
        stops, step = self._split(position, workers)
        step += steps
        if self.epoch_steps:
            present_steps = self._pass(number, holdings, stops).steps(0) if stops or holdings else self.pass_steps
            if step >= present_steps:
                whole_passes, step = divmod(step - present_steps, self.pass_steps)
                number += 1 + whole_passes
                stops = ()
                holdings = ()
        if step:
            stops = (*stops, Stop(self.budget, self._dealt_to(workers), step))
        return replace(position, step=position.step + steps, number=number, stops=stops, holdings=holdings)

    def start(self, epoch: int, known: LapPosition | None, workers: int) -> LapPosition:
        if not self.epoch_steps:
            return LapPosition(epoch, step=0, number=epoch)
        if known is None or known.epoch >= epoch:
            known = LapPosition(epoch=0, step=0, number=0)
        steps = (epoch - known.epoch - 1) * self.epoch_steps + self.left(known, 0, workers)
        return replace(self.advance(known, workers, steps), epoch=epoch, step=0)

    def start_after(self, position: Position, epoch: int) -> LapPosition:
        return LapPosition(epoch, step=0, number=position.number if self.epoch_steps else epoch)

    def left(self, position: LapPosition, rank: int, workers: int) -> int:
        if self.epoch_steps:
            return max(self.epoch_steps - position.step, 0)
        found, step = self.pass_at(position, workers)
        return max(found.steps(rank) - step, 0)

    def counts(self, position: LapPosition, workers: int) -> Counter[str]:
        stops, _ = self._split(position, workers)
        return self._pass(position.number, position.holdings, stops).counts()

    def laps(self, position: LapPosition, workers: int) -> list[float]:
        return [self.left(position, 0, workers) / self.pass_steps] * len(self.stock.sources)

    def rows_of(self, example: int) -> Rows:
        assert self._sampler
        return self._sampler.series.numbering.of_example(example)

    def _saved_stops(self, position: LapPosition) -> dict[str, Any]:
        settings: list[object] = []
        history = []
        for stop in position.stops:
            at = save_settings(settings, stop.budget, self._under(stop.budget, position.holdings).saved_limits)
            history.append([at, stop.budget.world_size, stop.workers, stop.steps])
        return {"settings": settings, "history": history}

    def _loaded_stops(self, state: Mapping[str, Any], holdings: _Holdings) -> tuple[Stop, ...]:
        refuse_long_history(state["history"])
        own_limits = list(zip(self._under(self.budget, holdings).saved_limits, self.budget.limits, strict=True))
        return tuple(load_stop(state, saved, own_limits) for saved in state["history"])

    def save(self, position: LapPosition) -> dict[str, Any]:
        state = self._saved(position) | self._saved_stops(position)
        if self.share and position.stops:
            state["share"] = list(self.share)
        if position.holdings:
            state["holdings"] = [[source, list(map(list, held))] for source, held in position.holdings]
        return state

    def _loaded_holdings(self, state: Mapping[str, Any]) -> _Holdings:
        matches: list[Match] = []
        for at, found in enumerate(match(list(map(Saved.parse, state["sources"])), self.stock.sources)):
            if found is None:
                raise other_examples(f"Its source {at} is gone, which only a mix with weights allows")
            matches.append(found)
        saved = state.get("holdings") or [[at, []] for at in range(len(matches))]
        holdings = tuple(Holding(matches[at].source, matches[at].held(held)) for at, held in saved)
        everything = tuple(Holding(source, table.all_shards) for source, table in enumerate(self.stock.tables))
        return () if holdings == everything or not state["history"] else holdings

    def load(self, state: Mapping[str, Any]) -> LapPosition:
        check_state(state, self.stock.fingerprint, endless=bool(self.epoch_steps), is_mix=False)
        with reading_state():
            check_share(state, self.share)
            holdings = self._loaded_holdings(state)
            position = LapPosition(*load_place(state), stops=self._loaded_stops(state, holdings), holdings=holdings)
        if holdings and state["sources"] != self.stock.saved_sources:
            log.warning(
                "The sources have changed. This pass ends on the shards that it began with, and the next has all."
            )
        return position
