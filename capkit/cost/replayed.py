"""Join a replay with production: the replay says how each route behaves, and the log says what the traffic is."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.cache.fit import BEST_EFFORT_TTLS_S, Fit
from capkit.cache.judge import Judged
from capkit.cache.model import Behaviour
from capkit.cache.replayed import Fitted
from capkit.cache.tokens import count_tokens, rule_for
from capkit.config.costs import Traffic
from capkit.cost.demand import Demand, demand_of, with_counts
from capkit.cost.logged import MATERIAL, as_logged, billed_usd, judge_log
from capkit.cost.model import RouteModel, line_costs, play_of
from capkit.cost.production import Production, production_of
from capkit.cost.windows import route_windows
from capkit.groups import grouped
from capkit.trace import Array, Group, Trace

UNEVEN_CACHES = 0.5  # load is never spread quite evenly, so a number of caches is known only to the nearest whole


class Doubt(NamedTuple):
    """Another way that a route may be, which the evidence leaves open."""

    route: RouteModel
    about: Literal["cause", "lifetime", "counters", "size"] = "size"


class LoggedBill(NamedTuple):
    """What a log's calls were billed, and what the model makes of them on the route that served them."""

    billed_usd: float
    modelled_usd: float

    @property
    def error(self) -> float:
        """How far off the model is, as a share of the bill."""
        return self.modelled_usd / self.billed_usd - 1


class CostModel(Struct, frozen=True):
    """Everything that a month's cost follows from."""

    fitted: Fitted
    demand: Demand
    routes: dict[str, RouteModel]  # baseline first
    doubts: dict[str, list[Doubt]]
    ids: Array | None  # of the demand's calls, if they are the sample's rows
    logged_bill: LoggedBill | None

    def __repr__(self) -> str:
        return f"<Cost model of {len(self.demand.trace.calls):,} calls on {len(self.routes)} routes>"


def cost_model(fitted: Fitted, production: Production) -> CostModel:
    """Give every call of production's trace, or else every row of the sample, each route's behaviour and prices."""
    run, traffic, logged = fitted.run, production.traffic, production.trace
    sample = _sample_trace(fitted)
    workloads, models = {row.workload for row in run.rows}, {group.model for group in sample.groups}
    prompted = set() if logged is None else set(np.unique(logged.calls["group"][logged.calls["end"] > 0]).tolist())
    groups = [] if logged is None else logged.groups
    # A call without a prompt can be in no sample, so its model is enough.
    chosen = [
        at for at, one in enumerate(groups) if one.workload in workloads or (at not in prompted and one.model in models)
    ]
    is_logged = logged is not None and bool(prompted.intersection(chosen))
    trace = (
        sample
        if logged is None or not is_logged
        else logged
        if len(chosen) == len(groups)
        else logged.of_groups(chosen)
    )

    trace, density = with_counts(trace, sample)
    trace = replace(trace, rules=_rules(fitted, run.baseline, trace.groups, traffic))
    trace = replace(
        trace, tokens=count_tokens([trace], trace, density) if is_logged else _sample_tokens(fitted, trace, density)
    )
    logged_bill, lifetimes_s = _fit_log(fitted, trace) if is_logged else (None, {})
    demand = demand_of(production, trace, is_logged)
    routes, doubts = {}, {}
    for name in run.routes:
        routes[name], doubts[name] = _route_model(fitted, name, demand, lifetimes_s)
    ids = None if is_logged else np.array([row.id for row in run.rows], object)
    return CostModel(fitted, demand, routes, doubts, ids, logged_bill)


def _sample_trace(fitted: Fitted) -> Trace:
    """The rows, each with the counts of its first call on the baseline."""
    run = fitted.run
    trace = replace(run.trace, calls=run.trace.calls[: len(run.rows)].copy())
    trace = trace.of_groups(np.unique(trace.calls["group"]).tolist())
    place, groups = {row.id: at for at, row in enumerate(run.rows)}, list(trace.groups)
    for (route, _), judged in fitted.judged.items():
        if route == run.baseline:
            calls, at = judged.evidence.trace.calls[judged.counted], [place[row] for row in judged.ids[judged.counted]]
            for name in ("input_tokens", "output_tokens", "searches", "server_work"):
                trace.calls[name][at] = calls[name]
            for own, replayed in np.unique(
                np.column_stack([trace.calls["group"][at], calls["group"]]), axis=0
            ).tolist():
                groups[own] = groups[own]._replace(premiums=judged.groups[replayed].premiums)
    return replace(trace, groups=groups)


def _sample_tokens(fitted: Fitted, trace: Trace, density: Array) -> Array:
    """The replay's sizes, with rows that were never answered sized like those that were."""
    answered = np.zeros(len(fitted.tokens), bool)
    for judged in fitted.judged.values():
        play = judged.evidence.asked.play
        answered[play.prefix] = answered[play.trace.calls["end"]] = answered[play.trace.calls["head"]] = True
    if answered[trace.calls["end"]].all():
        return fitted.tokens
    return np.where(answered, fitted.tokens, count_tokens([trace], trace, density))


def _rules(fitted: Fitted, route: str, groups: list[Group], traffic: Traffic) -> list[Model]:
    return [rule_for(group, fitted.rules.get((route, group.model), Model()), traffic) for group in groups]


def _fit_log(fitted: Fitted, trace: Trace) -> tuple[LoggedBill | None, dict[str, float | None]]:
    """How closely the model gives the logged bill, and each best-effort model's lifetime where the log has shown it."""
    counted = ~np.isnan(trace.calls["cache_read_tokens"])
    if not (counted.any() and trace.is_timed):
        return None, {}
    on_baseline = [fitted.judged.get((fitted.run.baseline, group.model)) for group in trace.groups]
    rates = [judged.rates[0] if judged else None for judged in on_baseline]
    judged = judge_log(trace, rates)
    calls, billed = trace.calls.copy(), np.zeros(len(counted))
    for groups, one in judged:
        billed[np.isin(calls["group"], groups)] = billed_usd(one)
    calls["weight"] = compared = counted & (calls["end"] > 0) & (billed > 0)
    as_it_was = demand_of(production_of(Traffic(), trace, None), trace, is_logged=True)
    as_it_was = replace(as_it_was, trace=replace(trace, calls=calls), rounds=np.ones(len(calls)))
    modelled = line_costs(as_it_was, as_logged(trace, judged, rates))["total_usd"].sum()
    lifetimes_s = {
        one.groups[0].model: one.behaviours[np.bincount(one.evidence.trace.calls["group"]).argmax()].ttl_s
        for _, one in judged
    }
    return LoggedBill(float(billed[compared].sum()), float(modelled)) if compared.any() else None, lifetimes_s


def _measured(judged: Judged | None, group: Group) -> int | None:
    """The group of a route's replayed calls that is most like one of production's. None if its workload never answered."""
    if judged is None:
        return None
    calls = judged.evidence.trace.calls["group"]
    answered = np.unique(
        calls[judged.counted & (True if judged.twin is None or not judged.baseline else judged.twin >= 0)]
    ).tolist()

    def likeness(at: int) -> list[bool]:
        return [
            getattr(judged.groups[at], name) == getattr(group, name) for name in ("workload", "stream", "api", "ttl_s")
        ]

    return max(answered, key=likeness, default=None)


def _route_model(
    fitted: Fitted, name: str, demand: Demand, lifetimes_s: dict[str, float | None]
) -> tuple[RouteModel, list[Doubt]]:
    """A route's model, and the others that still fit."""
    trace, traffic = demand.trace, demand.production.traffic
    sampled = {row.workload for row in fitted.run.rows}
    measured: list[tuple[Judged, int] | None] = []
    for group in trace.groups:
        judged = fitted.judged.get((name, group.model))
        at = _measured(judged, group)
        known = (
            judged
            and at is not None
            and (judged.groups[at].workload == group.workload or group.workload not in sampled)
        )
        measured.append((judged, at) if judged and at is not None and known else None)

    def model(choose: Callable[[Fit, Judged, int], Behaviour | None]) -> RouteModel:
        behaviours = []
        for judged, at in (one or (None, 0) for one in measured):
            if judged is None:
                behaviours.append(Behaviour())
                continue
            behaviour = fitted.billed_as(judged, at, choose(judged.fits[at], judged, at) or judged.fits[at].behaviour)
            declared = traffic.caches_on(name)
            ttl_s = traffic.ttl_s or behaviour.ttl_s or lifetimes_s.get(judged.groups[at].model)
            behaviours.append(replace(behaviour, caches=declared if declared > 1 else behaviour.caches, ttl_s=ttl_s))
        rates = [one[0].rates[0] if one else None for one in measured]
        return RouteModel(behaviours, _rules(fitted, name, trace.groups, traffic), rates)

    def rival(number: int) -> RouteModel:
        return model(lambda fit, *_: fit.rivals[number] if number < len(fit.rivals) else None)

    def more_caches(by: float) -> RouteModel:
        def choose(fit: Fit, *_: object) -> Behaviour:
            counts = [one.caches for one in (fit.behaviour, *fit.rivals)]
            return replace(
                fit.behaviour, caches=max(1, (max if by > 0 else min)(counts) + by * (fit.behaviour.caches > 1))
            )

        return model(choose)

    own = model(lambda *_: None)
    rivals = max((len(judged.fits[at].rivals) for judged, at in filter(None, measured)), default=0)
    doubts = [Doubt(rival(number), "cause") for number in range(rivals)]
    doubts += [Doubt(more_caches(by)) for by in (-UNEVEN_CACHES, UNEVEN_CACHES)]
    doubts.append(Doubt(model(lambda fit, *_: fit.unverified), "lifetime"))
    uncached = replace(Behaviour(), read_share=0, stored_share=0)
    doubts.append(Doubt(model(lambda _, judged, at: uncached if at in judged.unknown else None), "counters"))
    unsure = [
        rule.best_effort and group.model not in lifetimes_s and not traffic.ttl_s
        for group, rule in zip(trace.groups, own.rules, strict=True)
    ]
    for ttl_s in BEST_EFFORT_TTLS_S[:2] if any(unsure) else ():
        behaviours = [
            replace(one, ttl_s=one.ttl_s or ttl_s) if its and rule.caches == "any prefix" else one
            for one, its, rule in zip(own.behaviours, unsure, own.rules, strict=True)
        ]
        doubts.append(Doubt(replace(own, behaviours=behaviours)))
    return own, doubts


def doubts_that_matter(model: CostModel) -> Iterator[tuple[str, str, str]]:
    """The doubts that more calls could settle and that would change a cost, as route, workload and what is doubted."""
    for name, route in model.routes.items():
        doubts = [doubt for doubt in model.doubts[name] if doubt.about in ("cause", "lifetime") and doubt.route != route]
        now = line_costs(model.demand, route)["total_usd"] if doubts else pd.Series()
        for doubt in doubts:
            differs = (line_costs(model.demand, doubt.route)["total_usd"] - now).abs() > MATERIAL * now
            yield from ((name, workload, doubt.about) for workload, _ in now.index[differs])


def ttl_windows(model: CostModel) -> pd.DataFrame:
    """One row for each route, call and prefix: the tokens that it adds, and the chance that they must be written."""
    demand, calls = model.demand, model.demand.trace.calls
    frames = []
    for alike in grouped(
        model.routes, lambda name: repr((model.routes[name].behaviours, model.routes[name].rules))
    ).values():
        windows = route_windows(play_of(demand, model.routes[alike[0]]), demand)
        frames += [(name, windows) for name in alike]
    frames.sort(key=lambda named: list(model.routes).index(named[0]))
    frame = pd.concat([windows for _, windows in frames], ignore_index=True)
    call = frame["call"].to_numpy()
    routes = np.repeat(np.arange(len(frames), dtype=np.int8), [len(windows) for _, windows in frames])
    frame.insert(0, "route", pd.Categorical.from_codes(routes, list(model.routes)))
    for at, (level, codes) in enumerate(zip(demand.lines.levels, demand.lines.codes, strict=True), 1):
        frame.insert(at, level.name, pd.Categorical.from_codes(codes[demand.line_of][calls["group"]][call], level))
    frame.insert(
        4,
        "time_s",
        (calls["time_s"] - calls["time_s"].min()).astype(np.float32)[call] if demand.is_played else np.float32("nan"),
    )
    frame.insert(5, "calls", calls["weight"][call])
    return frame


def monthly_costs(model: CostModel, windows: pd.DataFrame) -> pd.DataFrame:
    """One row for each route, workload and model: calls, and tokens and USD of each kind, in a month or 1,000 calls."""
    columns = ["call", "tokens", "long", "write_chance"]
    costs = {
        name: line_costs(model.demand, route, windows.loc[windows["route"] == name, columns])
        for name, route in model.routes.items()
    }
    return pd.concat(costs, names=["route"]).reset_index()
