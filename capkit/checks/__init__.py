"""One detector for each fault. The replay puts them to a whole run, and a live probe to its own few calls.

A detector is a predicate on a call or a pair, whose severity `chance.severity_of` sets, or else a proof.
"""

import pandas as pd
from msgspec.structs import replace

from capkit.apis.correspondences import asked_for_by
from capkit.apis.translate.fields import dotted_path
from capkit.checks.answers import (
    Compared,
    Pair,
    ending_findings,
    field_findings,
    signature_findings,
    tool_call_findings,
)
from capkit.checks.delivery import (
    buffered_findings,
    error_findings,
    model_findings,
    response_cache_findings,
    truncated_findings,
)
from capkit.checks.validity import ignored_request_findings, unreadable_findings
from capkit.diff.report import first_pairs
from capkit.findings import MAX_EXAMPLES, Finding, rank
from capkit.groups import grouped
from capkit.runs import Run

__all__ = ["response_cache_findings", "response_findings"]

_DETECTORS = (
    signature_findings,
    ending_findings,
    tool_call_findings,
    unreadable_findings,
    field_findings,
    model_findings,
    buffered_findings,
)
_EXCUSABLE = ("signature_lost", "field_lost", "stop_reason_collapsed", "value_changed")


def response_findings(run: Run, diffs: pd.DataFrame) -> list[Finding]:
    """Return every finding about the routes' answers, response caches included, ranked. `diffs` is `diff_run(run)`."""
    findings = response_cache_findings(run)
    for route in run.compared:
        by_mode, pairs = [], []
        for stream, calls in first_pairs(run, route).items():
            lines = list(diffs[(diffs["route"] == route) & (diffs["stream"] == stream)].itertuples())
            compared = Compared(run, route, stream, [Pair.of(*pair) for pair in calls], lines)
            pairs += compared.pairs
            by_mode += [_excused(finding, compared) for detect in _DETECTORS for finding in detect(compared)]
        findings += ignored_request_findings(run, pairs)
        findings += [*_both_modes_as_one(by_mode), *truncated_findings(run, route), *error_findings(run, route)]
    return rank(findings)


def _excused(finding: Finding, compared: Compared) -> Finding:
    """Downgrade a finding if capkit's translation dropped the field that it depends on."""
    not_carried = compared.run.not_carried.get(compared.route, {})
    if not not_carried or finding.code not in _EXCUSABLE:
        return finding
    line = next((line for line in compared.lines if line.path == finding.path and line.verdict != "noise"), None)
    part = "reasoning" if finding.code == "signature_lost" else line.part or line.role if line else ""
    part = "reasoning" if part == "reasoning_tokens" else part
    not_carried = {dotted_path(path): rows for path, rows in not_carried.items()}
    fields = [field for field in not_carried if asked_for_by(field, part, finding.path or "")]
    if not fields or sum(not_carried[field] for field in fields) < (finding.count or 0) / 2:
        return finding
    cause = f"capkit could not carry `{fields[0]}` to this route's API"
    return replace(
        finding,
        severity="info" if sum(not_carried[field] for field in fields) >= (finding.count or 0) else "review",
        message=f"{cause}, so this may not be the gateway's doing. {finding.message}",
        remedy="To test it, give the rows a body for this route under `requests`.",
    )


def _both_modes_as_one(findings: list[Finding]) -> list[Finding]:
    """Add up a finding that reads the same for streamed and unstreamed calls."""
    alike = grouped(findings, lambda finding: (finding.code, finding.severity, finding.message))
    joined = []
    for same in alike.values():
        if sorted(bool(finding.stream) for finding in same) != [False, True]:
            joined += same
            continue
        one, other = same
        joined.append(
            replace(
                one,
                stream=None,
                count=(one.count or 0) + (other.count or 0),
                of=(one.of or 0) + (other.of or 0),
                examples=(*one.examples, *other.examples)[:MAX_EXAMPLES],
                rows=one.rows + other.rows,
                workloads=tuple(sorted({*one.workloads, *other.workloads})),
            )
        )
    return joined
