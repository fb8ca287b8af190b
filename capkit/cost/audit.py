"""A production log's caching and cost, from the log to findings and figures. Nothing is sent."""

from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from capkit.apis.usage import cached_share
from capkit.cache.calls import Seen
from capkit.cache.delivery import break_verdicts, wasted_write_verdicts
from capkit.cache.judge import judge
from capkit.cache.logged import Observed, observe_log
from capkit.cache.outcomes import CHANGED, FAILURES, NEVER_ASKED, UNREPORTED, delivers
from capkit.cache.verdicts import Verdict, to_findings
from capkit.config import Config
from capkit.config.costs import Traffic
from capkit.cost.arrivals import Arrivals
from capkit.cost.demand import volume
from capkit.cost.model import Scenario
from capkit.cost.totals import MOSTLY_COVERED, NEGLIGIBLE
from capkit.cost.what_if import WhatIf
from capkit.cost.working import choice_row
from capkit.files import StrPath
from capkit.findings import Finding, rank
from capkit.groups import grouped

_CALLS_PLOTTED = 4000  # of each route: the density curves simulate these many times over
_MANY_CHANCES = 10
_DENSER = np.logspace(-2, 2, 9)
_SCENARIOS = {
    "as asked": Scenario(),
    "refresh": Scenario(refresh=True),
    "fixed": Scenario(refresh=False),
    "short": Scenario(lifetime="short"),
    "long": Scenario(lifetime="long"),
}


class Audit(Struct, frozen=True):
    """What a log shows about caching and cost. `findings` and `routes` are safe to share."""

    findings: list[Finding]
    routes: dict[str, dict[str, Any]]
    calls: dict[str, list[Seen]]
    costs: dict[str, pd.DataFrame]  # by route: each call's USD a month (or a 1,000 calls) under each way of caching
    calls_per_day: float | None
    assumptions: list[str]
    left_out: Counter[str]
    simulated: bool

    def __repr__(self) -> str:
        return f"<Audit of {len(self.routes)} routes with {len(self.findings)} findings>"


def audit(log: StrPath | list[StrPath], config: Config | None = None) -> Audit:
    """Judge and price the calls in a production log, for each host, API and model."""
    config = config or Config()
    traffic = config.traffic or Traffic()
    observed = observe_log(log, config)
    calls_per_day, assumptions = _volume(observed, traffic)
    everything = [call for calls in observed.by_route.values() for call in calls]
    total = sum(observed.weights[call.row] for call in everything)
    period_calls = 1000 if calls_per_day is None else calls_per_day * traffic.days_per_month
    delivering = {(call.route, call.model) for call in everything if delivers(call)}

    findings, routes, costs = [], {}, {}
    for route, calls in observed.by_route.items():
        # A model that is known to take markers needs no second witness, nor one known to cache that had many chances.
        rule, chances = calls[0].ask.rule, sum(bool(call.warm_size and call.time_s) for call in calls)
        witnessed = any(other != route and model == calls[0].model for other, model in delivering)
        verdicts = judge(calls, witnessed or rule.automatic is False or (rule.documented and chances >= _MANY_CHANCES))
        verdicts += [*break_verdicts(calls), *wasted_write_verdicts(calls)]
        weights = _weights(calls, observed, max(1.0, (calls_per_day or 0) / total)) * period_calls / total
        costs[route] = table = _costs(calls, weights)
        verdicts += _unasked_verdicts(calls, table)
        findings += to_findings(
            verdicts, calls, _pricer(table, monthly=calls_per_day is not None), several_models=False
        )
        routes[route] = _figures(calls, table, observed.errors[route], monthly=calls_per_day is not None)
    return Audit(
        rank(findings),
        routes,
        observed.by_route,
        costs,
        calls_per_day,
        assumptions,
        observed.left_out,
        observed.simulated,
    )


def lifetime_choice(found: Audit) -> pd.DataFrame:
    """Five minutes or one hour? Each workload's cost at its real times with no cache, and with either lifetime."""
    rows = []
    for route, calls in found.calls.items():
        asked = [call for call in calls if call.ask.size and call.ask.rule.long_ttl_s and call.time_s is not None]
        for group in grouped(asked, lambda call: call.workload).values():
            sums = found.costs[route].loc[[call.row for call in group], ["uncached", "short", "long"]].sum(min_count=1)
            rows.append({"route": route} | choice_row(group, {str(name): usd for name, usd in sums.items()}))
    return pd.DataFrame(rows)


def density_curves(found: Audit) -> pd.DataFrame:
    """USD for 1,000 calls, delivered as asked, were the same calls to come closer together or further apart."""
    rows = []
    for route, calls in found.calls.items():
        if calls[0].time_s is None or not any(call.ask.size and call.rates for call in calls[:_CALLS_PLOTTED]):
            continue
        what_if = WhatIf(calls[:_CALLS_PLOTTED])
        for denser in _DENSER:
            for refresh in (True, False):
                usd = pd.Series(what_if.delivered(Scenario(refresh), denser)).mean()
                rows.append((route, refresh, denser, 1000 * usd))
    return pd.DataFrame(rows, columns=["route", "refresh", "times_as_dense", "usd_per_1000_calls"])


def _volume(observed: Observed, traffic: Traffic) -> tuple[float | None, list[str]]:
    calls = [call for found in observed.by_route.values() for call in found]
    times_s = [call.time_s for call in calls if call.time_s is not None]
    if len(times_s) < len(calls):
        unsure = "The log lacks times, so an expired entry cannot be told from a miss, and no lifetime is compared."
        return traffic.calls_per_day, [unsure, *volume(traffic, None)[1][: bool(traffic.calls_per_day)]]
    calls_per_day, notes = volume(traffic, Arrivals("the log", times_s, {}))
    if (weight := sum(observed.weights) / len(observed.weights)) > 1:
        notes.append(f"The log is a sample: each call stands for {weight:,.1f}, so real traffic is denser than this.")
        calls_per_day = traffic.calls_per_day or (calls_per_day and calls_per_day * weight)
    return calls_per_day, notes


def _weights(calls: list[Seen], observed: Observed, stretch: float) -> np.ndarray:
    """How many calls each stands for. A log stretched to a day starts cold once, not once for each of its lengths."""
    weights = {call.row: observed.weights[call.row] for call in calls}
    for first, *rest in grouped((call for call in calls if call.ask.size), lambda call: call.prompt.head_key).values():
        opens_the_log = (first.time_s or 0) - (calls[0].time_s or 0) < first.ask.rule.ttl_s
        if opens_the_log and first.prompt.head_size and rest and all(call.warm_size for call in rest):
            spared = weights[first.row] * (1 - 1 / stretch)
            weights[first.row] -= spared
            for call in rest:
                weights[call.row] += spared / len(rest)
    return np.array(list(weights.values()))


def _costs(calls: list[Seen], weights: np.ndarray) -> pd.DataFrame:
    """Each call's part of the period's cost: as billed, and under each other way of caching."""
    what_if = WhatIf(calls)
    usd = {"actual": what_if.actual, "uncached": what_if.uncached, "all read": what_if.all_read()}
    timed = calls[0].time_s is not None
    usd |= {name: what_if.delivered(one) if timed else np.nan * weights for name, one in _SCENARIOS.items()}
    mendable = timed and any(call.outcome in (NEVER_ASKED, CHANGED) for call in calls)
    usd["mended"] = what_if.delivered(Scenario(), mended=True) if mendable else usd["as asked"]
    usd["charged"] = np.array([call.charged_usd or np.nan for call in calls])
    silent = np.array([call.outcome == UNREPORTED for call in calls])
    usd["least"] = np.where(silent, usd["as asked" if timed else "all read"], what_if.actual)
    usd["most"] = np.where(silent, what_if.uncached, what_if.actual)
    table = pd.DataFrame(usd, index=[call.row for call in calls]).mul(weights, axis=0)
    return table.assign(calls=weights)


def _unasked_verdicts(calls: list[Seen], table: pd.DataFrame) -> list[Verdict]:
    """Workloads that never ask for caching, although a marker would have paid at their real times."""
    verdicts = []
    for group in grouped(
        (call for call in calls if call.outcome == NEVER_ASKED and call.ask.rule.automatic is False),
        lambda call: call.workload,
    ).values():
        sums = table.loc[[call.row for call in group]].sum(min_count=1)
        if sums["mended"] < 0.9 * sums["actual"]:
            message = "{count} calls never asked for caching, although their tools and system prompt repeat."
            verdicts.append(Verdict("cache_not_asked", "info", message, "Mark the end of the system prompt.", group))
    return verdicts


def _pricer(table: pd.DataFrame, *, monthly: bool) -> Callable[[Verdict], float | None]:
    """What a verdict's calls cost a month beyond what they would have cost without it."""

    def price(verdict: Verdict) -> float | None:
        by_route = any(call.outcome in FAILURES for call in verdict.calls)
        columns = {
            "cache_not_delivered": ("actual", "as asked"),
            "cache_partial": ("actual", "as asked"),
            "cache_never_read": ("actual", "as asked" if by_route else "uncached"),
            "cache_prefix_changed": ("actual", "mended"),
            "cache_ttl_downgraded": ("short", "as asked"),
            "cache_not_asked": ("actual", "mended"),
            "cost_mispriced": ("charged", "actual"),
        }.get(verdict.code)
        # Writes wasted on a changing prompt are priced once, in the finding that names the change.
        twice = verdict.code == "cache_never_read" and any(call.outcome == CHANGED for call in verdict.calls)
        if not monthly or columns is None or (twice and not by_route):
            return None
        rows = table.loc[[call.row for call in verdict.calls]]
        usd = (rows[columns[0]] - rows[columns[1]]).sum(min_count=1)
        return None if pd.isna(usd) else round(float(usd), 2)

    return price


def _figures(calls: list[Seen], table: pd.DataFrame, errors: int, *, monthly: bool) -> dict[str, Any]:
    """A route's figures for summary.json. Calls without counts are taken to cost what the others do."""
    priced = table[table["actual"].notna()]
    period_calls, priced_calls = float(table["calls"].sum()), float(priced["calls"].sum())
    covered = priced_calls >= MOSTLY_COVERED * period_calls
    sums = priced.sum(skipna=False) / (priced_calls or np.nan)
    known = covered and sums["most"] - sums["least"] <= NEGLIGIBLE * sums["most"]

    def per(count: float | None, column: str, valid: bool = covered) -> float | None:
        return round(float(count * sums[column]), 4) if count and valid and pd.notna(sums[column]) else None

    month = period_calls if monthly else None
    ttfts_s = [call.ttft_s for call in calls if call.ttft_s is not None]
    return {
        "calls": len(calls) + errors,
        "errors": errors,
        "asked": sum(bool(call.ask.way) for call in calls),
        "cached_share": cached_share(call.usage for call in calls),
        "ttft_p50_s": median(ttfts_s) if ttfts_s else None,
        "usd_per_1000_calls": per(1000, "least", known),
        "usd_per_1000_calls_range": [per(1000, "least"), per(1000, "most")] if covered else None,
        "monthly_usd": per(month, "least", known),
        "monthly_usd_range": [per(month, "least"), per(month, "most")] if covered and monthly else None,
        "monthly_usd_as_asked": per(month, "as asked"),
        "monthly_usd_uncached": per(month, "uncached"),
    }
