"""From the cost of each row to the figures of a route: means by production's weights, ranges and the working."""

from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from capkit.cost.model import CostModel, Expected, Scenario, uncached
from capkit.cost.profiles import Flags, Floats, Profile

MOSTLY_COVERED = 0.95  # of production; below this a total would mislead
NEGLIGIBLE = 0.05  # of the baseline's cost: an unknown this small does not void the estimate


class Priced(Struct, frozen=True):
    """One route's expected costs, row by row, beside the baseline's."""

    profile: Profile
    expected: Expected
    weights: Floats  # share of production; rows that could not be priced pass theirs to their like
    gaps: Floats  # USD a call more than the baseline; zero for a row that could not be priced
    parts: dict[str, Floats]
    other_gaps: dict[str, Floats]  # under other assumptions
    other_costs: dict[str, Floats]
    strata: NDArray[np.intp]  # rows of one workload and model share a number


def price_route(
    model: CostModel, profile: Profile, baseline: Profile, strata: NDArray[np.intp], unverified: set[int]
) -> Priced:
    """Price a route under the headline's assumptions, and under each that could reasonably replace them."""
    expected, base = model.expected(profile), model.expected(baseline)
    priced = np.isfinite(expected.total_usd - base.total_usd)
    wanted = model.layers.weights
    have = np.bincount(strata, wanted * priced)
    weights = (
        wanted * priced * np.divide(np.bincount(strata, wanted), have, out=np.zeros_like(have), where=have > 0)[strata]
    )

    doubted = profile.honours_long.copy()
    doubted[list(unverified)] = False
    others = {
        "fixed": (profile, Scenario(refresh=False)),
        "refresh": (profile, Scenario(refresh=True)),
        "reused": (profile, Scenario(reused=True)),
        "uncached": (uncached(profile, profile.unreported), Scenario()),
        "downgraded": (replace(profile, honours_long=doubted), Scenario()),
    }
    costs, gaps = {}, {}
    for name, (changed, scenario) in others.items():
        costs[name] = _filled(model.expected(changed, scenario).total_usd, expected.total_usd)
        against = costs[name] if profile is baseline else model.expected(baseline, scenario).total_usd
        gaps[name] = _filled(costs[name] - against, expected.total_usd - base.total_usd)
    parts = {name: np.nan_to_num(part) for name, part in model.gap_parts(baseline, profile).items()}
    headline_gaps = np.nan_to_num(expected.total_usd - base.total_usd)
    return Priced(profile, expected, weights, headline_gaps, parts, gaps, costs, strata)


def figures(model: CostModel, route: Priced, baseline: Priced, rows: Flags) -> dict[str, Any]:
    """A route's money over some rows, for summary.json. What cannot be known is None."""
    share = float(model.layers.weights[rows].sum())
    weights, base_weights = route.weights * rows, baseline.weights * rows
    covered = float(weights.sum()) / share if share else 0.0
    base_cost = float(base_weights @ np.nan_to_num(baseline.expected.total_usd))
    gap = float(weights @ route.gaps)
    gaps = {name: float(weights @ other) for name, other in route.other_gaps.items()}
    costs = {name: float(base_weights @ baseline.other_costs[name]) + gaps[name] for name in gaps}
    if route is not baseline:  # the baseline's own unknowns are not this route's
        for name in ("uncached", "downgraded"):
            costs[name] = base_cost + gaps[name]
    error = _sampling_error(route.gaps, weights, route.strata)
    base_swing = float(base_weights @ baseline.other_costs["uncached"]) - base_cost
    swing = abs(costs["uncached"] - base_cost - gap) + abs(base_swing)
    ranged = covered >= MOSTLY_COVERED
    known = ranged and swing <= NEGLIGIBLE * base_cost
    # Whether the route saves or loses can turn on reuse that the sample does not show.
    gap_known = known and not (gap < 0 and gaps["reused"] > NEGLIGIBLE * base_cost)
    if baseline.profile.unreported[rows].any() and route is not baseline:
        gaps["baseline uncached"] = gap - base_swing

    def per(calls: float | None, usd: float, valid: bool = known) -> float | None:
        return round(calls * usd, 4) + 0.0 if calls is not None and valid else None

    def span(calls: float | None, values: list[float], least: float = 1.0) -> list[float | None] | None:
        values = [*values, *(value * least for value in values)]
        return [per(calls, min(values), True), per(calls, max(values), True)] if calls is not None and ranged else None

    month, thousand = model.demand.calls_per_month, 1000 / share if share else None
    cost_values, gap_values = [base_cost + gap, *costs.values()], [gap - error, gap + error, *gaps.values()]
    return {
        "usd_per_1000_calls": per(thousand, base_cost + gap),
        "usd_per_1000_calls_range": span(thousand, cost_values),
        "gap_usd_per_1000_calls": per(thousand, gap, gap_known),
        "gap_usd_per_1000_calls_range": span(thousand, gap_values),
        "daily_usd": per(model.demand.calls_per_day, base_cost + gap),
        "monthly_usd": per(month, base_cost + gap),
        "monthly_usd_range": span(month, cost_values, model.demand.share_seen),
        "monthly_gap_usd": per(month, gap, gap_known),
        "monthly_gap_usd_range": span(month, gap_values, model.demand.share_seen),
        "monthly_gap_usd_fixed_lifetime": per(month, gaps["fixed"], gap_known),
        "monthly_gap_usd_refreshed_lifetime": per(month, gaps["refresh"], gap_known),
        "priced_share": round(covered, 4),
    }


def mean(values: Floats, weights: Floats) -> float:
    """The mean over the rows that have weight; NaN if none has."""
    rows = weights > 0
    return float(values[rows] @ weights[rows] / weights[rows].sum()) if rows.any() else float("nan")


def _filled(values: Floats, otherwise: Floats) -> Floats:
    """Where another assumption needs a rate that is unknown, the headline's value stands."""
    return np.nan_to_num(np.where(np.isfinite(values), values, otherwise))


def _sampling_error(gaps: Floats, weights: Floats, strata: NDArray[np.intp]) -> float:
    """About the 95% margin of the weighted sum, from how much rows differ within their workload and model."""
    totals = np.bincount(strata, weights)
    means = np.bincount(strata, weights * gaps) / np.where(totals > 0, totals, 1)
    return 2 * float(np.linalg.norm(weights * (gaps - means[strata])))
