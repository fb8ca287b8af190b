"""One detector for each fault. The replay runs them on a whole run, and a live probe on its own few calls.

A detector is a predicate on a call or a pair, whose severity `chance.severity_of` sets, or else a proof.
`_DETECTORS` lists those of answers. Token counts are checked in counts.py, which the cache's fit calls, since it needs
the corrected counts as well as the findings.
"""

from collections.abc import Callable, Iterator
from typing import Literal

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
    stored_answer_findings,
    truncated_findings,
)
from capkit.checks.validity import ignored_request_findings, unreadable_findings
from capkit.diff.report import first_pairs
from capkit.findings import MAX_EXAMPLES, Finding, rank
from capkit.groups import grouped
from capkit.runs import Run

# Every detector of a fault in answers. One is given a route's streamed and unstreamed calls apart, since a gateway
# often breaks only one kind, or together, where splitting them would only weaken its paired test.
_DETECTORS: dict[Callable[[Compared], Iterator[Finding]], Literal["apart", "together"]] = {
    stored_answer_findings: "together",
    ignored_request_findings: "together",
    signature_findings: "apart",
    ending_findings: "apart",
    tool_call_findings: "apart",
    unreadable_findings: "apart",
    field_findings: "apart",
    model_findings: "apart",
    buffered_findings: "apart",
    truncated_findings: "together",
    error_findings: "together",
}
TRANSLATION_SHARE = 0.5  # of a finding's count: a field that capkit dropped from fewer rows leaves most unexplained
_TRANSLATION_CAN_CAUSE = ("signature_lost", "field_lost", "stop_reason_collapsed", "value_changed")


def response_findings(run: Run, diffs: pd.DataFrame) -> list[Finding]:
    """Return every finding about the routes' answers, ranked. `diffs` is `diff_run(run)`."""
    findings = list(stored_answer_findings(Compared(run, run.baseline)))  # the one fault that needs no other route
    for route in run.compared:
        apart = []
        for stream, calls in first_pairs(run, route).items():
            lines = list(diffs[(diffs["route"] == route) & (diffs["stream"] == stream)].itertuples())
            apart.append(Compared(run, route, stream, [Pair.of(*pair) for pair in calls], lines))
        together = Compared(run, route, pairs=[pair for compared in apart for pair in compared.pairs])
        for detect, how in _DETECTORS.items():
            given = apart if how == "apart" else [together]
            findings += _merge_streaming_modes(
                [_allow_for_translation(finding, compared) for compared in given for finding in detect(compared)]
            )
    return rank(findings)


def response_cache_findings(run: Run) -> list[Finding]:
    """Return only the findings about stored answers, on every route and the baseline."""
    return [finding for route in run.routes for finding in stored_answer_findings(Compared(run, route))]


def _allow_for_translation(finding: Finding, compared: Compared) -> Finding:
    """Downgrade a finding if capkit's translation dropped the field that it depends on."""
    not_carried = compared.run.not_carried.get(compared.route, {})
    if not not_carried or finding.code not in _TRANSLATION_CAN_CAUSE:
        return finding
    line = next((line for line in compared.lines if line.path == finding.path and line.verdict != "noise"), None)
    part = "reasoning" if finding.code == "signature_lost" else line.part or line.role if line else ""
    part = "reasoning" if part == "reasoning_tokens" else part
    not_carried = {dotted_path(path): rows for path, rows in not_carried.items()}
    fields = [field for field in not_carried if asked_for_by(field, part, finding.path or "")]
    dropped = sum(not_carried[field] for field in fields)
    if not fields or dropped < TRANSLATION_SHARE * (finding.count or 0):
        return finding
    cause = f"capkit could not carry `{fields[0]}` to this route's API"
    return replace(
        finding,
        severity="info" if dropped >= (finding.count or 0) else "review",
        message=f"{cause}, so this may not be the gateway's doing. {finding.message}",
        remedy="To test it, give the rows a body for this route under `requests`.",
    )


def _merge_streaming_modes(findings: list[Finding]) -> list[Finding]:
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
