"""Join a replay with production: the replay says how each route behaves, and the log says what the traffic is."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.cache.fit import BEST_EFFORT_TTLS_S
from capkit.cache.judge import JudgedGroup
from capkit.cache.model import Behaviour
from capkit.cache.replayed import Fitted
from capkit.cache.tokens import count_tokens, rule_for
from capkit.config.sections import Traffic
from capkit.cost.demand import Demand, demand_of, tokens_per_byte, with_outputs
from capkit.cost.logged import MATERIAL, LoggedBill, fit_log
from capkit.cost.model import UNCACHED, CostModel, RouteModel, line_costs
from capkit.cost.production import Production
from capkit.prices import Rates
from capkit.prices.rates import MEDIA_TOKENS
from capkit.trace import Array, Group, Trace

UNEVEN_CACHES = 0.5  # load is never spread quite evenly, so a number of caches is known only to the nearest whole


class Doubt(NamedTuple):
    """Another way that a route may be, which the evidence leaves open."""

    route: RouteModel
    about: Literal["cause", "lifetime", "counters", "size"] = "size"


class ReplayModel(CostModel, frozen=True):
    """A cost model whose routes were measured in a replay."""

    fitted: Fitted
    doubts: dict[str, list[Doubt]]
    ids: Array | None  # of the demand's calls, if they are the sample's rows
    logged_bill: LoggedBill | None

    def is_unreported(self, route: str, total_usd: "pd.Series[float]") -> "pd.Series[bool]":
        """Which of a route's costs turn on cache counters that it does not report."""
        uncached = next((doubt.route for doubt in self.doubts[route] if doubt.about == "counters"), None)
        other_usd = total_usd if uncached is None else line_costs(self.demand, uncached)["total_usd"]
        return (other_usd - total_usd).abs() > MATERIAL * total_usd


def cost_model(fitted: Fitted, production: Production) -> ReplayModel:
    """Give every call of production's trace, or else every row of the sample, each route's behaviour and prices."""
    run, sample = fitted.run, _sample_trace(fitted)
    logged = None if production.trace is None else _covered(production.trace, sample)
    trace = sample if logged is None else logged
    trace = replace(with_outputs(trace, sample), rules=_rules(fitted, run.baseline, trace, production.traffic))
    if logged is None:
        trace, logged_bill = replace(trace, tokens=_sample_tokens(fitted, trace)), None
    else:
        trace = replace(trace, tokens=count_tokens([trace], trace, tokens_per_byte(trace, sample)))
        logged_bill = fit_log(production, trace, [_rates(fitted, run.baseline, group) for group in trace.groups])
    demand = demand_of(production, trace, is_logged=logged is not None)
    routes, doubts = {}, {}
    for name in run.routes:
        routes[name], *doubts[name] = _route_models(fitted, name, demand, logged_bill.ttls_s if logged_bill else {})
    ids = np.array([row.id for row in run.rows], object) if logged is None else None
    return ReplayModel(demand, {name: doubt.route for name, doubt in routes.items()}, fitted, doubts, ids, logged_bill)


def doubts_that_matter(model: ReplayModel) -> Iterator[tuple[str, str, str]]:
    """The doubts that more calls could settle and that would change a cost, as route, workload and what is doubted."""
    for name, route in model.routes.items():
        if doubts := [doubt for doubt in model.doubts[name] if doubt.about in ("cause", "lifetime")]:
            now = line_costs(model.demand, route)["total_usd"]
            for doubt in doubts:
                differs = (line_costs(model.demand, doubt.route)["total_usd"] - now).abs() > MATERIAL * now
                yield from ((name, workload, doubt.about) for workload, _ in now.index[differs])


def _covered(logged: Trace, sample: Trace) -> Trace | None:
    """The logged calls that the sample speaks for; None if it speaks for no logged prompt."""
    workloads, models = {group.workload for group in sample.groups}, {group.model for group in sample.groups}
    prompted = set(np.unique(logged.calls["group"][logged.calls["end"] > 0]).tolist())
    # A call without a prompt can be in no sample, so its model is enough.
    chosen = [
        at
        for at, group in enumerate(logged.groups)
        if group.workload in workloads or (at not in prompted and group.model in models)
    ]
    return logged.of_groups(chosen) if prompted.intersection(chosen) else None


def _sample_trace(fitted: Fitted) -> Trace:
    """The rows, each with the counts and the service level of its first call on the baseline."""
    run = fitted.run
    trace = replace(run.trace, calls=run.trace.calls[: len(run.rows)].copy())
    trace = trace.of_groups(np.unique(trace.calls["group"]).tolist())
    place, groups = (
        {row.id: at for at, row in enumerate(run.rows)},
        {group: at for at, group in enumerate(trace.groups)},
    )
    on_baseline = [judged for (route, _), judged in fitted.judged.items() if route == run.baseline]
    for one in (one for judged in on_baseline for one in judged.each_group()):
        first = one.mask & one.judged.counted
        rows = np.array([place[row] for row in one.judged.ids[first]], int)
        for name in ("input_tokens", "output_tokens", *MEDIA_TOKENS, "searches", "server_work"):
            trace.calls[name][rows] = one.judged.evidence.trace.calls[name][first]
        at_tier = (trace.groups[at]._replace(premiums=one.group.premiums) for at in trace.calls["group"][rows])
        trace.calls["group"][rows] = [groups.setdefault(group, len(groups)) for group in at_tier]
    return replace(trace, groups=list(groups)).of_groups(np.unique(trace.calls["group"]).tolist())


def _sample_tokens(fitted: Fitted, sample: Trace) -> Array:
    """The replay's sizes, with rows that were never answered sized like those that were."""
    answered = np.zeros(len(fitted.tokens), bool)
    for judged in fitted.judged.values():
        play = judged.evidence.asked.play
        answered[play.prefix] = answered[play.trace.calls["end"]] = answered[play.trace.calls["head"]] = True
    if answered[sample.calls["end"]].all():
        return fitted.tokens
    return np.where(answered, fitted.tokens, count_tokens([sample], sample, tokens_per_byte(sample, sample)))


def _rules(fitted: Fitted, route: str, trace: Trace, traffic: Traffic) -> list[Model]:
    return [rule_for(group, fitted.rules.get((route, group.model), Model()), traffic) for group in trace.groups]


def _rates(fitted: Fitted, route: str, group: Group) -> Rates | None:
    sent_as = fitted.sent_as.get((route, group.model))
    return None if sent_as is None else fitted.run.prices[route].get(sent_as)


def _measured(fitted: Fitted, route: str, groups: list[Group]) -> Iterator[JudgedGroup | None]:
    """For each of production's groups, the replayed one that is most like it. None if its workload never answered."""
    sampled = {row.workload for row in fitted.run.rows}
    answered = [
        one
        for (name, _), judged in fitted.judged.items()
        for one in (judged.each_group() if name == route else ())
        if (one.mask & judged.counted & (route == fitted.run.baseline or judged.is_paired)).any()
    ]
    for group in groups:
        alike = [one for one in answered if one.group.model == group.model]
        alike = [one for one in alike if one.group.workload == group.workload or group.workload not in sampled]
        likeness = [
            [getattr(one.group, name) == getattr(group, name) for name in ("stream", "api", "ttl_s")] for one in alike
        ]
        yield alike[likeness.index(max(likeness))] if alike else None


def _route_models(fitted: Fitted, name: str, demand: Demand, logged_ttls_s: dict[str, float | None]) -> list[Doubt]:
    """A route's model, and after it the others that still fit."""
    trace, traffic = demand.trace, demand.production.traffic
    measured = list(_measured(fitted, name, trace.groups))
    rules = _rules(fitted, name, trace, traffic)
    rates = [one and _rates(fitted, name, one.group) for one in measured]

    def model(choose: Callable[[JudgedGroup], Behaviour | None]) -> RouteModel:
        """The route with each group's behaviour chosen afresh, where there is another choice."""
        behaviours = [Behaviour()] * len(measured)
        for at, one in enumerate(measured):
            if one:
                own = fitted.billed_as(one, choose(one) or one.fit.behaviour)
                ttl_s = traffic.ttl_s or own.ttl_s or logged_ttls_s.get(one.group.model)
                caches = traffic.caches_on(name) if traffic.caches_on(name) > 1 else own.caches
                behaviours[at] = replace(own, caches=caches, round_robin=own.round_robin and caches > 1, ttl_s=ttl_s)
        return RouteModel(behaviours, rules, rates)

    def rival(number: int) -> RouteModel:
        return model(lambda one: one.fit.rivals[number] if number < len(one.fit.rivals) else None)

    def uneven(extreme: Callable[..., float], by: float) -> RouteModel:
        def choose(one: JudgedGroup) -> Behaviour | None:
            count = extreme(each.caches for each in (one.fit.behaviour, *one.fit.rivals))
            return replace(one.fit.behaviour, caches=max(1, count + by)) if one.fit.behaviour.caches > 1 else None

        return model(choose)

    def gone_elsewhere(one: JudgedGroup) -> Behaviour | None:
        """Calls that miss for no known cause may reach another cache, and so keep nothing alive in this one."""
        own = min((one.fit.behaviour, *one.fit.rivals), key=lambda each: each.read_share)
        is_open = 0 < one.fit.behaviour.read_share < 1 and own.read_share
        return replace(own, caches=max(own.caches, 1 / own.read_share)) if is_open else None

    def lasting(ttl_s: float) -> RouteModel:
        def choose(one: JudgedGroup) -> Behaviour | None:
            is_open = one.rule.caches == "any prefix" and one.group.model not in logged_ttls_s
            return replace(one.fit.behaviour, ttl_s=one.fit.behaviour.ttl_s or ttl_s) if is_open else None

        return model(choose)

    own = model(lambda _: None)
    doubts = [
        *(
            Doubt(rival(number), "cause")
            for number in range(max(len(one.fit.rivals) if one else 0 for one in measured))
        ),
        Doubt(uneven(min, -UNEVEN_CACHES)),
        Doubt(uneven(max, UNEVEN_CACHES)),
        Doubt(model(gone_elsewhere)),
        Doubt(model(lambda one: replace(one.fit.behaviour, round_robin=True))),
        *(Doubt(lasting(ttl_s)) for ttl_s in BEST_EFFORT_TTLS_S[:2]),
        Doubt(model(lambda one: one.fit.unverified), "lifetime"),
        Doubt(model(lambda one: UNCACHED if one.at in one.judged.unknown else None), "counters"),
    ]
    return [Doubt(own), *(doubt for doubt in doubts if doubt.route != own)]
