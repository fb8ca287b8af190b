"""From a probe run to its matrix, findings and summary. probe.ipynb takes each step."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from math import nan
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict, replace

from capkit.cache.replayed import Fitted
from capkit.checks.answers import Compared
from capkit.checks.delivery import error_findings
from capkit.config import Config
from capkit.config.routes import first_match
from capkit.config.sections import Traffic
from capkit.cost.logged import MATERIAL
from capkit.diff.rules import Difference
from capkit.files import StrPath
from capkit.findings import SEVERITIES, Finding, rank
from capkit.frames import calls_frame
from capkit.groups import grouped
from capkit.logs.names import shown_model
from capkit.notebook import hides_errors
from capkit.probes.caching import cache_verdict, fit_probes, probe_costs
from capkit.probes.differences import (
    Followed,
    follow_sample,
    probe_diffs,
    probed_differences,
    provider_apis,
    sample_uses,
)
from capkit.probes.matrix import ACCOUNTING, CACHING, CAPABILITIES, WORKING, Cell, Level
from capkit.probes.reporting import in_sentences, probe_findings
from capkit.probes.sending import SAMPLE, Manifest, ProbeRun, send_probes
from capkit.probes.trials import (
    CANNOT_ASK,
    Probe,
    Step,
    StepsBy,
    Trial,
    Verdict,
    as_billed,
    as_replay,
    failed,
    trials,
    unverified,
)
from capkit.runs import RouteInfo
from capkit.summary import cost_terms, route_stats, write_csv, write_summary

_CLEARLY_LARGER = 2  # times a prompt's size: no tokenizer gives both the same count
_SEEN_ON_ARRIVAL = ("cache_ttl_unverified", "cache_unreported")  # unknown to a replay; the wire test checks both
# The simulated provider takes these for any model and API, so in the wire test it is no control for a refusal.
_NOT_ON_EVERY_MODEL = (
    "stop_sequences",
    "temperature",
    "reasoning_budget",
    "reasoning_effort",
    "later_system",
    "documents",
    "citations",
)
_SHOWS_NOTHING = Verdict("accepted", "The route reports the same whatever it is sent, so that shows nothing.")


class Probed(Struct, frozen=True):
    """What a probe run found. Only `run` and `sample.study` lead to private text."""

    run: ProbeRun
    findings: list[Finding]
    matrix: pd.DataFrame
    diffs: pd.DataFrame  # of the probes' own calls
    sample: Followed
    routes: dict[str, dict[str, Any]]

    def __repr__(self) -> str:
        return f"<{len(self.matrix)} cells and {len(self.findings)} findings in {self.path}>"

    @property
    def path(self) -> Path:
        """The run folder."""
        return self.run.path

    @property
    def simulated(self) -> bool:
        """Whether the sandbox answered in place of any route."""
        return self.run.simulated

    @property
    def spent_usd(self) -> float:
        """The most that the probes can have cost."""
        return 0.0 if self.run.manifest.method == "wire" else sum(run.spent_usd for run in self.run.probing)

    @property
    def cells(self) -> list[Cell]:
        """The matrix as summary.json holds it."""
        return [Cell(*line) for line in self.matrix[list(Cell.__struct_fields__)].itertuples(index=False)]


def run_probes(config: Config, sample: StrPath | None = None, run_dir: StrPath | None = None) -> Probed:
    """Send the probes, measure the matrix and write summary.json. A finished run sends nothing."""
    sent = send_probes(config, sample, run_dir)
    return conclude_probes(sent, probe_matrix(sent), probe_diffs(sent), follow_sample(sent))


@hides_errors
def probe_matrix(sent: ProbeRun) -> pd.DataFrame:
    """One row for each route, model, capability and way of sending."""
    cells = sorted(_cells(sent), key=lambda one: list(CAPABILITIES).index(one[0].capability))
    lines = [
        asdict(cell) | {"group": CAPABILITIES[cell.capability].group, "state": cell.state, "rows": rows}
        for cell, rows in cells
    ]
    return pd.DataFrame(lines, dtype=object)


def _cells(sent: ProbeRun) -> Iterator[tuple[Cell, tuple[str, ...]]]:
    """Judge each trial on each route, and hold it against the baseline. Each cell comes with the ids of its rows."""
    manifest, live = sent.manifest, sent.manifest.method == "live"
    traffic = Traffic(min_cache_tokens=sent.config.traffic.min_cache_tokens if live and sent.config.traffic else None)
    fitted = _fitted(sent, traffic)
    costs = probe_costs(fitted, traffic).to_dict() if fitted and live else {}
    blind = {route: _blind_groups(sent.steps, route) if live else set() for route in manifest.routes}
    harms: dict[tuple[Trial, str], list[tuple[Difference, str]]] = defaultdict(list)  # whichever probe shows them
    for route in list(manifest.routes)[1:]:
        for step, differences in probed_differences(sent, route):
            shown_in = Trial.of(step.call.row)
            for one in differences:
                if one.capability and one.severity in ("loss", "review"):
                    harms[shown_in._replace(capability=one.capability), route].append((one, step.call.row.id))

    def judge(probe: Probe, steps: list[Step], base: list[Step]) -> Verdict:
        if obstacle := _obstacle(probe, steps, manifest):
            return obstacle
        verdict = probe.judge(steps, base) if probe.judge else cache_verdict(fitted, steps)
        is_blind = CAPABILITIES[probe.capability].group in blind[steps[0].call.route]
        return _SHOWS_NOTHING if is_blind and not verdict.severity and verdict.level != "rejected" else verdict

    for probe, trial in trials(manifest.probes, manifest.models):
        base = sent.steps.get((trial, sent.baseline), [])
        control = judge(probe, base, base)
        usd = {route: costs.get((route, trial.capability, shown_model(trial.model)), nan) for route in manifest.routes}
        for route, info in manifest.routes.items():
            if not (api := _api_for(info, trial.model)):
                continue
            steps = sent.steps.get((trial, route), [])
            verdict = judge(probe, steps, [] if _obstacle(probe, base, manifest) else base)
            if route == sent.baseline:
                verdict = control._replace(severity=None)
            elif verdict.level == "rejected" and _may_use_stored_cache(sent, trial.model, route, steps):
                verdict = unverified("A marker may go to one of Gemini's stored caches, which are not simulated.")
            elif verdict.level == "rejected":
                verdict = _blamed(verdict, control, steps, base)
                if verdict.severity and not live and trial.capability in _NOT_ON_EVERY_MODEL:
                    verdict = verdict._replace(
                        severity="review", evidence=f"{verdict.evidence} The real provider may refuse it too."
                    )
            elif live:
                verdict = _against(verdict, control, usd[route], usd[sent.baseline])
            rows = [step.call.row.id for step in steps]
            ways = (trial.stream,) if len(probe.streams) > 1 else (False, True)
            if harmed := [one for way in ways for one in harms.get((trial._replace(stream=way), route), ())]:
                verdict, rows = _harmed(verdict, rows, harmed)
            level, evidence, severity, code = verdict
            code = (code or CAPABILITIES[trial.capability].code) if severity else None
            cell = Cell(route, api, trial.model, trial.stream, trial.capability, level, evidence, severity, code)
            yield cell, tuple(rows)

    unprobed = set(manifest.capabilities) - {probe.capability for probe in manifest.probes}
    for name, (route, info), model in product(unprobed, manifest.routes.items(), manifest.models):
        if api := _api_for(info, model):
            yield Cell(route, api, model, None, name, "not_verified", "Only the wire test can show this."), ()


def _api_for(route: RouteInfo, model: str) -> str | None:
    """The API in which a route is asked for a model; None if it has no address for it."""
    table = first_match(route.tables, model)
    return route.tables[table].api if table is not None else None if route.tables else route.api


def _may_use_stored_cache(sent: ProbeRun, model: str, route: str, steps: list[Step]) -> bool:
    is_marked = any(step.call.error and step.sent.values("marker") for step in steps)
    return is_marked and provider_apis(sent, route).get(model) == "gemini"


def _harmed(verdict: Verdict, rows: list[str], harmed: list[tuple[Difference, str]]) -> tuple[Verdict, list[str]]:
    """The differences that harm a capability, with their rows, unless its own judge has found as much."""
    harmed = sorted(harmed, key=lambda one: (one[0].severity != "loss", one[1] not in rows))
    worst = harmed[0][0]
    if verdict.severity and SEVERITIES.index(verdict.severity) <= SEVERITIES.index(worst.severity or "info"):
        return verdict, rows
    causes = grouped((one for one, _ in harmed if one.severity == worst.severity), lambda one: one.cause)
    evidence = in_sentences([same[0].message for same in causes.values()])
    return Verdict("accepted", evidence, worst.severity, worst.code), list(dict.fromkeys(row for _, row in harmed))


def _fitted(sent: ProbeRun, traffic: Traffic) -> Fitted | None:
    """Fit every live probe, so as to price it, or the wire test's cache probes by the provider's own counts."""
    steps = [step for own in sent.steps.values() for step in own]
    if sent.manifest.method == "wire":
        cached = {probe.capability for probe in sent.manifest.probes if probe.judge is None}
        steps = [
            replace(step, call=as_billed(step.call, step.upstream))
            for step in steps
            if step.upstream and step.call.row.workload in cached
        ]
    answered = any(step.call.route == sent.baseline and not step.call.error for step in steps)
    return fit_probes(steps, traffic) if answered else None


def _blind_groups(every: StepsBy, route: str) -> set[str]:
    """The groups of capabilities that a route cannot show, since its counts, or whole answers, ignore the request."""
    steps = [step for (_, on), own in every.items() if on == route for step in own if not step.call.error]
    sizes = [sum(block.size_bytes for block in step.sent.blocks) for step in steps]
    if len({step.call.usage.input_tokens for step in steps}) != 1 or max(sizes) < _CLEARLY_LARGER * min(sizes):
        return set()
    if len({(step.answer.text, len(step.answer.tool_calls)) for step in steps}) > 1:
        return {CACHING, ACCOUNTING}
    return {capability.group for capability in CAPABILITIES.values()}


def _obstacle(probe: Probe, steps: list[Step], manifest: Manifest) -> Verdict | None:
    """What keeps the steps from being put before the judge, if anything does."""
    if not manifest.complete and len(steps) < len(probe.steps(1)):
        return unverified("The spending cap stopped the run first.")
    if not steps and probe.stage == "corpus":
        return unverified("The corpus goes only to a gateway, and is written only in Messages, Chat and Responses.")
    if not steps:
        return CANNOT_ASK
    if probe.judges_errors:
        return None
    unusable = (step for step in steps if step.call.error or (manifest.method == "wire" and not step.upstream))
    return next(map(failed, unusable), None)


def _blamed(verdict: Verdict, control: Verdict, steps: list[Step], base: list[Step]) -> Verdict:
    """A refusal counts only where the baseline took the request, and is then as bad as it would be in a replay."""
    if control.level in ("rejected", "not_verified"):
        return verdict._replace(severity=None)
    finding = next(error_findings(Compared(as_replay([*base, *steps]), steps[0].call.route)), None)
    return verdict._replace(severity=finding.severity if finding else "review", code="errors_higher")


def _against(verdict: Verdict, control: Verdict, cost_usd: float, base_cost_usd: float) -> Verdict:
    """Nothing is held against a live route that the baseline did not show. What works at its cost is equivalent."""
    shown = control.level in WORKING or (control.level, verdict.level) == ("round_tripped", "accepted")
    if verdict.severity and not shown:
        level: Level = "round_tripped" if verdict.level == "round_tripped" else "not_verified"
        return Verdict(level, f"{verdict.evidence} The baseline did not show the effect either.")
    if cost_usd <= (1 + MATERIAL) * base_cost_usd:
        return verdict._replace(level="equivalent") if verdict.level == control.level == "honoured" else verdict
    if cost_usd > base_cost_usd > 0 and (verdict.severity == "loss" or verdict.level == "honoured"):
        costs = f"These calls cost {cost_usd / base_cost_usd:.2f} times as much as on the baseline."
        return verdict._replace(evidence=f"{verdict.evidence} {costs}")
    return verdict


@hides_errors
def conclude_probes(sent: ProbeRun, matrix: pd.DataFrame, diffs: pd.DataFrame, sample: Followed) -> Probed:
    """Gather the frames of a probe run, rank its findings, and write the shareable files."""
    uses = sample.arrivals if sent.manifest.method == "wire" else sample_uses(sent)
    findings = probe_findings(matrix, diffs, sample.diffs, uses)
    # With a sample, the figures are the sample's. The probes' own would say nothing about any traffic.
    calls = calls_frame(sample.study.run) if sample.study else sent.calls
    routes = route_stats(calls, sent.manifest.routes)
    for route, figures in routes.items():
        figures |= sample.study.routes.get(route, {}) if sample.study else {"cached_share": None, "monthly_usd": None}
        figures["levels"] = dict(Counter(matrix.loc[matrix["route"] == route, "level"]))
    more: dict[str, Any] = {"method": sent.manifest.method, "complete": sent.manifest.complete}
    if not sample.study:
        more["sampled_workloads"] = sorted(set(uses["workload"]))
    else:
        more["workloads"] = sample.study.workloads
        more["calls_per_day"] = sample.study.model.demand.production.calls_per_day
        more["cost_terms"] = cost_terms(sent.config, routes)
        hosts = {name: info.host for name, info in sent.manifest.routes.items()}  # its stages know them as simulated
        more["sent_to"] = [line | {"host": hosts[line["route"]]} for line in sent.stages[SAMPLE].sent_to]
        findings += [
            one for one in sample.study.findings if one.route != sent.baseline and one.code not in _SEEN_ON_ARRIVAL
        ]
        findings += [one for route in list(routes)[1:] for one in error_findings(Compared(sent.stages[SAMPLE], route))]
    probed = Probed(sent, rank(findings), matrix, diffs, sample, routes)

    write_summary(sent.path, sent.simulated, routes, probed.findings, matrix=probed.cells, **more)
    write_csv(matrix[list(Cell.__struct_fields__)].assign(simulated=sent.simulated), sent.path / "matrix.csv")
    if sent.manifest.method == "wire":
        lines = pd.concat([diffs.assign(rows="probes"), sample.diffs.assign(rows="sample")])
        lines = lines.drop(columns="message")
        write_csv(lines.assign(examples=lines["examples"].map(" ".join), simulated=True), sent.path / "differences.csv")
    return probed
