"""A production log's caching and cost, from the log to findings and figures. Nothing is sent."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cache.findings import Verdict, behaviours_frame, to_findings, verdicts
from capkit.cache.judge import Judged
from capkit.cache.model import Behaviour
from capkit.cache.tokens import count_tokens, rule_for, rule_from
from capkit.config import Config
from capkit.config.sections import Traffic
from capkit.cost.demand import Demand, demand_of, tokens_per_byte, with_outputs
from capkit.cost.logged import MATERIAL, billed_usd, changed_prompts, judge_log, model_of_log
from capkit.cost.model import CostModel, RouteModel, line_costs
from capkit.cost.production import Production, production_of
from capkit.cost.study import gap_parts
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.findings import CODES, Finding, rank
from capkit.frames import logged_calls_frame
from capkit.groups import grouped
from capkit.logs import LogFiles, log_files
from capkit.logs.tracing import Traced, trace_logs
from capkit.notebook import example, hides_errors
from capkit.prices import freeze_prices
from capkit.runs.folder import default_folder, private_folder
from capkit.summary import write_summary
from capkit.trace import MOSTLY, Array

WASTED_WRITES = 5  # with fewer, a log may simply have ended before the first read


class Served(Struct, frozen=True):
    """One host, API and model in a log."""

    judged: Judged
    demand: Demand
    model: RouteModel  # as it behaved
    call_usd: Array  # what each of the judged calls was billed

    @property
    def as_asked(self) -> RouteModel:
        """The same route, had it delivered the caching that was asked for."""
        return replace(self.model, behaviours=[Behaviour(ttl_s=one.ttl_s) for one in self.model.behaviours])

    def usd(self, model: RouteModel) -> Array:
        """The period's cost by workload."""
        return line_costs(self.demand, model)["total_usd"].to_numpy()

    def billed(self) -> Array:
        """The logged tokens' cost by workload. Calls without counts are taken to cost what the others do."""
        demand, usd = self.demand, self.call_usd[self.demand.order]
        counted = demand.by_line(~np.isnan(usd))
        billed = demand.by_line(np.nan_to_num(usd)) * demand.by_line(1.0) / np.where(counted, counted, np.nan)
        if demand.rounds is None and isinstance(demand.order, slice):
            return billed
        # Production is denser or longer than the log, and the model says what that does to its writes.
        calls = self.judged.evidence.trace.calls.copy()
        for name in ("weight", "input_tokens"):
            calls[name][demand.order] = demand.trace.calls[name]
        once = replace(demand, trace=replace(demand.trace, calls=calls), rounds=None, period_s=None)
        return billed + self.usd(self.model) - line_costs(once, self.model)["total_usd"].to_numpy()


class Audit(Struct, frozen=True):
    """What a log shows about caching and cost. `findings`, `routes` and the frames are safe to share."""

    findings: list[Finding]
    routes: dict[str, dict[str, Any]]
    served: dict[str, Served]
    production: Production
    files: LogFiles
    left_out: Counter[str]
    simulated: bool

    def __repr__(self) -> str:
        return f"<Audit of {len(self.routes)} routes with {len(self.findings)} findings>"

    @property
    def calls(self) -> pd.DataFrame:
        """One row for each billed call, in order of time."""
        frames = [
            logged_calls_frame(one.judged.evidence.trace, one.judged.ids, one.call_usd) for one in self.served.values()
        ]
        return pd.concat(frames).sort_values("time_s", kind="stable", ignore_index=True)

    @property
    def behaviours(self) -> pd.DataFrame:
        """How each route caches each workload, in words."""
        return behaviours_frame(one.judged for one in self.served.values())

    @property
    def models(self) -> list[CostModel]:
        """A cost model for each route, in which it delivers the caching that its calls ask for."""
        return [CostModel(one.demand, {name: one.as_asked}) for name, one in self.served.items()]


@hides_errors
def audit(log: StrPath | list[StrPath] | None, config: Config | None = None, run_dir: StrPath | None = None) -> Audit:
    """Judge and price a production log, or the example, for each host, API and model, and write summary.json."""
    config, files = config or Config(), log_files(log or example("log.jsonl"))
    traced = trace_logs(files)
    if not (traced.trace.calls["input_tokens"] > 0).any():
        raise CapkitError(
            f"{files[0]}: no successful call in it has token counts, so nothing shows what was cached. Export the log "
            "with its responses or their usage, or replay a sample of it with replay.ipynb."
        )
    production = production_of(replace(config.traffic or Traffic(), workloads={}), traced.trace, None)
    served = {
        one.judged.route: one for one in sorted(_serve(traced, production, config), key=lambda one: one.judged.route)
    }
    findings = [finding for one in served.values() for finding in _findings(one, served)]
    routes = {name: _figures(one, traced.errors[name]) for name, one in served.items()}
    folder = private_folder(run_dir) if run_dir else default_folder("cache", files)
    write_summary(folder, traced.simulated, routes, findings)
    return Audit(rank(findings), routes, served, production, files, traced.left_out, traced.simulated)


def _serve(traced: Traced, production: Production, config: Config) -> Iterator[Served]:
    trace = traced.trace
    by_model = grouped(range(len(trace.groups)), lambda at: trace.groups[at].model)
    rules = {model: rule_from(model, trace.of_groups(groups).calls) for model, groups in by_model.items()}
    trace = replace(trace, rules=[rule_for(group, rules[group.model], production.traffic) for group in trace.groups])
    trace = replace(with_outputs(trace, trace), tokens=count_tokens([trace], trace, tokens_per_byte(trace, trace)))
    models = {model: model for model in rules if model or len(rules) == 1}
    prices = {host: freeze_prices(config, {"": models}, {"": host})[""] for host in set(traced.hosts.values())}
    rates = [prices[traced.hosts[group.route]].get(group.model) for group in trace.groups]
    # Snapshots of one model share a route, and so a verdict.
    named = {group.route: group.model for group in trace.groups}
    trace = replace(trace, groups=[group._replace(model=named[group.route]) for group in trace.groups])
    for judged in judge_log(trace, rates, np.array(traced.ids, object)):
        demand = demand_of(production, judged.evidence.trace, is_logged=True)
        yield Served(judged, demand, model_of_log(judged), billed_usd(judged))


def _findings(served: Served, everyone: dict[str, Served]) -> Iterator[Finding]:
    judged, demand, billed = served.judged, served.demand, served.billed()
    trace = judged.evidence.trace

    def costing(finding: Finding, usd: Array | None) -> Finding:
        own = demand.lines.get_level_values("workload").isin(finding.workloads)
        return finding.costing(usd[own].sum() if usd is not None and demand.production.calls_per_day else None)

    # With no clock, any miss may be an expiry, unless the markers never arrived or another route caches this model.
    others = [one.judged for one in everyone.values() if one is not served]
    witnessed = (trace.is_timed and trace.rules[0].ttl_documented) or bool(judged.evidence.asked.stores_less.any())
    witnessed |= any(
        one.groups[0].model == trace.groups[0].model and np.nanmax(one.evidence.read, initial=0) > TEMPLATE_TOKENS
        for one in others
    )
    if found := to_findings(judged, verdicts(judged, witnessed), name_model=False):
        lifetime = gap_parts(served.as_asked, served.model, served.usd)["cache lifetime"]
        overcharged = np.where(judged.charges.wrong, trace.calls["charged_usd"] - served.call_usd, 0)
        # The counters know better than the fit how much was lost.
        usd = {"cache delivery": billed - served.usd(served.as_asked) - lifetime, "cache lifetime": lifetime}
        for finding in found:
            parts = CODES[finding.code].parts
            is_charge = finding.code == "cost_mispriced"
            yield costing(
                finding,
                demand.by_line(overcharged[demand.order]) if is_charge else usd.get(parts[0]) if parts else None,
            )
    changed = changed_prompts(demand, served.model, judged.route, judged.ids[demand.order])
    yield from changed
    for verdict, saving in _advice(served, billed, {name for finding in changed for name in finding.workloads}):
        yield from (costing(finding, saving) for finding in to_findings(judged, [verdict], name_model=False))


def _advice(served: Served, billed: Array, changing: set[str]) -> Iterator[tuple[Verdict, Array | None]]:
    """Workloads that pay for writes which nothing reads, or never ask although a marker would pay, with the saving."""
    judged, model, calls = served.judged, served.model, served.judged.evidence.trace.calls
    for workload, groups in grouped(range(len(judged.groups)), lambda at: judged.groups[at].workload).items():
        own, line = judged.calls_of(groups), served.demand.line_of[groups[0]]
        if any(judged.fits[at].severity for at in groups) or (calls["cache_read_tokens"][own] > TEMPLATE_TOKENS).any():
            continue
        if (writers := own & (calls["cache_write_tokens"] > 0)).sum() >= WASTED_WRITES:
            cause, remedy = _why_never_read(judged, own, is_changing=workload in changing)
            message = f"The cache is written and never read, which costs more than not caching: {cause}."
            # Writes wasted on a changing prompt are priced once, in the finding that names the change.
            saving = None if workload in changing else billed - served.usd(model.behaving(stored_share=0, read_share=0))
            yield Verdict("cache_never_read", "review", message, groups, writers, remedy), saving
        elif model.rules[0].caches == "at markers" and served.demand.is_played and not calls["markers"][own].any():
            saving = billed - served.usd(model.behaving(added=("system",)))
            if saving[line] > MATERIAL * billed[line]:
                message = "These calls never ask for caching, although their tools and system prompt repeat."
                yield Verdict("cache_not_asked", "info", message, groups, own), saving


def _why_never_read(judged: Judged, calls: Array, *, is_changing: bool) -> tuple[str, str | None]:
    prefixes = judged.evidence.asked.play.longest()[calls]
    if not prefixes.any():
        return "the log holds no prompts that would say why", "Log whole requests for a while."
    if is_changing:
        return "our own prompt changes on every call", CODES["cache_prefix_changed"].remedy
    if len(np.unique(prefixes)) < len(prefixes):
        return "entries expire before the next call", "Ask for the longer lifetime, or drop the marker."
    return "no prefix is ever sent twice", "Move the marker to the end of the part that calls share, or drop it."


def _figures(served: Served, errors: int) -> dict[str, Any]:
    """A route's figures for summary.json."""
    judged, demand, billed = served.judged, served.demand, served.billed()
    calls, line_calls, priced = judged.evidence.trace.calls, demand.by_line(1.0), ~np.isnan(billed)
    covered = bool(demand.by_line(~np.isnan(served.call_usd[demand.order])).sum() >= MOSTLY * line_calls.sum())
    uncached, as_asked = served.usd(served.model.behaving(read_share=0, stored_share=0)), served.usd(served.as_asked)
    silent = np.isin(np.arange(len(billed)), demand.line_of[list(judged.unknown)])
    least, most = np.where(silent, as_asked, billed), np.where(silent, uncached, billed)
    known = covered and bool((most - least)[priced].sum() <= MATERIAL * most[priced].sum())
    is_modelled = covered and demand.is_played and bool(calls["end"].any())
    month = float(line_calls.sum()) if demand.production.calls_per_day else None

    def per(count: float | None, usd: Array, valid: bool = covered) -> float | None:
        amount = count * usd[priced].sum() / line_calls[priced].sum() if count and valid else np.nan
        return None if np.isnan(amount) else round(float(amount), 4)

    counted = calls[~np.isnan(calls["cache_read_tokens"]) & (calls["input_tokens"] > 0)]
    read, inputs = (counted[name].sum(dtype=float) for name in ("cache_read_tokens", "input_tokens"))
    ttfts_s = calls["ttft_s"][~np.isnan(calls["ttft_s"])]
    return {
        "calls": len(calls) + errors,
        "errors": errors,
        "asked": int((calls["markers"].any(axis=1) | (judged.evidence.asked.stored > 0)).sum()),
        "cached_share": float(read / inputs) if inputs else None,
        "ttft_p50_s": round(float(np.median(ttfts_s)), 6) if len(ttfts_s) else None,
        "usd_per_1000_calls": per(1000, least, known),
        "usd_per_1000_calls_range": [per(1000, least), per(1000, most)] if covered else None,
        "usd_per_1000_calls_modelled": per(1000, served.usd(served.model), is_modelled),
        "monthly_usd": per(month, least, known),
        "monthly_usd_range": [per(month, least), per(month, most)] if covered and month else None,
        "monthly_usd_as_asked": per(month, as_asked, is_modelled),
        "monthly_usd_uncached": per(month, uncached),
    }
