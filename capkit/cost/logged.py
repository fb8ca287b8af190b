"""What a log's own counters show: the route that served it, what that billed, and prompts that change by accident."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cache.charges import check_charges, reported_bill, total_usd
from capkit.cache.evidence import Evidence
from capkit.cache.findings import describe
from capkit.cache.fit import Fit
from capkit.cache.judge import Judged, judge
from capkit.cache.model import Behaviour
from capkit.changes import TAIL
from capkit.cost import edits
from capkit.cost.demand import Demand, unweighed
from capkit.cost.edits import Edit
from capkit.cost.model import RouteModel, line_usd
from capkit.cost.production import Production
from capkit.findings import Finding, finding_in
from capkit.groups import grouped
from capkit.prices import Rates
from capkit.trace import Array, Group, Trace

FITTED_CALLS = 50_000  # of a replay's log: the fit plays them some sixty times, and more would show nothing new
UNSURE_S = 10.0  # how long a write may take to become readable, where a log has no time to first token
MATERIAL = 0.05  # of a cost: a smaller saving is no finding, and a smaller doubt does not void a figure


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
        delay_s = np.nan_to_num(part.calls["ttft_s"], nan=UNSURE_S)
        evidence = Evidence(part, np.zeros(len(every), np.int32), delay_s)
        own_ids = every if ids is None else ids[trace.is_of(groups)]
        own_rates = [rates[at] for at in groups]
        if part.calls["end"].any():
            one = judge(route, evidence, own_ids, every, own_rates, every)
            judged.append(replace(one, evidence=Evidence(one.evidence.trace, evidence.cache, delay_s)))
            # The search's last plays are each as large as the trace, and refer back to the evidence that keeps them.
            vars(one.evidence).clear()
        else:  # with no prompt, nothing says what was asked, and only the charges can be wrong
            may_hide_writes = np.isnan(part.calls["cache_write_tokens"]) & (part.rules[0].caches != "any prefix")
            charges = check_charges(evidence.asked, own_rates, ~may_hide_writes)
            judged.append(Judged(route, evidence, own_ids, every, own_rates, [Fit()] * len(groups), {}, charges))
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
        modelled += np.nansum(line_usd(unweighed(production, replace(own, calls=calls)), model_of_log(judged)))
        departures += [clause for one in judged.behaviours for clause in describe(one, Behaviour())]
        if (calls["cache_read_tokens"][compared] > TEMPLATE_TOKENS).any():  # only reads show a lifetime
            ttls_s[own.groups[0].model] = judged.behaviours[np.bincount(calls["group"]).argmax()].ttl_s
    return LoggedBill(billed, modelled, list(dict.fromkeys(departures)), ttls_s, len(trace.calls)) if billed else None


def changed_prompts(demand: Demand, route: RouteModel, name: str, ids: Array | None = None) -> list[Finding]:
    """Where the application's own prompts change by accident, priced by playing the trace without those changes."""
    trace, findings = demand.trace, list[Finding]()
    usd = line_usd(demand, route) if trace.repairs else np.zeros(0)
    for group in {group[:2]: group for group in trace.groups}.values():
        accidents = [edit for edit in edits.repairs(trace, group) if edits.is_accident(trace, group, edit)]
        if not accidents or not (steady := edits.corrected(trace, group, accidents)):
            continue
        own = np.unique(demand.line[edits.calls_of(trace, group)])
        saving_usd = np.nansum((usd - line_usd(replace(demand, trace=steady), route))[own])
        if saving_usd > MATERIAL * np.nansum(usd[own]):
            findings += changed_prompt(demand, group, accidents, saving_usd, name, ids)
    return findings


def changed_prompt(
    demand: Demand, group: Group, made: list[Edit], saving_usd: float, name: str, ids: Array | None
) -> list[Finding]:
    """The finding for the first change that these edits undo, if they undo any."""
    trace, own = demand.trace, edits.calls_of(demand.trace, group)
    changes = [edit.change for edit in made if edit.change is not None and trace.changes[edit.change].kind != TAIL]
    if not changes:
        return []
    segment, path, kind = trace.changes[changes[0]]
    ends = trace.calls["end"]
    broken = np.flatnonzero(own & (trace.prefixes_without(changes, *group[:2])[ends] != ends))
    if len(broken) < 2:
        return []
    message = (
        f"Our own prompt changes before its cached part ends: the first difference is {kind}, in the {segment} "
        "segment. No route could cache past it."
    )
    rows = () if ids is None else ids[broken].tolist()
    more = {"count": len(broken), "of": int(own.sum()), "path": path, "workloads": (group.workload,)}
    finding = finding_in("cache_prefix_changed", name, "review", message, rows, **more)
    return [finding.costing(saving_usd if demand.production.calls_per_day else None)]
