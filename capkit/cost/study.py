"""A replay's caching, accounting and cost, from the run to findings and figures."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from capkit.apis.requests import model_of
from capkit.cache.accounting import count_verdicts
from capkit.cache.calls import Seen, first_pass
from capkit.cache.delivery import break_verdicts, scattered_over
from capkit.cache.judge import judge
from capkit.cache.outcomes import delivers
from capkit.cache.replayed import observe
from capkit.cache.verdicts import Verdict, calls_with, to_findings
from capkit.config import Config
from capkit.cost.demand import Clock, Demand, read_demand
from capkit.cost.layers import find_layers
from capkit.cost.model import BUCKETS, INPUT, READ, WRITE, CostModel
from capkit.cost.profiles import Flags, Profile, cancel_luck, route_profile
from capkit.cost.totals import Priced, figures, price_route
from capkit.findings import Finding, rank
from capkit.groups import grouped
from capkit.runs import Run

_PART_OF = {
    "cache_not_delivered": "cache delivery",
    "cache_never_read": "cache delivery",
    "cache_partial": "cache delivery",
    "cache_ttl_downgraded": "cache lifetime",
    "prompt_inflated": "extra input",
}


class Study(Struct, frozen=True):
    """What a replay shows about caching and cost. `findings`, `routes` and `workloads` are safe to share."""

    run: Run
    findings: list[Finding]
    routes: dict[str, dict[str, Any]]
    workloads: list[dict[str, Any]]
    calls: dict[str, list[Seen]]
    model: CostModel
    priced: dict[str, Priced]
    rows_of: dict[str, Flags]  # by workload

    def __repr__(self) -> str:
        return f"<Study of {len(self.routes)} routes with {len(self.findings)} findings>"


def study(run: Run, config: Config | None = None, demand: Demand | None = None) -> Study:
    """Judge and price every route of a run. Pass the `demand` if it was read before sending."""
    demand = demand or read_demand(config or Config(), run.rows, run.plan.sample_path)
    calls, sources = observe(run, demand.traffic)
    verdicts: dict[tuple[str, str], list[Verdict]] = {}
    by_model = {name: grouped(found, lambda call: call.model) for name, found in calls.items()}
    for name, models in by_model.items():
        for model, found in models.items():
            others = (call for other in by_model.keys() - {name} for call in by_model[other].get(model, ()))
            verdicts[name, model] = count_verdicts(found, run, sources) + judge(found, any(map(delivers, others)))
            verdicts[name, model] += break_verdicts(found) if name == run.baseline else ()

    undelivered = [v for judged in verdicts.values() for v in judged if _PART_OF.get(v.code) == "cache delivery"]
    faulted = (call for v in undelivered for call in v.calls if v.severity == "loss" or call.route != run.baseline)
    cancel_luck(calls, {(call.route, call.model, call.workload) for call in faulted})
    one_a_row = {call.row: call for found in reversed(calls.values()) for call in found if not call.repeat}
    cost_model = CostModel(find_layers(run.rows, one_a_row, demand), demand)
    priced = _price_routes(run, cost_model, calls, verdicts)

    findings = []
    for (name, model), judged in verdicts.items():
        found = by_model[name][model]
        price = _pricer(cost_model, priced[name], found, is_baseline=name == run.baseline)
        findings += to_findings(judged, found, price, several_models=len(by_model[name]) > 1)

    baseline, everything = priced[run.baseline], np.ones(len(run.rows), dtype=bool)
    names, place = np.unique([row.workload for row in run.rows], return_inverse=True)
    rows_of = {str(name): place == number for number, name in enumerate(names)}
    routes = {name: figures(cost_model, route, baseline, everything) for name, route in priced.items()}
    workloads = []
    for name, route in priced.items():
        answered = grouped(
            (c for c in calls[name] if not c.repeat and (c.baseline or route is baseline)), lambda c: c.workload
        )
        for workload, rows in rows_of.items():
            facts = {"route": name, "workload": workload, "pairs": len(answered.get(workload, ()))}
            workloads.append(
                facts | {"share": round(demand.shares[workload], 6)} | figures(cost_model, route, baseline, rows)
            )
    return Study(run, rank(findings), routes, workloads, calls, cost_model, priced, rows_of)


def _price_routes(
    run: Run,
    model: CostModel,
    calls: dict[str, list[Seen]],
    verdicts: dict[tuple[str, str], list[Verdict]],
) -> dict[str, Priced]:
    """Price each route. A row that failed is stood in for by rows of the same workload and model."""
    models = {call.row.id: call.model for call in run.calls if call.route == run.baseline}
    known: dict[tuple[str, str | None], int] = {}
    kinds = [(row.workload, models.get(row.id) or model_of(row.request)) for row in run.rows]
    strata = np.array([known.setdefault(kind, len(known)) for kind in kinds], dtype=np.intp)
    priced: dict[str, Priced] = {}
    baseline: Profile | None = None
    for name, found in calls.items():
        judged = [verdict for (route, _), some in verdicts.items() if route == name for verdict in some]
        caches = model.demand.traffic.caches_on(name)
        if caches == 1 and baseline and _rows_with("cache_partial", judged):
            caches = scattered_over(found)
        profile = route_profile(
            found, model.layers, baseline, downgraded=_rows_with("cache_ttl_downgraded", judged), caches=caches
        )
        baseline = baseline or profile
        priced[name] = price_route(model, profile, baseline, strata, _rows_with("cache_ttl_unverified", judged))
    return priced


def _rows_with(code: str, verdicts: list[Verdict]) -> set[int]:
    return {call.row for call in calls_with(code, verdicts)}


def _pricer(
    model: CostModel, route: Priced, calls: list[Seen], *, is_baseline: bool
) -> Callable[[Verdict], float | None]:
    """What a verdict costs a month: its part of the gap, over every row of the groups in which it was seen."""

    def price(verdict: Verdict) -> float | None:
        month = model.demand.calls_per_month
        groups = {(call.workload, call.stream) for call in verdict.calls}
        rows = [call.row for call in first_pass(calls) if (call.workload, call.stream) in groups]
        weights, expected, prices = route.weights[rows], route.expected, route.profile.prices[rows]
        if month is None or not weights.any():
            return None
        if verdict.mix_up:
            rate, used = map(BUCKETS.index, verdict.mix_up)
            each_usd = expected.tokens[rows, rate] * (prices[:, used] - prices[:, rate])
        elif verdict.code == "cache_prefix_changed":  # what one stable prefix for each workload would save
            broken = {call.row: call for call in verdict.calls}
            lost = [_readable_if_stable(model, broken[row]) if row in broken else 0 for row in rows]
            missed_price = np.where(route.profile.pays_to_write[rows], prices[:, WRITE], prices[:, INPUT])
            each_usd = np.array(lost) * (missed_price - prices[:, READ])
        elif verdict.code in _PART_OF and not is_baseline:
            each_usd = route.parts[_PART_OF[verdict.code]][rows]
        else:
            return None
        usd = round(month * float(weights @ np.nan_to_num(each_usd)), 2) + 0.0
        turns_on_reuse = verdict.code in _PART_OF and usd < 0 < weights @ route.other_gaps["reused"][rows]
        return None if turns_on_reuse else usd

    return price


def _readable_if_stable(model: CostModel, call: Seen) -> float:
    """The further tokens that a call would read, on average, if its whole workload shared its prefix."""
    rule, ttl_s = call.ask.rule, max(call.ask.ttls_s)
    clock = Clock("shared", call.workload, 1.0, False, ttl_s, rule.ttl_s, rule.long_ttl_s, rule.refresh)
    return max(0.0, call.tokens(call.shared_size) - call.read) * (1 - model.miss_rate(clock))
