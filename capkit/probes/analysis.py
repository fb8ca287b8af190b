"""From a probe run's folder to its matrix, findings and summary, without sending anything."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict, replace

from capkit.cache.replayed import fit_behaviours
from capkit.config import Config
from capkit.config.sections import Traffic
from capkit.cost.model import monthly_costs
from capkit.cost.production import read_production
from capkit.cost.replayed import cost_model
from capkit.cost.study import Study, study
from capkit.findings import MAX_EXAMPLES, Finding, Severity, rank
from capkit.frames import calls_frame, pairs_frame
from capkit.probes.capabilities import CAPABILITIES
from capkit.probes.differences import DIFF_COLUMNS, Tally, diff_sides, follow_sample
from capkit.probes.evidence import gather, match_upstream
from capkit.probes.manifest import SAMPLE, Manifest
from capkit.probes.matrix import fill_matrix, matrix_findings
from capkit.probes.records import Cell, Extras
from capkit.runs import Run, load_run
from capkit.runs.records import PriceBook
from capkit.summary import route_stats, write_csv, write_summary
from capkit.text import counted

_CHECKED_APART = ("root['headers']", "root['model']")  # by `beta_headers` and `same_model`
_SEEN_ON_ARRIVAL = ("cache_ttl_unverified", "cache_unreported")  # unknown to a replay; the wire test checks both


class Followed(Struct, frozen=True):
    """What became of the user's own requests in the wire test."""

    run: Run
    diffs: pd.DataFrame
    tallies: dict[tuple[str, str], Tally]  # by route and capability
    study: Study


class Probed(Struct, frozen=True):
    """The result of a probe run."""

    path: Path
    manifest: Manifest
    cells: list[Cell]
    findings: list[Finding]
    diffs: pd.DataFrame  # of the probes' own calls; empty for live probes
    routes: dict[str, dict[str, Any]]
    spent_usd: float
    sample: Followed | None

    def __repr__(self) -> str:
        return f"<{len(self.cells)} cells and {len(self.findings)} findings in {self.path}>"

    @property
    def simulated(self) -> bool:
        """Whether the sandbox answered in place of any route."""
        return any(route.simulated for route in self.manifest.routes.values())

    @property
    def matrix(self) -> pd.DataFrame:
        """The cells as a table."""
        return pd.DataFrame([asdict(cell) for cell in self.cells], columns=Cell.__struct_fields__)


def analyse(folder: Path, manifest: Manifest, config: Config, runs: dict[str, Run] | None = None) -> Probed:
    """Judge a probe run, and write its summary and tables. Pass its `runs` if they are at hand."""
    evidence, wire = manifest.evidence(folder), manifest.method == "wire"
    runs = runs or {stage: load_run(evidence / stage) for stage in manifest.stages}
    probing = [run for stage, run in runs.items() if stage != SAMPLE]
    extras = dict.fromkeys(manifest.routes, Extras()) | manifest.extras
    seen = gather(probing, extras, match_upstream(probing, evidence, manifest.nonce) if wire else {})
    prices: PriceBook = {route: {} for route in manifest.routes}
    for run in probing:
        for route, rates in _repriced(run, config).prices.items():
            prices[route] |= rates
    cells = fill_matrix(manifest, seen, prices)
    frames = [
        diff_sides(route, (step for (_, on), steps in seen.items() if on == route for step in steps), extras[route])
        for route in (list(manifest.routes)[1:] if wire else ())
    ]
    diffs = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=DIFF_COLUMNS)
    sample = None
    if SAMPLE in runs:
        sample_diffs, tallies, billed = follow_sample(runs[SAMPLE], evidence, extras)
        sample = Followed(runs[SAMPLE], sample_diffs, tallies, _studied(_repriced(billed, config), config))
    probed = Probed(
        path=folder,
        manifest=manifest,
        cells=cells,
        findings=rank([*_with_sample(matrix_findings(cells), sample), *_lost_from_answers(diffs)]),
        diffs=diffs,
        routes={route: _route_figures(route, probing, cells, sample) for route in manifest.routes},
        spent_usd=0.0 if wire else sum(run.spent_usd for run in probing),
        sample=sample,
    )
    _write(probed)
    return probed


def _repriced(run: Run, config: Config) -> Run:
    """Use the config's prices as they are now, which may have been added or mended since the run."""
    return run.repriced(config) if config.prices or config.routes else run


def _studied(run: Run, config: Config) -> Study:
    """Price the sample as a replay would."""
    production = read_production(
        config.traffic or Traffic(), Path(run.plan.sample_path) if run.plan.sample_path else None
    )
    model = cost_model(fit_behaviours(run, pairs_frame(calls_frame(run), run.baseline), production.traffic), production)
    return study(model, monthly_costs(model))


def _route_figures(route: str, probing: list[Run], cells: list[Cell], sample: Followed | None) -> dict[str, Any]:
    """With a sample, the figures are the sample's. The probes' own would say nothing about any traffic."""
    calls = pd.concat([calls_frame(run) for run in ([sample.study.run] if sample else probing)], ignore_index=True)
    stats = route_stats(calls, [route])[route]
    costs = sample.study.routes.get(route, {}) if sample else {"cached_share": None, "monthly_usd": None}
    return stats | costs | {"levels": dict(Counter(cell.level for cell in cells if cell.route == route))}


def _with_sample(probed: dict[tuple[str, str], Finding], sample: Followed | None) -> list[Finding]:
    """Say how many of the user's rows each loss touches, and add what only those rows show."""
    if sample is None:
        return list(probed.values())
    findings = dict(probed)
    for (route, name), tally in sample.tallies.items():
        if not tally.lost:
            continue
        capability, rows = CAPABILITIES[name], [call.row for call in tally.lost]
        # A flag whose feature has left beta is rightly dropped, and capkit cannot know which those are.
        own = Finding(capability.code, route, "review" if name == "beta_headers" else "loss", "")
        base = findings.get((route, name))
        if base is None or base.severity != "loss":
            base = replace(own, message=f"{capability.title} (`{name}`): did not arrive intact. {capability.stake}")
        findings[route, name] = replace(
            base,
            message=f"{base.message} It happened to {len(rows):,} of the {tally.asked:,} sample rows that use it.",
            count=len(rows),
            of=tally.asked,
            examples=tuple(row.id for row in rows[:MAX_EXAMPLES]),
            workloads=tuple(sorted({row.workload for row in rows})),
        )
    priced = [f for f in sample.study.findings if f.route != sample.run.baseline and f.code not in _SEEN_ON_ARRIVAL]
    return [*findings.values(), *priced, *_altered_fields(sample.diffs), *_refused_rows(sample.run)]


def _altered_fields(diffs: pd.DataFrame) -> Iterator[Finding]:
    """The fields of the user's rows that were lost, or given another value."""
    for line in diffs[diffs["side"] == "request"].to_dict("records"):
        path, rows = line["path"], counted(line["count"], "sample row")
        found = partial(
            Finding, route=line["route"], count=line["count"], of=line["of"], path=path, examples=line["examples"]
        )
        if path.startswith(_CHECKED_APART):
            continue
        if line["verdict"] == "lost":
            severity: Severity = "review" if line["translated"] else "loss"  # two translations may both be right
            yield found("field_lost", severity=severity, message=f"`{path}` never arrived intact in {rows}.")
        elif line["verdict"] == "changed" and not line["translated"] and line["note"] not in ("retyped", "merged"):
            yield found("value_changed", severity="review", message=f"`{path}` arrived changed in {rows}.")


def _lost_from_answers(diffs: pd.DataFrame) -> list[Finding]:
    """One finding a route, for fields that may have no capability. A translation always leaves some behind."""
    gone = diffs[(diffs["side"] == "response") & (diffs["verdict"] == "lost") & ~diffs["translated"].astype(bool)]
    findings = []
    for route, lines in gone.groupby("route", sort=False):
        path, count, of = lines.iloc[0][["path", "count", "of"]]
        others = f", nor did {counted(len(lines) - 1, 'other path')}" if len(lines) > 1 else ""
        message = f"In the provider's answers, `{path}` did not come back intact{others}. See `differences.csv`."
        findings.append(Finding("field_lost", str(route), "review", message, int(count), int(of), path=path))
    return findings


def _refused_rows(run: Run) -> list[Finding]:
    answered = {call.row.id for call in run.calls if call.route == run.baseline and not call.error}
    findings = []
    for route in run.compared:
        rows = [c.row for c in run.calls if c.route == route and c.error and not c.repeat and c.row.id in answered]
        if rows:
            message = f"{len(rows):,} sample rows failed on this route and not directly, so their fields are unchecked."
            examples = tuple(row.id for row in rows[:MAX_EXAMPLES])
            findings.append(
                Finding("errors_higher", route, "review", message, len(rows), len(answered), examples=examples)
            )
    return findings


def _write(probed: Probed) -> None:
    more: dict[str, Any] = {"method": probed.manifest.method, "complete": probed.manifest.complete}
    if probed.sample:
        more["workloads"] = probed.sample.study.workloads
    write_summary(probed.path, probed.simulated, probed.routes, probed.findings, matrix=probed.cells, **more)
    write_csv(probed.matrix.assign(simulated=probed.simulated), probed.path / "matrix.csv")
    if probed.manifest.method == "wire":
        parts = {"probes": probed.diffs} | ({"sample": probed.sample.diffs} if probed.sample else {})
        diffs = pd.concat([frame.assign(rows=name, simulated=True) for name, frame in parts.items()])
        write_csv(diffs.assign(examples=diffs["examples"].map(" ".join)), probed.path / "differences.csv")
