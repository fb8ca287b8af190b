"""A production log's caching and cost, from the log to findings and figures. Nothing is sent."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cache.findings import Verdict, describe, to_findings, verdicts
from capkit.cache.judge import Judged
from capkit.cache.model import Behaviour
from capkit.cache.tokens import count_tokens, rule_for, rule_from
from capkit.config import Config
from capkit.config.costs import Traffic
from capkit.cost.demand import Demand, demand_of, with_counts
from capkit.cost.logged import MATERIAL, billed_usd, changed_prompts, judge_log
from capkit.cost.model import RouteModel, line_costs
from capkit.cost.production import Production, production_of
from capkit.cost.study import gap_parts
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.findings import CODES, Finding, rank
from capkit.groups import grouped
from capkit.logs.tracing import Traced, trace_logs
from capkit.prices import freeze_prices
from capkit.trace import MOSTLY, Array, Trace

WASTED_WRITES = 5  # with fewer, a log may simply have ended before the first read


class Served(Struct, frozen=True):
    """One host, API and model in a log."""

    judged: Judged
    demand: Demand
    ids: Array  # of the demand's calls
    model: RouteModel  # as it behaved
    billed: Array  # USD in the period by workload, as are the findings' prices

    @property
    def as_asked(self) -> RouteModel:
        """The same route, had it delivered the caching that was asked for."""
        return replace(self.model, behaviours=[Behaviour(ttl_s=one.ttl_s) for one in self.model.behaviours])

    def usd(self, model: RouteModel) -> Array:
        """The period's cost by workload."""
        return line_costs(self.demand, model)["total_usd"].to_numpy()


class Audit(Struct, frozen=True):
    """What a log shows about caching and cost. `findings` and `routes` are safe to share."""

    findings: list[Finding]
    routes: dict[str, dict[str, Any]]
    served: dict[str, Served]
    production: Production
    left_out: Counter[str]
    simulated: bool

    def __repr__(self) -> str:
        return f"<Audit of {len(self.routes)} routes with {len(self.findings)} findings>"

    @property
    def behaviours(self) -> pd.DataFrame:
        """One row for each route, workload and way of streaming that asks for caching, in words."""
        lines = []
        for route, served in self.served.items():
            judged = served.judged
            asking = np.bincount(judged.evidence.trace.calls["group"][judged.evidence.asked.stored > 0])
            for at in np.flatnonzero(asking):
                words = "unknown" if at in judged.unknown else "; ".join(describe(judged.behaviours[at]))
                lines.append(
                    (
                        route,
                        judged.groups[at].workload,
                        judged.groups[at].stream,
                        asking[at],
                        words or "caches as asked",
                    )
                )
        return pd.DataFrame(lines, columns=["route", "workload", "stream", "calls", "behaviour"])


def audit(log: StrPath | list[StrPath], config: Config | None = None) -> Audit:
    """Judge and price the calls in a production log, for each host, API and model."""
    config = config or Config()
    traced = trace_logs(log)
    if not (traced.trace.calls["input_tokens"] > 0).any():
        raise CapkitError(
            f"{log}: no successful call in it has token counts, so nothing shows what was cached. Export the log with "
            "its responses or their usage, or replay a sample of it with replay.ipynb."
        )
    production = production_of(replace(config.traffic or Traffic(), workloads={}), traced.trace, None)
    served = dict(sorted(_serve(traced, production, config)))
    findings = [finding for one in served.values() for finding in _findings(one, served)]
    routes = {name: _figures(one, traced.errors[name]) for name, one in served.items()}
    return Audit(rank(findings), routes, served, production, traced.left_out, traced.simulated)


def _serve(traced: Traced, production: Production, config: Config) -> Iterator[tuple[str, Served]]:
    trace, ids = traced.trace, np.array(traced.ids, object)
    by_model = grouped(range(len(trace.groups)), lambda at: trace.groups[at].model)
    rules = {
        model: rule_from(model, trace.calls[np.isin(trace.calls["group"], own)]) for model, own in by_model.items()
    }
    trace = replace(trace, rules=[rule_for(group, rules[group.model], production.traffic) for group in trace.groups])
    filled, density = with_counts(trace, trace)
    trace = replace(filled, tokens=count_tokens([trace], trace, density))
    models = {model: model for model in rules if model or len(rules) == 1}
    prices = {host: freeze_prices(config, {"": models}, {"": host})[""] for host in set(traced.hosts.values())}
    # Snapshots of one model share a route, and so a verdict.
    named = {group.route: group.model for group in trace.groups}
    rates = [prices[traced.hosts[group.route]].get(group.model) for group in trace.groups]
    trace = replace(trace, groups=[group._replace(model=named[group.route]) for group in trace.groups])
    for _, judged in judge_log(trace, rates, ids):
        own = judged.evidence.trace
        demand = demand_of(
            production, own, is_logged=True, share=float(own.calls["weight"].sum() / trace.calls["weight"].sum())
        )
        model = RouteModel(judged.behaviours, own.rules, judged.rates)
        yield judged.route, Served(judged, demand, judged.ids[demand.order], model, _billed(judged, demand, model))


def _billed(judged: Judged, demand: Demand, model: RouteModel) -> Array:
    """The logged tokens' cost by workload. If the log is stretched, the model says what that does to the cold starts."""
    usd, calls = billed_usd(judged)[demand.order], demand.trace.calls
    counted = demand.by_line(~np.isnan(usd))
    billed = demand.by_line(np.nan_to_num(usd)) * demand.by_line(np.ones(len(usd))) / np.where(counted, counted, np.nan)
    if demand.is_played and not np.allclose(demand.rounds, 1):
        once = replace(
            demand,
            trace=_at_logged_times(demand.trace, judged.evidence.trace, demand.order),
            rounds=np.ones(len(calls)),
        )
        billed += (line_costs(demand, model)["total_usd"] - line_costs(once, model)["total_usd"]).to_numpy()
    return billed


def _at_logged_times(rescaled: Trace, logged: Trace, order: Array) -> Trace:
    calls = rescaled.calls[np.argsort(order)]
    calls["time_s"] = logged.calls["time_s"]
    return replace(rescaled, calls=calls)


def _findings(served: Served, others: dict[str, Served]) -> list[Finding]:
    judged, demand = served.judged, served.demand
    trace, rule = judged.evidence.trace, judged.evidence.trace.rules[0]
    # With no clock, any miss may be an expiry, unless the markers never arrived or another route caches this model.
    witnessed = (trace.is_timed and rule.ttl_documented) or judged.evidence.asked.stores_less.any()
    witnessed |= any(
        one is not served
        and one.judged.groups[0].model == judged.groups[0].model
        and (one.judged.evidence.read > TEMPLATE_TOKENS).any()
        for one in others.values()
    )
    changed = changed_prompts(demand, served.model, judged.route, served.ids)
    advice = list(_advice(served, {workload for finding in changed for workload in finding.workloads}))
    found = to_findings(judged, verdicts(judged, bool(witnessed)), name_model=False)
    parts = gap_parts(served.as_asked, served.model, served.usd) if found else {}
    if parts:  # The counters know better than the fit how much was lost.
        parts["cache delivery"] = served.billed - served.usd(served.as_asked) - parts["cache lifetime"]
        parts["charges"] = demand.by_line(
            np.where(judged.charges.wrong, trace.calls["charged_usd"] - billed_usd(judged), 0)[demand.order]
        )
    priced = [
        (finding, parts.get("charges" if finding.code == "cost_mispriced" else CODES[finding.code].part or ""))
        for finding in found
    ]
    priced += [
        (finding, saving) for verdict, saving in advice for finding in to_findings(judged, [verdict], name_model=False)
    ]
    names = demand.lines.get_level_values("workload")
    for finding, usd in priced:
        monthly_usd = (
            np.nan if usd is None or finding.code == "price_differs" else usd[names.isin(finding.workloads)].sum()
        )
        known = demand.production.calls_per_day and not np.isnan(monthly_usd)
        changed.append(replace(finding, monthly_usd=round(float(monthly_usd), 2)) if known else finding)
    return changed


def _advice(served: Served, changing: set[str]) -> Iterator[tuple[Verdict, Array | None]]:
    """Workloads that pay for writes which nothing reads, or never ask although a marker would pay, with the saving."""
    judged, model = served.judged, served.model
    calls, asked = judged.evidence.trace.calls, judged.evidence.asked

    def saving(**changes: Any) -> Array:
        return served.billed - served.usd(
            replace(model, behaviours=[replace(one, **changes) for one in model.behaviours])
        )

    for workload, groups in grouped(range(len(judged.groups)), lambda at: judged.groups[at].workload).items():
        own, line = judged.calls_of(groups), served.demand.line_of[groups[0]]
        if any(judged.fits[at].severity for at in groups) or (calls["cache_read_tokens"][own] > TEMPLATE_TOKENS).any():
            continue
        if (writers := own & (calls["cache_write_tokens"] > 0)).sum() >= WASTED_WRITES:
            repeats = len(np.unique(asked.play.longest()[own])) < own.sum()
            cause, remedy = (
                ("the log holds no prompts that would say why", "Log whole requests for a while.")
                if not calls["end"][own].any()
                else ("our own prompt changes on every call", CODES["cache_prefix_changed"].remedy)
                if workload in changing
                else ("entries expire before the next call", "Ask for the longer lifetime, or drop the marker.")
                if repeats
                else (
                    "no prefix is ever sent twice",
                    "Move the marker to the end of the part that calls share, or drop it.",
                )
            )
            message = f"The cache is written and never read, which costs more than not caching: {cause}."
            usd = None if workload in changing else saving(stored_share=0, read_share=0)
            yield Verdict("cache_never_read", "review", message, groups, writers, remedy), usd
        elif model.rules[0].caches == "at markers" and not calls["markers"][own].any() and calls["end"][own].any():
            if served.demand.is_played and (usd := saving(added=("system",)))[line] > MATERIAL * served.billed[line]:
                message = "These calls never ask for caching, although their tools and system prompt repeat."
                yield Verdict("cache_not_asked", "info", message, groups, own), usd


def _figures(served: Served, errors: int) -> dict[str, Any]:
    """A route's figures for summary.json. Calls without counts are taken to cost what the others do."""
    judged, demand = served.judged, served.demand
    calls, asked = judged.evidence.trace.calls, judged.evidence.asked
    line_calls = demand.by_line(np.ones(len(calls)))
    priced = ~np.isnan(served.billed)
    covered = demand.by_line(~np.isnan(billed_usd(judged))[demand.order]).sum() >= MOSTLY * line_calls.sum()
    uncached = served.usd(
        replace(served.model, behaviours=[Behaviour(read_share=0, stored_share=0)] * len(judged.groups))
    )
    as_asked = served.usd(served.as_asked)
    silent = np.isin(np.arange(len(priced)), demand.line_of[list(judged.unknown)])
    least, most = np.where(silent, as_asked, served.billed), np.where(silent, uncached, served.billed)
    known = covered and (most - least)[priced].sum() <= MATERIAL * most[priced].sum()
    month = float(line_calls.sum()) if demand.production.calls_per_day else None

    def per(count: float | None, usd: Array, valid: bool = bool(covered)) -> float | None:
        amount = count * usd[priced].sum() / line_calls[priced].sum() if count and valid else np.nan
        return None if np.isnan(amount) else round(float(amount), 4)

    counted = ~np.isnan(calls["cache_read_tokens"]) & (calls["input_tokens"] > 0)
    shares = [calls[name][counted].sum(dtype=float) for name in ("cache_read_tokens", "input_tokens")]
    ttfts_s = calls["ttft_s"][~np.isnan(calls["ttft_s"])]
    is_modelled = bool(covered and demand.is_played and (calls["end"] > 0).any())
    return {
        "calls": len(calls) + errors,
        "errors": errors,
        "asked": int((calls["markers"].any(axis=1) | (asked.stored > 0)).sum()),
        "cached_share": float(shares[0] / shares[1]) if counted.any() else None,
        "ttft_p50_s": round(float(np.median(ttfts_s)), 6) if len(ttfts_s) else None,
        "usd_per_1000_calls": per(1000, least, known),
        "usd_per_1000_calls_range": [per(1000, least), per(1000, most)] if covered else None,
        "monthly_usd": per(month, least, known),
        "monthly_usd_range": [per(month, least), per(month, most)] if covered and month else None,
        "monthly_usd_as_asked": per(month, as_asked, is_modelled),
        "monthly_usd_uncached": per(month, uncached),
        "model_error": round(float(served.usd(served.model)[priced].sum() / served.billed[priced].sum() - 1), 4)
        if is_modelled and known and served.billed[priced].any()
        else None,
    }
