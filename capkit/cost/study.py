"""From a replay's costs to its figures: each route's cost and gap with their ranges, and what each finding costs."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.calls import Row
from capkit.config.sections import Traffic
from capkit.cost.logged import MATERIAL, changed_prompts
from capkit.cost.model import RouteModel, gap_parts, line_costs
from capkit.cost.replayed import ReplayModel
from capkit.findings import CODES, PARTS, Finding, rank
from capkit.groups import grouped
from capkit.logs.names import shown_model
from capkit.runs import Run
from capkit.trace import Array

Pricer = Callable[..., Array]  # from a route's model to USD by workload and model


class Study(Struct, frozen=True):
    """What a replay shows about caching and cost. All but `model` is safe to share."""

    model: ReplayModel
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
    """One route's USD by workload and model."""

    costs: Array  # the headline's, and below it a row for every other case that still fits
    gaps: Array  # likewise
    unreported: Array  # how far counters that were not reported could move them
    gap_if_reused: Array
    gaps_by_rule: dict[str, Array]


def study(model: ReplayModel, costs: pd.DataFrame) -> Study:
    """Compare each route's costs with the baseline's, and price its findings."""
    demand, run = model.demand, model.fitted.run
    usd, baseline = _pricer(model, costs), model.routes[run.baseline]
    estimates = {name: _estimates(model, name, usd) for name in model.routes}
    calls, names = demand.by_line(1.0), demand.lines.get_level_values("workload")
    fixed_usd = {
        name: max((one.fixed_monthly_usd for one in run.prices[name].values() if one), default=0.0)
        for name in run.routes
    }
    routes = {
        name: _with_fixed(
            _figures(model, own, calls), fixed_usd[name], fixed_usd[run.baseline], demand.production.traffic
        )
        for name, own in estimates.items()
    }
    rows = grouped(run.rows, lambda row: row.workload)
    paired = {route: {call.row.id for _, call in run.pairs(route) if not call.repeat} for route in run.routes}
    workloads = [
        {"route": name, "workload": workload}
        | _coverage(rows.get(workload, []), paired[name])
        | {"share": round(float(calls[names == workload].sum() / (calls.sum() or 1)), 6)}
        | _figures(model, own, calls, names == workload)
        for name, own in estimates.items()
        for workload in sorted({*names, *rows})
    ]
    parts = {name: gap_parts(baseline, model.routes[name], usd) for name in run.compared}
    findings = [_priced(model, at, parts, estimates, usd) for at in range(len(model.fitted.findings))]
    findings += changed_prompts(demand, baseline, run.baseline, model.ids)
    lines = [
        (name, *line, *each)
        for name, own in parts.items()
        for line, *each in zip(demand.lines, *own.values(), strict=True)
    ]
    columns = ["route", "workload", "model", *(f"{part.replace(' ', '_')}_usd" for part in PARTS)]
    return Study(model, rank(findings), routes, workloads, pd.DataFrame(lines, columns=columns))


def _coverage(rows: list[Row], paired: set[str]) -> dict[str, float]:
    """How many of a workload's rows succeeded on a route and on the baseline, and what share of it they stand for."""
    weights = [row.weight for row in rows if row.id in paired]
    return {"pairs": len(weights), "compared_share": round(sum(weights) / (sum(row.weight for row in rows) or 1), 6)}


def _pricer(model: ReplayModel, costs: pd.DataFrame) -> Pricer:
    """Price a route's model, once: healthy routes are alike, and most steps between two routes change nothing."""
    totals = costs.set_index(["route", "workload", "model"])["total_usd"]
    known = {}
    for name, route in model.routes.items():
        given = totals[name].reindex(model.demand.lines)
        # A cost that the counters leave open is NA there, and is one end of a range here.
        given = given.fillna(line_costs(model.demand, route)["total_usd"]) if given.isna().any() else given
        known[msgspec.json.encode(route), False] = given.to_numpy()

    def usd(route: RouteModel, reused: bool = False) -> Array:
        if (key := (msgspec.json.encode(route), reused)) not in known:
            known[key] = line_costs(replace(model.demand, reused=reused), route)["total_usd"].to_numpy()
        return known[key]

    return usd


def _estimates(model: ReplayModel, name: str, usd: Pricer) -> _Estimates:
    demand, baseline = model.demand, model.fitted.run.baseline
    route, base = model.routes[name], model.routes[baseline]
    cost, base_cost = usd(route), usd(base)
    # Where two routes cache alike, whatever is doubted of one is doubted of both, and leaves the gap as it is.
    differs = np.zeros(len(cost), bool)
    pairs = zip(route.behaviours, base.behaviours, strict=True)
    differs[demand.line_of[[one.caching != other.caching for one, other in pairs]]] = True

    cases, unreported = [(cost, base_cost)], 0 * cost
    for doubt in model.doubts[name]:
        doubted = usd(doubt.route)
        is_shared = any(one.route.behaviours == doubt.route.behaviours for one in model.doubts[baseline])
        moves_both = name == baseline or (is_shared and doubt.about in ("lifetime", "size"))
        cases.append((doubted, usd(replace(base, behaviours=doubt.route.behaviours)) if moves_both else base_cost))
        unreported = unreported + (doubt.about == "counters") * np.abs(doubted - cost)
    for doubt in model.doubts[baseline] if name != baseline else ():
        cases.append((cost, np.where(differs | (doubt.about == "counters"), usd(doubt.route), base_cost)))
        unreported = unreported + (doubt.about == "counters") * np.abs(usd(doubt.route) - base_cost)
    # Whether a route's own charges are the bill, or only a report, is for its contract to say.
    for finding, named in model.fitted.findings:
        if finding.route in (name, baseline) and (charged := _as_charged(model, finding, named, usd)) is not None:
            cases.append(
                (charged if finding.route == name else cost, charged if finding.route == baseline else base_cost)
            )
    for share in (0.0, 1.0) if differs.any() and (demand.trace.calls["end"] == 0).any() else ():
        cases.append((np.where(differs, usd(replace(route, unlogged_read_share=share)), cost), base_cost))
    # The model is as far from the truth here as it is from the logged bill.
    for factor in (1 + model.logged_bill.error) ** np.array([-1, 1]) if model.logged_bill else ():
        cases += [(cost * factor, base_cost * factor), (cost, base_cost * factor ** (differs & (cost != base_cost)))]
    is_assumed = not demand.is_played or demand.rounds is not None
    cases.append((usd(route, is_assumed), usd(base, is_assumed)))

    costs, base_costs = np.transpose(cases, (1, 0, 2))
    # Where another case needs a rate that is unknown, the headline's value stands.
    costs, gaps = (np.where(np.isnan(each), each[0], each) for each in (costs, costs - base_costs))
    by_rule = {
        rule: usd(route.with_rules(refresh=refresh)) - usd(base.with_rules(refresh=refresh))
        if route != base
        else gaps[0]
        for rule, refresh in (("fixed", False), ("refreshed", True))
    }
    return _Estimates(costs, gaps, np.nan_to_num(unreported), gaps[-1], by_rule)


def _figures(model: ReplayModel, route: _Estimates, calls: Array, chosen: Array | None = None) -> dict[str, Any]:
    """A route's money over some workloads or all traffic, as far as it has prices. What cannot be known is None."""
    production = model.demand.production
    priced = ~np.isnan(route.gaps[0]) & (True if chosen is None else chosen)
    covered = float(calls[priced].sum() / (production.period_calls if chosen is None else calls[chosen].sum() or 1))
    cost, gap = route.costs[0, priced].sum(), route.gaps[0, priced].sum()
    known = bool(covered and route.unreported[priced].sum() <= MATERIAL * (cost - gap))
    # Whether the route saves or loses can turn on reuse that the sample does not show.
    gap_known = known and not gap < 0 < route.gap_if_reused[priced].sum() - MATERIAL * (cost - gap)
    month = 1.0 if production.calls_per_day else None
    thousand = 1000 / calls[priced].sum() if calls[priced].any() else None

    def amount(times: float | None, value: float, valid: bool = known) -> float | None:
        return round(float(times * value), 4) + 0.0 if times is not None and valid else None

    def span(times: float | None, cases: Array, least: float = 1.0) -> list[float | None] | None:
        ends = np.outer([cases[:, priced].min(axis=0).sum(), cases[:, priced].max(axis=0).sum()], [least, 1])
        return [amount(times, end, True) for end in (ends.min(), ends.max())] if times and covered else None

    by_rule = {rule: amount(month, gaps[priced].sum(), gap_known) for rule, gaps in route.gaps_by_rule.items()}
    return {
        "usd_per_1000_calls": amount(thousand, cost),
        "usd_per_1000_calls_range": span(thousand, route.costs),
        "gap_usd_per_1000_calls": amount(thousand, gap, gap_known),
        "gap_usd_per_1000_calls_range": span(thousand, route.gaps),
        "daily_usd": amount(month and 1 / production.traffic.days_per_month, cost),
        "monthly_usd": amount(month, cost),
        "monthly_usd_range": span(month, route.costs, production.share_seen),
        "monthly_gap_usd": amount(month, gap, gap_known),
        "monthly_gap_usd_range": span(month, route.gaps, production.share_seen),
        "monthly_gap_usd_fixed_lifetime": by_rule["fixed"],
        "monthly_gap_usd_refreshed_lifetime": by_rule["refreshed"],
        "priced_share": round(covered, 4),
    }


def _with_fixed(figures: dict[str, Any], fixed_usd: float, baseline_usd: float, traffic: Traffic) -> dict[str, Any]:
    """A route's figures for a day or a month, with what it costs whatever it serves."""
    for key, value in figures.items():
        if value is not None and key.startswith(("monthly", "daily")):
            added = (fixed_usd - baseline_usd * ("gap" in key)) / (traffic.days_per_month if key == "daily_usd" else 1)
            figures[key] = np.round(np.add(value, added), 4).tolist()
    return figures | {"fixed_monthly_usd": fixed_usd}


def _priced(
    model: ReplayModel, at: int, parts: dict[str, dict[str, Array]], estimates: dict[str, _Estimates], usd: Pricer
) -> Finding:
    """A finding with its part of the gap. Findings that share a part of one workload divide it by their calls."""
    of_cache = model.fitted.findings
    finding, named = of_cache[at]
    own, code = _calls_in(model, finding, named), CODES[finding.code]
    if code.parts and finding.route in parts:
        rivals = [one for one in of_cache if (one[0].route, CODES[one[0].code].parts) == (finding.route, code.parts)]
        shares = own[own > 0] / np.sum([_calls_in(model, *one) for one in rivals], axis=0)[own > 0]
        estimate = estimates[finding.route]
        monthly_usd = sum(float(parts[finding.route][part][own > 0] @ shares) for part in code.parts)
        is_suspected = finding.severity == "review" and not monthly_usd  # it is in the range, and not in the gap
        turns_on_reuse = ((estimate.gaps[0] < 0) & (estimate.gap_if_reused > 0))[own > 0].any()
        if is_suspected or turns_on_reuse or estimate.unreported[own > 0].any():
            return finding
    elif (charged := _as_charged(model, finding, named, usd)) is not None:
        monthly_usd = (charged - usd(model.routes[finding.route]))[own > 0].sum()
    else:
        return finding
    return finding.costing(monthly_usd if model.demand.production.calls_per_day else None)


def _calls_in(model: ReplayModel, finding: Finding, named: str | None) -> Array:
    """A finding's count of calls, for each workload and model that it is about."""
    lines = model.demand.lines
    of_model = named is None or lines.get_level_values("model") == shown_model(named)
    return (lines.get_level_values("workload").isin(finding.workloads) & of_model) * (finding.count or 1)


def _as_charged(model: ReplayModel, finding: Finding, named: str | None, usd: Pricer) -> Array | None:
    """A route's cost at the wrong rate that explains its charges. None for any other finding."""
    mix_up = finding.code == "cost_mispriced" and model.fitted.judged[finding.route, named or ""].charges.mix_up
    if not mix_up:
        return None
    route = model.routes[finding.route]
    charged = usd(replace(route, rates=[mix_up.of(one) for one in route.rates]))
    return np.where(_calls_in(model, finding, named) > 0, charged, usd(route))
