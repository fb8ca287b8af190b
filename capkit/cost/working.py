"""The working behind a replay's cost figures, laid out so that a reader can redo it by hand."""

from collections.abc import Iterable
from statistics import median

import numpy as np
import pandas as pd
from msgspec.structs import replace

from capkit.cache.calls import Seen, first_pass
from capkit.config.costs import RATE_NAMES
from capkit.cost.model import INPUT, LONG_WRITE, OUTPUT, PARTS, READ, WRITE, CostModel, Scenario, uncached
from capkit.cost.study import Study
from capkit.cost.totals import Priced, mean
from capkit.groups import grouped
from capkit.prices import Rates, break_even_hit_rate
from capkit.text import duration

DENSITIES = np.logspace(1, 6, 21)  # calls a day


def working(study: Study) -> pd.DataFrame:
    """From the price of one call to the cost of a month, a column for each route. Without traffic: of 1,000 calls."""
    demand = study.model.demand
    calls = demand.calls_per_day or 1000.0
    period = "per 1,000 calls" if demand.calls_per_day is None else "a day"
    baseline = study.priced[study.run.baseline]
    # The prefix is the baseline's on every route, so that the columns price the same tokens.
    prefix = np.nan_to_num(baseline.profile.readable)
    size = mean(prefix, baseline.weights)
    columns = {}
    for name, route in study.priced.items():
        weights, expected, prices = route.weights, route.expected, route.profile.prices
        readable = route.profile.readable
        written = expected.missed * route.profile.pays_to_write
        reads, writes = (
            calls * mean(tokens, weights) / size if size else 0.0 for tokens in (readable - expected.missed, written)
        )
        read_usd, write_usd = (
            calls * mean(usd, weights) for usd in (expected.usd[:, READ], written * _write_price(route))
        )
        total_usd = calls * mean(expected.total_usd, weights)
        plain = max(0.0, calls - reads - writes) if size else 0.0
        plain_price = mean(prefix * prices[:, INPUT], weights)
        output_usd = calls * mean(expected.usd[:, OUTPUT], weights)
        lines = {
            f"calls {period}" if demand.calls_per_day else "calls": calls,
            "input tokens a call": mean(route.profile.input, weights),
            "of which the reusable prefix": size,
            "USD for the prefix, uncached": plain_price,
            "USD for the prefix, read": read_usd / reads if reads else mean(prefix * prices[:, READ], weights),
            "USD for the prefix, written": write_usd / writes if writes else mean(prefix * prices[:, WRITE], weights),
            f"writes {period}": writes,
            f"reads {period}": reads,
            f"uncached sends {period}": plain,
            f"USD {period}: writes": write_usd,
            f"USD {period}: reads": read_usd,
            f"USD {period}: uncached sends": plain * plain_price,
            f"USD {period}: other input and fees": total_usd - write_usd - read_usd - plain * plain_price - output_usd,
            f"USD {period}: output": output_usd,
            f"USD {period}": total_usd,
        }
        if demand.calls_per_day is not None:
            lines["USD a month"] = total_usd * demand.traffic.days_per_month
        if study.routes[name]["usd_per_1000_calls"] is None:  # never show working for a figure that is not stated
            lines = {line: value if place < 3 else np.nan for place, (line, value) in enumerate(lines.items())}
        columns[name] = lines
    return pd.DataFrame(columns).rename_axis("step")


def gap_parts(study: Study) -> pd.DataFrame:
    """Each route's gap to the baseline and its parts, a month or for 1,000 calls."""
    calls = study.model.demand.calls_per_month or 1000
    rows = []
    for name, route in list(study.priced.items())[1:]:
        if study.routes[name]["gap_usd_per_1000_calls"] is not None:
            parts = {part: calls * float(route.weights @ route.parts[part]) for part in PARTS}
            rows.append({"route": name, **parts, "gap": sum(parts.values())})
    return pd.DataFrame(rows)


def lifetime_rules(study: Study) -> pd.DataFrame:
    """Each route's cost with the lifetime refreshed on each read, and with it fixed from the write."""
    calls, baseline = study.model.demand.calls_per_month or 1000, study.priced[study.run.baseline]
    rows = []
    for rule, words in (("refresh", "restarts on each read"), ("fixed", "runs from the write")):
        for name, route in study.priced.items():
            if study.routes[name]["gap_usd_per_1000_calls"] is not None:
                gap = calls * float(route.weights @ route.other_gaps[rule])
                cost = calls * float(baseline.weights @ baseline.other_costs[rule]) + gap
                rows.append({"the lifetime": words, "route": name, "cost": cost, "gap": gap})
    return pd.DataFrame(rows)


def lifetime_choice(study: Study) -> pd.DataFrame:
    """Five minutes or one hour? Each workload's cost on the baseline with no cache, and with either lifetime."""
    model, baseline = study.model, study.priced[study.run.baseline]
    calls = model.demand.calls_per_month or 1000
    everything = np.ones(len(baseline.weights), dtype=bool)
    costs = {
        "uncached": model.expected(uncached(baseline.profile, everything)).total_usd,
        "short": model.expected(baseline.profile, Scenario(lifetime="short")).total_usd,
        "long": model.expected(baseline.profile, Scenario(lifetime="long")).total_usd,
    }
    rows = []
    asked = [call for call in first_pass(study.calls[study.run.baseline]) if call.ask.size and call.ask.rule.long_ttl_s]
    for group in grouped(asked, lambda call: (call.workload, call.model)).values():
        places = [
            call.row for call in group if baseline.weights[call.row] and not baseline.profile.unreported[call.row]
        ]
        if places:
            rows.append(
                choice_row(
                    group, {name: calls * float(baseline.weights[places] @ usd[places]) for name, usd in costs.items()}
                )
            )
    return pd.DataFrame(rows)


def choice_row(calls: list[Seen], costs_usd: dict[str, float]) -> dict[str, object]:
    """One workload's costs under `uncached`, `short` and `long`, the cheapest, and the hit rates that break even."""
    rule, rates = calls[0].ask.rule, calls[0].rates
    names = {"uncached": "no cache", "short": duration(rule.ttl_s), "long": duration(rule.long_ttl_s or 0)}
    known = {name: usd for name, usd in costs_usd.items() if not np.isnan(usd)}
    return {
        "workload": calls[0].workload,
        "asks for": names["long" if any(call.ask.long_size for call in calls) else "short"],
        "no cache": costs_usd["uncached"],
        "usual lifetime": costs_usd["short"],
        "longer lifetime": costs_usd["long"],
        "cheapest": names[min(known, key=known.__getitem__)] if known else None,
        "break-even, usual": rates and break_even_hit_rate(rates),
        "break-even, longer": rates and break_even_hit_rate(rates, long=True),
    }


def density_curves(study: Study) -> pd.DataFrame:
    """USD for 1,000 calls on each route as traffic goes from sparse to dense, under both lifetime rules."""
    demand = study.model.demand
    traffic = replace(demand.traffic, arrivals="random", writes_per_day=None)
    rows = []
    for calls_per_day in DENSITIES:
        model = CostModel(
            study.model.layers, replace(demand, traffic=traffic, calls_per_day=calls_per_day, arrivals=None)
        )
        for name, route in study.priced.items():
            for refresh in (True, False) if study.routes[name]["usd_per_1000_calls"] is not None else ():
                usd = 1000 * mean(model.expected(route.profile, Scenario(refresh)).total_usd, route.weights)
                rows.append((name, refresh, calls_per_day, usd))
    return pd.DataFrame(rows, columns=["route", "refresh", "calls_per_day", "usd_per_1000_calls"])


def ttft_gap_s(calls: Iterable[Seen]) -> float | None:
    """The median of how much later than the baseline a route's first token comes, on streams if there are any."""
    pairs = [(call, call.baseline.ttft_s) for call in calls if call.baseline and not call.repeat]
    gaps = [(call.stream, call.ttft_s - base_s) for call, base_s in pairs if call.ttft_s and base_s]
    gaps_s = [gap_s for stream, gap_s in gaps if stream] or [gap_s for _, gap_s in gaps]
    return median(gaps_s) if gaps_s else None


def price_table(by_route: dict[str, list[Seen]]) -> pd.DataFrame:
    """The frozen prices of each route and model, in USD per million tokens, and where they came from."""
    rows = []
    for route, calls in by_route.items():
        for model, rates in {call.model: call.rates for call in calls}.items():
            amounts = {name: getattr(rates, name, None) for name in (*RATE_NAMES, "fee_percent")}
            rows.append({"route": route, "model": model, **amounts, "source": _source(rates)})
    return pd.DataFrame(rows)


def _source(rates: Rates | None) -> str:
    if rates is None:
        return "No price is known. Give it under `[prices]`."
    origin = ", ".join(filter(None, [f"{rates.source} {rates.version}".strip(), rates.priced_as, rates.date]))
    tiers = [
        f"Above {tier.above_tokens:,} tokens, input costs {tier.input_factor:g} times as much." for tier in rates.tiers
    ]
    return " ".join([f"{origin}.", *tiers, *rates.notes])


def _write_price(route: Priced) -> np.ndarray:
    """Each row's mean price for a written token, over both lifetimes."""
    tokens, usd = (values[:, WRITE] + values[:, LONG_WRITE] for values in (route.expected.tokens, route.expected.usd))
    return np.divide(usd, tokens, out=np.zeros_like(usd), where=tokens > 0)
