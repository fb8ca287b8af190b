"""A production log's caching and cost, from the log to findings, fixes and figures. Nothing is sent."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cache.findings import Verdict, behaviours_frame, to_findings, verdicts
from capkit.config import Config
from capkit.config.sections import Traffic
from capkit.cost import edits
from capkit.cost.fixes import FEWEST_CALLS, Fix, Saving, savings
from capkit.cost.logged import MATERIAL, changed_prompt
from capkit.cost.misses import LOG_PROMPTS, Miss, misses, usage_findings
from capkit.cost.model import CostModel, gap_parts
from capkit.cost.production import Production, production_of
from capkit.cost.served import Logged, Served, logged_routes, serve
from capkit.errors import CapkitError
from capkit.files import StrPath, write_json
from capkit.findings import CODES, Finding, rank
from capkit.groups import grouped
from capkit.logs import LogFiles, log_files
from capkit.logs.tracing import Traced, trace_logs
from capkit.notebook import example, hides_errors
from capkit.runs.folder import SUMMARY, default_folder, private_folder
from capkit.summary import summary_of
from capkit.trace import MOSTLY, Array

if TYPE_CHECKING:  # `capkit audit` makes no frame, and need not wait for pandas
    import pandas as pd

Logs = StrPath | Iterable[StrPath]


class Audit(Struct, frozen=True):
    """What a log shows about caching and cost. `findings`, `routes`, `summary` and the frames are safe to share."""

    findings: list[Finding]
    routes: dict[str, dict[str, Any]]
    advice: list[Fix]  # largest first
    causes: list[Miss]
    served: dict[str, Served]
    production: Production
    files: LogFiles
    left_out: Counter[str]
    simulated: bool
    unread: list[str]  # sentences on the files and entries that could not be read

    def __repr__(self) -> str:
        return f"<Audit of {len(self.routes)} routes with {len(self.findings)} findings>"

    @property
    def summary(self) -> dict[str, Any]:
        """What summary.json holds."""
        return summary_of(self.simulated, self.routes, self.findings, fixes=self.advice, misses=self.causes)

    @property
    def calls(self) -> "pd.DataFrame":
        """One row for each billed call, in order of time."""
        return _calls(one.logged for one in self.served.values())

    @property
    def fixes(self) -> "pd.DataFrame":
        """One row for each fix, from the largest saving down."""
        return _frame(Fix, self.advice)

    @property
    def misses(self) -> "pd.DataFrame":
        """One row for each cause of misses in each workload that was logged with usage alone."""
        return _frame(Miss, self.causes)

    @property
    def behaviours(self) -> "pd.DataFrame":
        """How each route caches each workload, in words."""
        frame = behaviours_frame(one.judged for one in self.served.values())
        unprompted = [
            (name, one) for name, served in self.served.items() for one in served.workloads(served.unprompted)
        ]
        unknown = frame.set_index(["route", "workload"]).index.isin(unprompted)
        frame.loc[unknown, "behaviour"] = "unknown without prompts"
        frame["cacheable"] = frame["cacheable"].astype("Int64").mask(unknown)
        return frame

    @property
    def models(self) -> list[CostModel]:
        """A cost model for each route, in which it delivers the caching that its calls ask for."""
        return [CostModel(one.demand, {name: one.as_asked}) for name, one in self.served.items()]


def _frame(kind: type[Struct], records: Iterable[Struct]) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(map(astuple, records), columns=list(kind.__struct_fields__))
    return frame.astype({"monthly_usd": float, "usd_per_1000_calls": float})


def _calls(routes: Iterable[Logged]) -> "pd.DataFrame":
    import pandas as pd

    return pd.concat(one.frame() for one in routes).sort_values("time_s", kind="stable", ignore_index=True)


def _read(files: LogFiles, config: Config) -> tuple[Traced, Production, list[Logged]]:
    traced = trace_logs(files)
    production = production_of(replace(config.traffic or Traffic(), workloads={}), traced.trace, None)
    return traced, production, list(logged_routes(traced, production, config))


@hides_errors
def read_log(log: Logs, config: Config | None = None) -> "pd.DataFrame":
    """One row for each billed call in a log, a folder or several, in order of time. `config` may set prices."""
    files = log_files(log)
    traced, _, routes = _read(files, config or Config())
    for line in traced.unread:
        warnings.warn(line, stacklevel=3)
    calls = _calls(routes)
    calls.attrs["left_out"] = dict(traced.left_out)
    return calls


@hides_errors
def audit(log: Logs | None, config: Config | None = None, run_dir: StrPath | None = None) -> Audit:
    """Judge and price a production log, or the example, for each host, API and model, and write summary.json."""
    audited = audit_logs(log or example("log.jsonl"), config or Config())
    folder = private_folder(run_dir) if run_dir else default_folder("cache", audited.files)
    write_json(folder / SUMMARY, audited.summary)
    return audited


def audit_logs(log: Logs, config: Config) -> Audit:
    """The same, with nothing written."""
    files = log_files(log)
    traced, production, logged = _read(files, config)
    if not (traced.trace.calls["input_tokens"] > 0).any():
        raise CapkitError(
            f"{files[0]}: no successful call in it has token counts, so nothing shows what was cached. Export the log "
            "with its responses or their usage, or replay a sample of it with replay.ipynb."
        )
    served = {one.judged.route: serve(one, production) for one in logged}
    findings, fixes, causes = list[Finding](), list[Fix](), list[Miss]()
    for one in served.values():
        saved, missed = _savings(one), list(misses(one))
        findings += [*_route_findings(one, served), *_own_findings(one, saved), *usage_findings(one, missed)]
        fixes += [saving.as_fix(one.demand) for saving in saved]
        causes += missed
    fixes.sort(key=lambda fix: (-(fix.monthly_usd or 0), -fix.usd_per_1000_calls))
    routes = {name: _figures(one, traced.errors[name]) for name, one in served.items()}
    return Audit(
        rank(findings),
        routes,
        fixes,
        causes,
        served,
        production,
        files,
        traced.left_out,
        traced.simulated,
        traced.unread,
    )


def _savings(served: Served) -> list[Saving]:
    """A route's faults are priced in its findings, so advice takes them as fixed. What a route adds, it keeps."""
    helps = served.usd(served.model) < served.usd(served.as_asked)
    choices = zip(served.demand.line_of, served.model.behaviours, served.as_asked.behaviours, strict=True)
    route = replace(served.model, behaviours=[own if helps[line] else asked for line, own, asked in choices])
    lines = np.flatnonzero(served.fits_its_bill() & (served.usd(route) > 0)).tolist()
    return list(savings(served.demand, route, served.modelled_usd(route), lines, served.inferred))


def _route_findings(served: Served, everyone: dict[str, Served]) -> Iterator[Finding]:
    judged, demand = served.judged, served.demand
    trace = judged.evidence.trace
    # With no clock, any miss may be an expiry, unless the markers never arrived or another route caches this model.
    others = [one.judged for one in everyone.values() if one is not served]
    witnessed = (trace.is_timed and trace.rules[0].ttl_documented) or bool(judged.evidence.asked.stores_less.any())
    witnessed |= any(
        one.groups[0].model == trace.groups[0].model and np.nanmax(one.evidence.read, initial=0) > TEMPLATE_TOKENS
        for one in others
    )
    for finding in to_findings(judged, verdicts(judged, witnessed), name_model=False):
        lifetime = gap_parts(served.as_asked, served.model, served.usd)["cache lifetime"]
        overcharged = np.where(judged.charges.wrong, trace.calls["charged_usd"] - served.logged.call_usd, 0)
        # The counters know better than the fit how much was lost.
        parts = {"cache delivery": served.billed - served.usd(served.as_asked) - lifetime, "cache lifetime": lifetime}
        usd = next(map(parts.get, CODES[finding.code].parts), None)
        usd = demand.by_line(overcharged[demand.order]) if finding.code == "cost_mispriced" else usd
        own = [workload in finding.workloads for workload, _ in demand.names]
        yield finding.costing(usd[own].sum() if usd is not None and demand.production.calls_per_day else None)


def _own_findings(served: Served, saved: list[Saving]) -> Iterator[Finding]:
    """Prompts that change, writes that nothing reads and calls that never ask, each at what its fixes save."""
    judged, demand, calls = served.judged, served.demand, served.judged.evidence.trace.calls
    for workload, groups in grouped(range(len(judged.groups)), lambda at: judged.groups[at].workload).items():
        own, has_prompts = judged.calls_of(groups), not served.unprompted[demand.line_of[groups[0]]]
        steps, changed = [saving for saving in saved if saving.group.workload == workload], list[Finding]()
        for group, made, usd in steps if has_prompts else ():
            accidents = [one for one in made if one.change is not None and edits.is_accident(demand.trace, group, one)]
            changed += changed_prompt(demand, group, accidents, usd, judged.route, judged.ids[demand.order])
        yield from changed
        if any(judged.fits[at].severity for at in groups) or (calls["cache_read_tokens"][own] > TEMPLATE_TOKENS).any():
            continue
        remedy = steps[0].as_fix(demand).message if steps else None
        codes = {edit.code for step in steps for edit in step.edits}
        if (writers := own & (calls["cache_write_tokens"] > 0)).sum() >= FEWEST_CALLS:
            cause = _why_never_read(judged.evidence.asked.play.longest()[own] * has_prompts, is_changing=bool(changed))
            message = f"The cache is written and never read, which costs more than not caching: {cause}."
            remedy = (remedy or CODES["cache_prefix_changed"].remedy) if has_prompts else LOG_PROMPTS
            verdict = Verdict("cache_never_read", "review", message, groups, writers, remedy)
        elif has_prompts and not calls["markers"][own].any() and codes & {"add_marker", "mark_history"}:
            message = "These calls never ask for caching, although the start of their prompts repeats."
            verdict = Verdict("cache_not_asked", "info", message, groups, own, remedy)
        else:
            continue
        # Writes wasted on a changing prompt are priced once, in the finding that names the change.
        is_priced = steps and not (changed or "stop_rebuilds" in codes) and demand.production.calls_per_day
        for finding in to_findings(judged, [verdict], name_model=False):
            yield finding.costing(sum(step.usd for step in steps) if is_priced else None)


def _why_never_read(prefixes: Array, *, is_changing: bool) -> str:
    if not prefixes.any():
        return "the log holds no prompts that would say why"
    if is_changing:
        return "our own prompt changes on every call"
    is_repeated = len(np.unique(prefixes)) < len(prefixes)
    return "entries expire before the next call" if is_repeated else "no prefix is ever sent twice"


def _figures(served: Served, errors: int) -> dict[str, Any]:
    """A route's figures for summary.json."""
    judged, demand, billed = served.judged, served.demand, served.billed
    calls, line_calls, priced = judged.evidence.trace.calls, demand.by_line(1.0), ~np.isnan(billed)
    covered = bool(demand.by_line(~np.isnan(served.logged.call_usd[demand.order])).sum() >= MOSTLY * line_calls.sum())
    uncached, as_asked = served.uncached, np.where(served.unprompted, billed, served.usd(served.as_asked))
    silent = np.isin(np.arange(len(billed)), demand.line_of[list(judged.unknown)])
    least, most = np.where(silent, as_asked, billed), np.where(silent, uncached, billed)
    known = covered and bool((most - least)[priced].sum() <= MATERIAL * most[priced].sum())
    is_modelled = covered and demand.is_played and bool(demand.trace.calls["end"].any())
    knows_asked = bool(billed[priced & ~served.unprompted].sum() >= MOSTLY * billed[priced].sum())
    month = float(line_calls.sum()) if demand.production.calls_per_day else None

    def per(count: float | None, usd: Array, valid: bool = covered) -> float | None:
        amount = count * usd[priced].sum() / line_calls[priced].sum() if count and valid else np.nan
        return None if np.isnan(amount) else round(float(amount), 4)

    counted = ~np.isnan(calls["cache_read_tokens"]) & (calls["input_tokens"] > 0)
    cached = np.fmax(calls["cache_read_tokens"], calls["cache_write_tokens"]) > TEMPLATE_TOKENS
    asked = calls["markers"].any(axis=1) | (judged.evidence.asked.stored > 0) | (cached & (calls["end"] == 0))
    read, inputs = (calls[name][counted].sum(dtype=float) for name in ("cache_read_tokens", "input_tokens"))
    ttfts_s = calls["ttft_s"][~np.isnan(calls["ttft_s"])]
    return {
        "calls": len(calls) + errors,
        "errors": errors,
        "asked": int(asked.sum()),
        "calls_with_prompts": int(np.count_nonzero(calls["end"])),
        "cached_share": float(read / inputs) if inputs else None,
        "ttft_p50_s": round(float(np.median(ttfts_s)), 6) if len(ttfts_s) else None,
        "usd_per_1000_calls": per(1000, least, known),
        "usd_per_1000_calls_range": [per(1000, least), per(1000, most)] if covered else None,
        "usd_per_1000_calls_modelled": per(1000, served.usd(served.model), is_modelled),
        "usd_per_1000_calls_as_asked": per(1000, as_asked, is_modelled and knows_asked),
        "monthly_usd": per(month, least, known),
        "monthly_usd_range": [per(month, least), per(month, most)] if covered and month else None,
        "monthly_usd_as_asked": per(month, as_asked, is_modelled and knows_asked),
        "monthly_usd_uncached": per(month, uncached),
    }
