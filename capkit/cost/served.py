"""Each host, API and model in a log: how it behaved, what it billed, and the cost model of its calls."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from capkit.cache.judge import Judged
from capkit.cache.model import Behaviour
from capkit.cache.tokens import count_tokens, rule_for, rule_from
from capkit.config import Config
from capkit.cost.demand import Demand, demand_of, tokens_per_byte, with_outputs
from capkit.cost.inferred import Inferred, with_inferred_prefixes
from capkit.cost.logged import billed_usd, judge_log, model_of_log
from capkit.cost.model import RouteModel, call_usd, line_usd, usd_of
from capkit.cost.production import Production
from capkit.groups import grouped
from capkit.logs.tracing import Traced
from capkit.prices import freeze_prices
from capkit.trace import PREFIX_FIELDS, Array, copy_of, most

if TYPE_CHECKING:  # `capkit audit` makes no frame, and need not wait for pandas
    import pandas as pd

UNTIMED = "The log lacks times, so an expiry looks like any other miss"
BILL_TOLERANCE = 0.1  # of a bill: a model that is further from it cannot price a change


class Logged(Struct, frozen=True):
    """One route's calls, judged and priced."""

    judged: Judged
    call_usd: Array  # what each was billed
    has_output: Array  # False where the trace has the mean of other calls

    def frame(self) -> "pd.DataFrame":
        """One row for each call."""
        from capkit.frames import logged_calls_frame

        frame = logged_calls_frame(self.judged.evidence.trace, self.judged.ids, self.call_usd)
        frame.loc[~self.has_output, ["output_tokens", "cost_usd"]] = None
        return frame


class Served(Struct, frozen=True, dict=True):
    """A route with the cost model of its calls. Arrays of USD are for the period, by workload."""

    logged: Logged
    demand: Demand
    model: RouteModel  # as it behaved
    unprompted: Array  # by workload: whether most of its calls were logged without their prompt
    inferred: dict[int, Inferred]  # what the counters of those show, where they show anything

    @property
    def judged(self) -> Judged:
        """What its counters show."""
        return self.logged.judged

    @property
    def as_asked(self) -> RouteModel:
        """The same route, had it delivered the caching that was asked for."""
        return replace(self.model, behaviours=[Behaviour(ttl_s=one.ttl_s) for one in self.model.behaviours])

    def workloads(self, chosen: Array) -> list[str]:
        """The names of some of its workloads."""
        return [self.demand.names[line][0] for line in np.flatnonzero(chosen)]

    @cached_property
    def _played(self) -> dict[tuple[Behaviour, ...], Array]:
        return {}

    def usd(self, model: RouteModel) -> Array:
        """The cost if the route behaved like this."""
        return self.demand.by_line(self.modelled_usd(model))

    def modelled_usd(self, model: RouteModel) -> Array:
        """The same for each call."""
        if (key := tuple(model.behaviours)) not in self._played:
            self._played[key] = call_usd(self.demand, model)
        return self._played[key]

    def at_logged_counts(self, each_usd: Array) -> Array:
        """Add up a cost of each logged call. Calls without counts are taken to cost what the others do."""
        demand, usd = self.demand, each_usd[self.demand.order]
        counted = demand.by_line(~np.isnan(usd))
        return demand.by_line(np.nan_to_num(usd)) * demand.by_line(1.0) / np.where(counted, counted, np.nan)

    @cached_property
    def billed(self) -> Array:
        """The logged tokens' cost."""
        demand, billed = self.demand, self.at_logged_counts(self.logged.call_usd)
        if demand.rounds is None and isinstance(demand.order, slice):
            return billed
        # Production is denser or longer than the log, and the model says what that does to its writes.
        return billed + self.usd(self.model) - self._modelled_as_logged

    @cached_property
    def _modelled_as_logged(self) -> Array:
        demand = self.demand
        if demand.rounds is None and isinstance(demand.order, slice):
            return self.usd(self.model)
        calls = np.empty_like(demand.trace.calls)
        calls[demand.order] = demand.trace.calls
        calls["time_s"] = self.judged.evidence.trace.calls["time_s"]
        return line_usd(replace(demand, trace=replace(demand.trace, calls=calls), rounds=None), self.model)

    def fits_its_bill(self) -> Array:
        """Which workloads the model can speak for. Where prompts are known, a higher bill is the route's misses."""
        modelled, billed = self._modelled_as_logged, self.at_logged_counts(self.logged.call_usd)
        too_high, too_low = modelled > (1 + BILL_TOLERANCE) * billed, modelled < (1 - BILL_TOLERANCE) * billed
        has_prefixes = self.demand.by_line(self.demand.trace.calls["end"] > 0) > 0
        return has_prefixes & ~too_high & ~(too_low & self.unprompted)

    @cached_property
    def uncached(self) -> Array:
        """The cost with no caching."""
        trace = self.demand.trace
        nothing = np.zeros(len(trace.calls))
        return self.demand.by_line(usd_of(trace, self.model.rates, nothing, nothing, nothing))


def logged_routes(traced: Traced, production: Production, config: Config) -> Iterator[Logged]:
    """Judge and price each route of a log."""
    trace, has_output = traced.trace, ~np.isnan(traced.trace.calls["output_tokens"])
    by_model = grouped(range(len(trace.groups)), lambda at: trace.groups[at].model)
    rules = {model: rule_from(model, trace.of_groups(groups).calls) for model, groups in by_model.items()}
    trace = replace(trace, rules=[rule_for(group, rules[group.model], production.traffic) for group in trace.groups])
    tokens = count_tokens([trace], trace, tokens_per_byte(trace, trace)) if len(trace.parent) > 1 else np.zeros(1)
    trace = replace(with_outputs(trace, trace), tokens=tokens)
    models = {model: model for model in rules if model or len(rules) == 1}
    prices = {host: freeze_prices(config, {"": models}, {"": host})[""] for host in set(traced.hosts.values())}
    rates = [prices[traced.hosts[group.route]].get(group.model) for group in trace.groups]
    # Snapshots of one model share a route, and so a verdict.
    named = {group.route: group.model for group in trace.groups}
    trace = replace(trace, groups=[group._replace(model=named[group.route]) for group in trace.groups])
    for judged in sorted(judge_log(trace, rates, traced.ids), key=lambda one: one.route):
        own = trace.per_call(group.route == judged.route for group in trace.groups)
        yield Logged(judged, billed_usd(judged), has_output[own])


def serve(logged: Logged, production: Production) -> Served:
    """Model a route's calls. A workload with few prompts gets the prefixes that its counters imply, if those fit."""
    trace, model, inferred = logged.judged.evidence.trace, model_of_log(logged.judged), dict[int, Inferred]()
    by_workload = sorted(grouped(range(len(trace.groups)), lambda at: logged.judged.groups[at].workload).items())
    unprompted, behaviours = np.zeros(len(by_workload), bool), list(model.behaviours)
    for line, (_, groups) in enumerate(by_workload):
        own, calls = logged.judged.calls_of(groups), logged.judged.evidence.trace.calls
        shows_a_fault = any(logged.judged.fits[at].severity for at in groups)  # which its few prompts then price
        unprompted[line] = most(calls["end"][own] == 0) and not shows_a_fault
        if unprompted[line] and not why_unclear(logged.judged, groups):
            trace = trace if inferred else replace(trace, calls=copy_of(calls))
            trace, inferred[line] = with_inferred_prefixes(trace, groups)
            for at in groups:
                behaviours[at] = Behaviour(ttl_s=production.traffic.ttl_s or inferred[line].ttl_s)
    demand = demand_of(production, trace, is_logged=True)
    del trace  # the demand has a copy of its calls
    # Only a stated volume makes a short log stand for a day, and only prompts show what that day would find cached.
    if production.calls_per_day is None or unprompted.all():
        demand = replace(demand, rounds=None)
    elif demand.rounds is not None:
        demand = replace(demand, rounds=np.where(unprompted[demand.line], 1, demand.rounds))
    served = Served(logged, demand, replace(model, behaviours=behaviours), unprompted, inferred)
    misfits = (unprompted & ~(served.fits_its_bill() & np.isin(range(len(unprompted)), list(inferred))))[demand.line]
    if not demand.trace.calls["end"][misfits].any():
        return served
    for name in PREFIX_FIELDS:  # those calls keep their logged counts
        demand.trace.calls[name][misfits] = 0
    return replace(served, demand=demand)


def why_unclear(judged: Judged, groups: list[int]) -> str | None:
    """Why the counters of some calls cannot show the causes of their misses, if they cannot."""
    calls, own, rule = judged.evidence.trace.calls, judged.calls_of(groups), judged.evidence.trace.rules[groups[0]]
    if np.isnan(calls["cache_read_tokens"][own]).all():
        return "The log has no cache counters for these calls, so they are priced as uncached"
    hides_writes = (calls["cache_read_tokens"][own] > 0).any() and np.isnan(calls["cache_write_tokens"][own]).all()
    if hides_writes and rule.caches != "any prefix":
        return "The log has no count of cache writes for these calls, so those are priced as plain input"
    return None if judged.evidence.trace.is_timed else UNTIMED
