"""Fit the route that served a log, and price what it billed."""

import numpy as np
from msgspec.structs import replace

from capkit.cache.charges import priced, reported_bill
from capkit.cache.evidence import Evidence
from capkit.cache.judge import Judged, judge
from capkit.cache.model import Behaviour
from capkit.changes import KEY_ORDER, OTHER, TIMESTAMP, TOOL_ORDER
from capkit.cost.demand import Demand
from capkit.cost.model import RouteModel, line_costs
from capkit.findings import CODES, MAX_EXAMPLES, Finding
from capkit.groups import grouped
from capkit.prices import Rates
from capkit.trace import Array, Trace

UNSURE_S = 10.0  # how long a write may take to become readable, where a log has no time to first token
MATERIAL = 0.05  # of a cost: a smaller saving is no finding, and a smaller doubt does not void a figure
NEVER_REUSED = 0.98  # of a workload's prompts: ids that are this new are not tenants, and the rest are retries


def judge_log(trace: Trace, rates: list[Rates | None], ids: Array | None = None) -> list[tuple[list[int], Judged]]:
    """Judge each host, API and model in a trace. Each comes with the numbers of its groups."""
    judged = []
    for (route, _), groups in grouped(
        range(len(trace.groups)), lambda at: (trace.groups[at].route, trace.groups[at].model)
    ).items():
        part = trace if len(groups) == len(trace.groups) else trace.of_groups(groups)
        everything = np.ones(len(part.calls), bool)
        evidence = Evidence(
            part, np.zeros(len(part.calls), np.int32), np.nan_to_num(part.calls["ttft_s"], nan=UNSURE_S)
        )
        own_ids = everything if ids is None else ids[np.isin(trace.calls["group"], groups)]
        judged.append((groups, judge(route, evidence, own_ids, everything, [rates[at] for at in groups], everything)))
    return judged


def billed_usd(judged: Judged) -> Array:
    """What each call's logged tokens cost. NaN where it has no counts or no price."""
    checked = judged.evidence.check(judged.behaviours)
    return np.sum(priced(judged.evidence.trace, reported_bill(checked, completed=True), judged.rates), axis=0)


def changed_prompts(demand: Demand, route: RouteModel, name: str, ids: Array | None = None) -> list[Finding]:
    """Where the application's own prompts change by accident, priced by playing the trace with that part held still."""
    trace, calls = demand.trace, demand.trace.calls
    changed = np.flatnonzero(calls["change"] >= 0)
    line, findings = demand.line_of[calls["group"]], []
    for own, change in np.unique(np.column_stack([line[changed], calls["change"][changed]]), axis=0).tolist():
        segment, path, kind = trace.changes[change]
        chosen = (line == own) & (calls["end"] > 0)
        broken = np.flatnonzero(chosen & (calls["change"] == change))
        opening = _opening(trace, segment)
        if kind == OTHER or len(broken) < 2:
            continue
        # A prompt for each tenant differs by a name, an id or a setting too, but it comes back.
        conversations = np.unique(np.column_stack([opening, calls["conversation"]])[chosen], axis=0)
        is_new = len(np.unique(conversations[:, 0])) >= NEVER_REUSED * len(conversations)
        if kind not in (TIMESTAMP, TOOL_ORDER, KEY_ORDER) and not is_new:
            continue
        steady = replace(demand, trace=_held_still(trace, chosen, opening))
        now, then = (line_costs(one, route)[["read_tokens", "total_usd"]].iloc[own] for one in (demand, steady))
        if then["read_tokens"] <= now["read_tokens"] or then["total_usd"] > (1 - MATERIAL) * now["total_usd"]:
            continue
        rows = () if ids is None else tuple(ids[broken].tolist())
        saving_usd = round(now["total_usd"] - then["total_usd"], 2)
        findings.append(
            Finding(
                "cache_prefix_changed",
                name,
                "review",
                f"Our own prompt changes before its cached part ends: the first difference is {kind}, in the {segment} "
                "segment. No route could cache past it.",
                len(broken),
                int(chosen.sum()),
                path,
                saving_usd if demand.production.calls_per_day and not np.isnan(saving_usd) else None,
                CODES["cache_prefix_changed"].remedy,
                rows[:MAX_EXAMPLES],
                (demand.lines[own][0],),
                rows=rows,
            )
        )
    return findings


def _opening(trace: Trace, segment: str) -> Array:
    """Each call's prefix up to the end of the part that changed: its head, or its first marker among the messages."""
    calls = trace.calls
    later = np.where(calls["markers"] > calls["head"][:, None], calls["markers"], calls["end"][:, None]).min(axis=1)
    return later if segment == "messages" else calls["head"]


def _held_still(trace: Trace, chosen: Array, opening: Array) -> Trace:
    """The trace in which the chosen calls all start as the first of them does."""
    calls, parent = trace.calls.copy(), trace.parent.copy()
    first = calls[chosen][np.argmin(opening[chosen])]
    steady = opening[chosen].min()
    parent[np.isin(parent, opening[chosen]) & (np.arange(len(parent)) > steady)] = steady
    for name in ("markers", "head", "tools"):
        own = calls[name][chosen]
        within = (opening[chosen] >= own.T).T & (own > 0)
        calls[name][chosen] = np.where(within, np.where(first[name] <= steady, first[name], steady), own)
    return replace(trace, calls=calls, parent=parent)


def as_logged(trace: Trace, judged: list[tuple[list[int], Judged]], rates: list[Rates | None]) -> RouteModel:
    """The model of whatever served each group of a log."""
    behaviours = [Behaviour()] * len(trace.groups)
    for groups, one in judged:
        for at, behaviour in zip(groups, one.behaviours, strict=True):
            behaviours[at] = behaviour
    return RouteModel(behaviours, trace.rules, rates)
