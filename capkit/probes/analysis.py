"""From a probe run's folder to its matrix, findings and summary, without sending anything."""

from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict, replace

from capkit.config import Config
from capkit.cost.study import Study, study
from capkit.findings import MAX_EXAMPLES, Finding, rank
from capkit.prices import freeze_prices
from capkit.probes.capabilities import CAPABILITIES
from capkit.probes.differences import DIFF_COLUMNS, Tally, diff_sides, follow_sample
from capkit.probes.evidence import gather, match_upstream
from capkit.probes.manifest import SAMPLE, Manifest
from capkit.probes.matrix import fill_matrix, matrix_findings
from capkit.probes.records import Cell
from capkit.runs import Run, load_run
from capkit.runs.records import PriceBook
from capkit.summary import call_stats, write_csv, write_summary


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
    seen = gather(probing, match_upstream(probing, evidence, manifest.nonce) if wire else None)
    prices: PriceBook = {route: {} for route in manifest.routes}
    for run in probing:
        for route, rates in _repriced(run, config).prices.items():
            prices[route] |= rates
    cells = fill_matrix(manifest, seen, prices)
    frames = [
        diff_sides(route, (step for (_, on), steps in seen.items() if on == route for step in steps))
        for route in (list(manifest.routes)[1:] if wire else ())
    ]
    sample = None
    if SAMPLE in runs:
        diffs, tallies, billed = follow_sample(runs[SAMPLE], evidence)
        sample = Followed(runs[SAMPLE], diffs, tallies, study(_repriced(billed, config), config))
    probed = Probed(
        path=folder,
        manifest=manifest,
        cells=cells,
        findings=rank(_with_sample(matrix_findings(cells), sample)),
        diffs=pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=DIFF_COLUMNS),
        routes={route: _route_figures(route, probing, cells, sample) for route in manifest.routes},
        spent_usd=0.0 if wire else sum(run.spent_usd for run in probing),
        sample=sample,
    )
    _write(probed)
    return probed


def _repriced(run: Run, config: Config) -> Run:
    """Use the config's prices as they are now, which may have been added or mended since the run."""
    if not config.prices and not config.routes:
        return run
    original = {call.row.id: call.model or "" for call in run.calls if call.route == run.baseline}
    wanted: dict[str, dict[str, str]] = {route: {} for route in run.routes}
    for call in run.calls:
        wanted[call.route].setdefault(call.model or "", original.get(call.row.id, call.model or ""))
    return replace(run, prices=freeze_prices(config, wanted))


def _route_figures(route: str, probing: list[Run], cells: list[Cell], sample: Followed | None) -> dict[str, Any]:
    """With a sample, the figures are the sample's. The probes' own would say nothing about any traffic."""
    stats = call_stats(
        [call for run in ([sample.study.run] if sample else probing) for call in run.calls if call.route == route]
    )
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
    priced = [finding for finding in sample.study.findings if finding.route != sample.run.baseline]
    return [*findings.values(), *priced, *_lost_fields(sample.diffs), *_refused_rows(sample.run)]


def _lost_fields(diffs: pd.DataFrame) -> list[Finding]:
    """Headers are left to the check of beta flags."""
    in_body = ~diffs["path"].astype(str).str.startswith("root['headers']")
    gone = diffs[(diffs["side"] == "request") & (diffs["verdict"] == "lost") & in_body]
    return [
        Finding(
            code="field_lost",
            route=line["route"],
            severity="review" if line["translated"] else "loss",  # two translations may differ and both be right
            message=f"`{line['path']}` never arrived intact at the provider in {line['count']:,} sample rows.",
            count=line["count"],
            of=line["of"],
            path=line["path"],
            examples=line["examples"],
        )
        for line in gone.to_dict("records")
    ]


def _refused_rows(run: Run) -> list[Finding]:
    answered = {call.row.id for call in run.calls if call.route == run.baseline and not call.error}
    findings = []
    for route in list(run.routes)[1:]:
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
