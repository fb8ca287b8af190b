"""What a log's own counters show: the route that served it, what that billed, and prompts that change by accident."""

from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cache.charges import reported_bill, total_usd
from capkit.cache.evidence import Evidence
from capkit.cache.findings import describe
from capkit.cache.judge import Judged, judge
from capkit.cache.model import Behaviour
from capkit.changes import KEY_ORDER, OTHER, TIMESTAMP, TOOL_ORDER
from capkit.cost.demand import Demand, unweighed
from capkit.cost.model import RouteModel, line_costs
from capkit.cost.production import Production
from capkit.findings import CODES, MAX_EXAMPLES, Finding
from capkit.groups import grouped
from capkit.prices import Rates
from capkit.trace import Array, Trace

FITTED_CALLS = 50_000  # of a replay's log: the fit plays them some sixty times, and more would show nothing new
UNSURE_S = 10.0  # how long a write may take to become readable, where a log has no time to first token
MATERIAL = 0.05  # of a cost: a smaller saving is no finding, and a smaller doubt does not void a figure
NEVER_REUSED = 0.98  # of a workload's prompts: ids that are this new are not tenants, and the rest are retries


class LoggedBill(NamedTuple):
    """What a log's calls were billed, and what the model makes of them on the route that served them."""

    billed_usd: float
    modelled_usd: float
    departures: list[str]  # of that route from what was asked, in words
    ttls_s: dict[str, float | None]  # by model: a best-effort lifetime that is not the documented one
    calls: int  # how many of the log's first calls these figures cover

    @property
    def error(self) -> float:
        """How far off the model is, as a share of the bill."""
        return self.modelled_usd / self.billed_usd - 1


def judge_log(trace: Trace, rates: list[Rates | None], ids: Array | None = None) -> list[Judged]:
    """Judge each host, API and model in a trace."""
    judged = []
    routes = grouped(range(len(trace.groups)), lambda at: (trace.groups[at].route, trace.groups[at].model))
    for (route, _), groups in routes.items():
        part = trace.of_groups(groups)
        every = np.ones(len(part.calls), bool)
        evidence = Evidence(part, np.zeros(len(every), np.int32), np.nan_to_num(part.calls["ttft_s"], nan=UNSURE_S))
        own_ids = every if ids is None else ids[np.isin(trace.calls["group"], groups)]
        judged.append(judge(route, evidence, own_ids, every, [rates[at] for at in groups], every))
    return judged


def billed_usd(judged: Judged) -> Array:
    """What each call's logged tokens cost. NaN where it has no counts or no price."""
    checked = judged.evidence.check(judged.behaviours)
    return total_usd(judged.evidence.trace, reported_bill(checked, completed=True), judged.rates)


def model_of_log(judged: Judged) -> RouteModel:
    """The route that served some logged calls, as it behaved."""
    return RouteModel(judged.behaviours, judged.evidence.trace.rules, judged.rates)


def fit_log(production: Production, trace: Trace, rates: list[Rates | None]) -> LoggedBill | None:
    """Play a log's start under the behaviour that fits its counters. None if it has no times, counters or prices."""
    trace = replace(trace, calls=trace.calls[:FITTED_CALLS])
    present = np.unique(trace.calls["group"]).tolist()
    trace, rates = trace.of_groups(present), [rates[at] for at in present]
    if not trace.is_timed or np.isnan(trace.calls["cache_read_tokens"]).all():
        return None
    billed = modelled = 0.0
    departures: list[str] = []
    ttls_s = {}
    for judged in judge_log(trace, rates):
        own, usd = judged.evidence.trace, billed_usd(judged)
        calls = own.calls.copy()
        calls["weight"] = compared = (usd > 0) & (calls["end"] > 0) & ~np.isnan(calls["cache_read_tokens"])
        billed += usd[compared].sum()
        modelled += line_costs(unweighed(production, replace(own, calls=calls)), model_of_log(judged))[
            "total_usd"
        ].sum()
        departures += [clause for one in judged.behaviours for clause in describe(one, Behaviour())]
        if (calls["cache_read_tokens"][compared] > TEMPLATE_TOKENS).any():  # only reads show a lifetime
            ttls_s[own.groups[0].model] = judged.behaviours[np.bincount(calls["group"]).argmax()].ttl_s
    return LoggedBill(billed, modelled, list(dict.fromkeys(departures)), ttls_s, len(trace.calls)) if billed else None


def changed_prompts(demand: Demand, route: RouteModel, name: str, ids: Array | None = None) -> list[Finding]:
    """Where the application's own prompts change by accident, priced by playing the trace with that part held still."""
    trace, calls = demand.trace, demand.trace.calls
    lines, changed, findings = demand.line_of[calls["group"]], calls["change"] >= 0, []
    for line, change in np.unique(np.column_stack([lines, calls["change"]])[changed], axis=0).tolist():
        segment, path, kind = trace.changes[change]
        chosen = (lines == line) & (calls["end"] > 0)
        broken = np.flatnonzero(chosen & (calls["change"] == change))
        if kind == OTHER or len(broken) < 2:
            continue
        opening = _opening(calls, segment)
        # A prompt for each tenant differs by a name, an id or a setting too, but it comes back.
        uses = np.unique(np.column_stack([opening, calls["conversation"]])[chosen], axis=0)
        if kind not in (TIMESTAMP, TOOL_ORDER, KEY_ORDER) and len(np.unique(uses[:, 0])) < NEVER_REUSED * len(uses):
            continue
        steady = replace(demand, trace=_held_still(trace, chosen, opening))
        now, then = (line_costs(one, route).iloc[line] for one in (demand, steady))
        if then["read_tokens"] <= now["read_tokens"] or then["total_usd"] > (1 - MATERIAL) * now["total_usd"]:
            continue
        message = (
            f"Our own prompt changes before its cached part ends: the first difference is {kind}, in the {segment} "
            "segment. No route could cache past it."
        )
        rows = () if ids is None else tuple(ids[broken].tolist())
        where: dict[str, Any] = {"examples": rows[:MAX_EXAMPLES], "rows": rows, "workloads": (demand.lines[line][0],)}
        finding = Finding(
            "cache_prefix_changed", name, "review", message, len(broken), int(chosen.sum()), path, **where
        )
        saving_usd = now["total_usd"] - then["total_usd"] if demand.production.calls_per_day else None
        findings.append(replace(finding, remedy=CODES[finding.code].remedy).costing(saving_usd))
    return findings


def _opening(calls: Array, segment: str) -> Array:
    """Each call's prefix up to the end of the part that changed: its head, or its first marker among the messages."""
    later = np.where(calls["markers"] > calls["head"][:, None], calls["markers"], calls["end"][:, None])
    return later.min(axis=1) if segment == "messages" else calls["head"]


def _held_still(trace: Trace, chosen: Array, opening: Array) -> Trace:
    """The trace in which the chosen calls all start as the first of them does."""
    calls, parent = trace.calls.copy(), trace.parent.copy()
    first, steady = calls[chosen][np.argmin(opening[chosen])], opening[chosen].min()
    parent[np.isin(parent, opening[chosen])] = steady
    for name in ("markers", "head", "tools"):
        own = calls[name][chosen]
        within = (opening[chosen] >= own.T).T & (own > 0)
        calls[name][chosen] = np.where(within, np.minimum(first[name], steady), own)
    return replace(trace, calls=calls, parent=parent)
