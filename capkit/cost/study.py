"""From a replay's costs to its figures: each route's cost and gap with their ranges, and what each finding costs."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.cost.demand import Demand
from capkit.cost.logged import MATERIAL, changed_prompts
from capkit.cost.model import RouteModel, line_costs
from capkit.cost.replayed import CostModel
from capkit.findings import CODES, Finding, rank
from capkit.groups import grouped
from capkit.logs.names import shown_model
from capkit.runs import Run
from capkit.trace import MOSTLY, Array

PARTS = ("cache delivery", "cache lifetime", "extra input", "rates and fees")

Pricer = Callable[..., Array]  # a route's model, and perhaps another demand, to USD by workload and model


class Study(Struct, frozen=True):
    """What a replay shows about caching and cost. `findings`, `routes`, `workloads` and `parts` are safe to share."""

    model: CostModel
    costs: pd.DataFrame
    findings: list[Finding]
    routes: dict[str, dict[str, Any]]
    workloads: list[dict[str, Any]]
    parts: pd.DataFrame  # each compared route's gap by workload and model, in a column for each of PARTS

    def __repr__(self) -> str:
        return f"<Study of {len(self.routes)} routes with {len(self.findings)} findings>"

    @property
    def run(self) -> Run:
        """The run that was studied."""
        return self.model.fitted.run


class _Estimates(Struct, frozen=True):
    """One route's USD by workload and model. Each 2-D array has a row for every case that still fits."""

    cost: Array
    gap: Array
    costs: Array
    gaps: Array
    swing: Array  # how far counters that were not reported could move the gap, or the baseline's own cost
    gap_if_reused: Array
    gaps_by_rule: dict[str, Array]


def study(model: CostModel, costs: pd.DataFrame) -> Study:
    """Compare each route's costs with the baseline's, and price its findings."""
    demand, baseline = model.demand, model.fitted.run.baseline
    usd = _pricer(model, costs)
    estimates = {name: _estimates(model, name, usd) for name in model.routes}
    calls = demand.by_line(np.ones(len(demand.trace.calls)))
    names = demand.lines.get_level_values("workload")
    routes = {name: _figures(model, own, calls, np.ones(len(calls), bool)) for name, own in estimates.items()}
    answered = _answered(model)
    workloads = [
        {"route": name, "workload": workload, "pairs": answered.get((name, workload), 0)}
        | {"share": round(float(calls[names == workload].sum() / calls.sum()), 6)}
        | _figures(model, own, calls, names == workload)
        for name, own in estimates.items()
        for workload in sorted({*names, *(row.workload for row in model.fitted.run.rows)})
    ]
    compared = {
        name: gap_parts(model.routes[baseline], route, usd) for name, route in model.routes.items() if name != baseline
    }
    parts = pd.concat(
        {name: pd.DataFrame(own, demand.lines) for name, own in compared.items()}
        or {"": pd.DataFrame(columns=PARTS, index=demand.lines[:0])},
        names=["route"],
    )
    findings = _priced_findings(model, compared, estimates, usd) + changed_prompts(
        demand, model.routes[baseline], baseline, model.ids
    )
    return Study(model, costs, rank(findings), routes, workloads, parts.reset_index())


def _pricer(model: CostModel, costs: pd.DataFrame) -> Pricer:
    """Price a route's model, once. Most doubts change nothing, and healthy routes are alike."""
    totals = costs.set_index(["route", "workload", "model"])["total_usd"]
    known = {
        (msgspec.json.encode(route), False): totals[name].reindex(model.demand.lines).to_numpy()
        for name, route in model.routes.items()
    }

    def usd(route: RouteModel, demand: Demand = model.demand) -> Array:
        key = (msgspec.json.encode(route), demand.reused)
        if key not in known:
            known[key] = line_costs(demand, route)["total_usd"].to_numpy()
        return known[key]

    return usd


def _estimates(model: CostModel, name: str, usd: Pricer) -> _Estimates:
    demand, baseline = model.demand, model.fitted.run.baseline
    route, base = model.routes[name], model.routes[baseline]
    cost, base_cost = usd(route), usd(base)
    gap = cost - base_cost
    differs = np.zeros(len(cost), bool)  # where the two cache differently, and so do not share their doubts
    differs[
        demand.line_of[
            [one.caching != other.caching for one, other in zip(route.behaviours, base.behaviours, strict=True)]
        ]
    ] = True
    costs, gaps, swing = [cost], [gap], 0 * cost
    for doubt in model.doubts[name]:
        shared = next((one for one in model.doubts[baseline] if one.route.behaviours == doubt.route.behaviours), None)
        costs.append(usd(doubt.route))
        gaps.append(costs[-1] - (usd(shared.route) if shared and (doubt.about != "counters" or name == baseline) else base_cost))
        swing = swing + (doubt.about == "counters") * np.abs(costs[-1] - cost)
    for doubt in model.doubts[baseline] if name != baseline else ():
        gaps.append(np.where(differs | (doubt.about == "counters"), cost - usd(doubt.route), gap))
        swing = swing + (doubt.about == "counters") * np.abs(usd(doubt.route) - base_cost)
    for share in (0.0, 1.0) if (demand.trace.calls["end"] == 0).any() and differs.any() else ():
        costs.append(np.where(differs, usd(replace(route, unlogged_read_share=share)), cost))
        gaps.append(costs[-1] - base_cost)
    reused = replace(demand, reused=not demand.is_played or not np.allclose(demand.rounds, 1))
    costs.append(usd(route, reused))
    gaps.append(costs[-1] - usd(base, reused))
    by_rule = {
        key: usd(route.with_rules(refresh=refresh)) - usd(base.with_rules(refresh=refresh)) if name != baseline else gap
        for key, refresh in (("fixed", False), ("refreshed", True))
    }
    # Where another case needs a rate that is unknown, the headline's value stands.
    every_cost, every_gap = (np.where(np.isnan(cases), cases[0], cases) for cases in (costs, gaps))
    return _Estimates(cost, gap, every_cost, every_gap, np.nan_to_num(swing), every_gap[-1], by_rule)


def _figures(model: CostModel, route: _Estimates, calls: Array, chosen: Array) -> dict[str, Any]:
    """A route's money over some workloads, for summary.json. What cannot be known is None."""
    production = model.demand.production
    priced = chosen & ~np.isnan(route.gap)
    covered = float(calls[priced].sum() / (calls[chosen].sum() or 1))
    cost, gap = float(route.cost[priced].sum()), float(route.gap[priced].sum())
    known = covered >= MOSTLY and route.swing[priced].sum() <= MATERIAL * (cost - gap)
    # Whether the route saves or loses can turn on reuse that the sample does not show.
    gap_known = known and not gap < 0 < route.gap_if_reused[priced].sum() - MATERIAL * (cost - gap)
    month = 1.0 if production.calls_per_day else None
    thousand = 1000 / calls[priced].sum() if calls[priced].any() else None
    error = abs(model.logged_bill.error) if model.logged_bill else 0.0
    # A rate that is stretched from a few hours may not hold for the rest of the day.
    stretched = production.traffic.calls_per_day is None and production.arrivals and not production.arrivals.days
    least = (
        len(production.arrivals) / production.calls_per_day
        if stretched and production.arrivals and production.calls_per_day
        else 1.0
    )

    def amount(times: float | None, value: float, valid: bool = bool(known)) -> float | None:
        return round(float(times * value), 4) + 0.0 if times is not None and valid else None

    def span(times: float | None, cases: Array, least: float = 1.0) -> list[float | None] | None:
        ends = np.array([cases[:, priced].min(axis=0).sum(), cases[:, priced].max(axis=0).sum()])
        values = np.outer(ends, [(1 - error) * least, 1 + error])
        return (
            [amount(times, values.min(), True), amount(times, values.max(), True)]
            if times and covered >= MOSTLY
            else None
        )

    return {
        "usd_per_1000_calls": amount(thousand, cost),
        "usd_per_1000_calls_range": span(thousand, route.costs),
        "gap_usd_per_1000_calls": amount(thousand, gap, gap_known),
        "gap_usd_per_1000_calls_range": span(thousand, route.gaps),
        "daily_usd": amount(month and 1 / production.traffic.days_per_month, cost),
        "monthly_usd": amount(month, cost),
        "monthly_usd_range": span(month, route.costs, least),
        "monthly_gap_usd": amount(month, gap, gap_known),
        "monthly_gap_usd_range": span(month, route.gaps, least),
        **{
            f"monthly_gap_usd_{key}_lifetime": amount(month, gaps[priced].sum(), gap_known)
            for key, gaps in route.gaps_by_rule.items()
        },
        "priced_share": round(covered, 4),
    }


def _answered(model: CostModel) -> dict[tuple[str, str], int]:
    """The rows that each route and the baseline both answered, by route and workload."""
    run = model.fitted.run
    pairs = [call for route in run.routes for _, call in run.pairs(route) if not call.repeat]
    return {key: len(calls) for key, calls in grouped(pairs, lambda call: (call.route, call.row.workload)).items()}


def gap_parts(usual: RouteModel, route: RouteModel, usd: Pricer) -> dict[str, Array]:
    """Change one route into another a part at a time, and return what each step costs."""
    steps = [one.steps_to(other) for one, other in zip(usual.behaviours, route.behaviours, strict=True)]
    between = [replace(usual, behaviours=[own[part] for own in steps], rules=route.rules) for part in PARTS[:-1]]
    return dict(zip(PARTS, np.diff([usd(one) for one in (usual, *between, route)], axis=0), strict=True))


def _priced_findings(
    model: CostModel, parts: dict[str, dict[str, Array]], estimates: dict[str, _Estimates], usd: Pricer
) -> list[Finding]:
    """Give each finding its part of the gap. Findings that share a part of one workload divide it by their calls."""
    lines, fitted = model.demand.lines, model.fitted
    reach = []
    for finding, named in fitted.findings:
        own = lines.get_level_values("workload").isin(finding.workloads)
        own &= named is None or lines.get_level_values("model") == shown_model(named)
        reach.append(own * (finding.count or 1))
    findings = []
    for (finding, named), own in zip(fitted.findings, reach, strict=True):
        part, route, monthly_usd = CODES[finding.code].part, model.routes[finding.route], None
        if finding.route in parts and (names := [name for name in PARTS if name in (part or "")]):
            others = (
                other
                for (one, _), other in zip(fitted.findings, reach, strict=True)
                if (one.route, CODES[one.code].part) == (finding.route, part)
            )
            shares, estimate = own / np.maximum(sum(others), 1), estimates[finding.route]
            monthly_usd = sum(parts[finding.route][name][own > 0] @ shares[own > 0] for name in names)
            monthly_usd = (
                np.nan
                if monthly_usd < 0 < estimate.gap_if_reused[own > 0].sum() or estimate.swing[own > 0].any()
                else monthly_usd
            )
        elif finding.code == "cost_mispriced" and (mix_up := fitted.judged[finding.route, named or ""].charges.mix_up):
            mixed = [rates and replace(rates, **{mix_up[0]: getattr(rates, mix_up[1])}) for rates in route.rates]
            monthly_usd = (usd(replace(route, rates=mixed)) - usd(route))[own > 0].sum()
        is_known = model.demand.production.calls_per_day and monthly_usd is not None and not np.isnan(monthly_usd)
        findings.append(replace(finding, monthly_usd=round(float(monthly_usd or 0), 2) + 0.0) if is_known else finding)
    return findings
