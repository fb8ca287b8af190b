"""Advice, priced: the edits that make a workload cheapest under the cache model, and what each of them saves."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from capkit.cost import edits
from capkit.cost.demand import Demand
from capkit.cost.edits import Edit
from capkit.cost.inferred import Inferred
from capkit.cost.logged import MATERIAL
from capkit.cost.model import RouteModel, call_usd
from capkit.trace import Array, Group, most, nearest, only

FEWEST_CALLS = 5  # with fewer, a log may simply have ended before the first read

Chosen = frozenset[Edit]


class Fix(Struct, frozen=True):
    """Something to change in one workload. Every field is safe to share."""

    workload: str
    fix: str  # the code of its first step
    message: str
    monthly_usd: float | None  # the saving, once the fixes above it are made; None if the volume is unknown
    usd_per_1000_calls: float  # the same, for each 1,000 calls of the whole log
    route: str
    steps: tuple[str, ...]  # several where they pay only together
    paths: tuple[str, ...]  # of the blocks to change


class Saving(NamedTuple):
    """Edits of one workload, and what they save in the period."""

    group: Group
    edits: list[Edit]
    usd: float

    def as_fix(self, demand: Demand) -> Fix:
        """The saving in the terms of summary.json."""
        production, steps = demand.production, tuple(dict.fromkeys(edit.code for edit in self.edits))
        return Fix(
            self.group.workload,
            steps[0],
            " ".join(edit.message for edit in self.edits) + " The saving needs all of this." * (len(self.edits) > 1),
            round(self.usd, 2) if production.calls_per_day else None,
            round(1000 * self.usd / production.period_calls, 4),
            self.group.route,
            steps,
            tuple(dict.fromkeys(edit.path for edit in self.edits if edit.path)),
        )


def savings(
    demand: Demand, route: RouteModel, usd: Array, lines: list[int], inferred: dict[int, Inferred]
) -> Iterator[Saving]:
    """What to change in these workloads of one route, whose calls cost `usd`. Each saving is priced after the last."""
    neighbours, totals, usd = _neighbours(demand, route), demand.by_line(usd), usd.astype(np.float32)
    for line in sorted(lines, key=lambda line: -totals[line]):
        together = np.flatnonzero(np.isin(demand.line_of, neighbours[line])).tolist()
        part, in_part = demand.of_groups(together), np.isin(demand.line, neighbours[line])
        options = _options(part, int(np.argmax(part.line_of == line)), inferred.get(line))
        costs = _Costs(part, route.of_groups(together), options, line, usd[in_part])
        best = _cheapest(options, costs.total)
        # A pause or two that another lifetime would bridge may be this day's alone.
        plain = best.difference(options.lifetimes)
        if plain != best and (costs.by_call(best) < costs.by_call(plain)).sum() < FEWEST_CALLS:
            best = _cheapest(options._replace(lifetimes=()), costs.total)
        for step, saved_usd in _steps(best, options, costs.total):
            yield Saving(options.group, options.in_order(step), saved_usd)
        if best and len(neighbours[line]) > 1:
            demand = replace(demand, trace=edits.corrected(demand.trace, options.group, options.in_order(best)))
            usd[in_part] = costs.by_call(best)


class _Options(NamedTuple):
    """The edits that are open to a workload."""

    group: Group
    repairs: Sequence[Edit] = ()
    markers: Sequence[Edit] = ()
    lifetimes: Sequence[Edit] = ()
    no_cache: Sequence[Edit] = ()

    def in_order(self, chosen: Chosen) -> list[Edit]:
        return [edit for edit in (*self.repairs, *self.markers, *self.lifetimes, *self.no_cache) if edit in chosen]


class _Costs:
    """What a workload costs with some edits, counting whatever those do to the workloads that share its prefixes."""

    def __init__(self, demand: Demand, route: RouteModel, options: _Options, line: int, usd: Array) -> None:
        self._demand, self._route, self._options = demand, route, options
        self._by_call: dict[Chosen, Array] = {frozenset(): usd}  # in single precision, as there can be dozens
        self._totals: dict[Chosen, float] = {}
        self._others_usd = float(np.delete(demand.by_line(usd), line).sum())

    def by_call(self, chosen: Chosen) -> Array:
        """Infinite if an edit changes nothing, so that none such is chosen."""
        if chosen not in self._by_call:
            trace = edits.corrected(self._demand.trace, self._options.group, self._options.in_order(chosen))
            if trace is None:
                return np.array(np.inf)
            self._by_call[chosen] = call_usd(replace(self._demand, trace=trace), self._route).astype(np.float32)
        return self._by_call[chosen]

    def total(self, chosen: Chosen) -> float:
        """In the period. An edit that needs a rate which is unknown is not chosen either."""
        if chosen not in self._totals:
            usd = self.by_call(chosen)
            total = self._demand.by_line(usd).sum() - self._others_usd if usd.ndim else np.inf
            self._totals[chosen] = np.inf if np.isnan(total) else float(total)
        return self._totals[chosen]


def _neighbours(demand: Demand, route: RouteModel) -> list[Array]:
    """For each workload, itself and those that start with the same cacheable prefix, and so keep its entries alive."""
    trace, count = demand.trace, len(demand.names)
    if count == 1:
        return [np.zeros(1, int)]
    start = nearest(trace.parent, trace.tokens[trace.parent] < min(rule.min_tokens for rule in route.rules))
    start, line = np.divmod(np.unique(start[trace.calls["end"]].astype(np.int64) * count + demand.line), count)
    start, line = start[start > 0], line[start > 0]
    return [np.union1d(line[np.isin(start, start[line == own])], [own]) for own in range(count)]


def _options(demand: Demand, at: int, inferred: Inferred | None) -> _Options:
    trace, has_prompts = demand.trace, inferred is None
    group, rule = trace.groups[at], trace.rules[at]
    calls = only(trace.calls, edits.calls_of(trace, group))
    if len(calls) < FEWEST_CALLS:
        return _Options(group)
    # An id that comes back names a tenant, whose prompt is its own, unless most calls find that uncached.
    is_cold = most(~(calls["cache_read_tokens"] > trace.tokens[calls["head"]] / 2))
    repairs = [
        edit
        for edit in edits.repairs(trace, group)
        if edits.is_accident(trace, group, edit)
        or edits.is_short_lived(trace, group, edit)
        or (is_cold and edits.is_seldom_warm(trace, group, edit, rule.ttl_s))
    ]
    if not edits.takes_markers(calls, rule):
        return _Options(group, repairs)
    steady = edits.corrected(trace, group, repairs) or trace
    markers = list(edits.markers(steady, group, rule, has_prompts=has_prompts))
    shows_pauses = demand.is_played and demand.logged_s >= (rule.long_ttl_s or 0)
    lifetimes = edits.lifetimes(group, rule, may_shorten=not inferred or inferred.knows_pauses) if shows_pauses else ()
    is_wasteful = np.nansum(calls["cache_write_tokens"]) > np.nansum(calls["cache_read_tokens"])
    no_cache = [edits.no_cache(group, rule, has_prompts=has_prompts)] * bool(is_wasteful)
    return _Options(group, repairs, markers, list(lifetimes), no_cache)


def _cheapest(options: _Options, cost: Callable[[Chosen], float]) -> Chosen:
    """The cheapest edits, of which each must save a material share.

    Some pay only together, so the search starts with every repair made, and tries each marker with either lifetime.
    """

    def score(chosen: Chosen) -> float:
        # What other workloads save can leave next to nothing of this one's cost to take a share of.
        at_stake = max(cost(chosen), MATERIAL * cost(frozenset()))
        return cost(chosen) + (at_stake * ((1 - MATERIAL) ** -len(chosen) - 1) if chosen else 0)

    def nearby(chosen: Chosen) -> Iterator[Chosen]:
        yield chosen
        yield from (chosen ^ {edit} for edit in (*options.repairs, *options.markers))
        plain = chosen.difference(options.lifetimes)
        for lifetime in options.lifetimes:
            yield plain | ({lifetime} - chosen)
            yield from (plain | {lifetime, marker} for marker in options.markers)

    best = frozenset(options.repairs)
    while best != (best := min(nearby(best), key=score)):
        pass
    return min(frozenset(), best, frozenset(options.no_cache), key=score)


def _steps(best: Chosen, options: _Options, cost: Callable[[Chosen], float]) -> list[tuple[Chosen, float]]:
    """The edits from the largest saving down. One that saves more than the step which it needs joins that step."""
    steps: list[tuple[Chosen, float]] = []
    made: Chosen = frozenset()
    usd = cost(made)
    while left := [made | {edit} for edit in options.in_order(best - made)]:
        following = min(left, key=cost)
        step, made = following - made, following
        saved = usd - cost(made) if np.isfinite(cost(made)) else 0.0
        usd -= saved
        while steps and steps[-1][1] < saved:
            earlier, its_saving = steps.pop()
            step, saved = step | earlier, saved + its_saving
        steps.append((step, saved))
    return steps
