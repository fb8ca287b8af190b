"""The gate's report, for a program as JSON and for a pull request as Markdown."""

import re

from msgspec import Struct

from capkit.contracts.compare import SEGMENT_CODES, Cause, Issue, Verdict, cause_of, verdict_of
from capkit.contracts.contract import Contract
from capkit.contracts.pricing import MonthlyCost
from capkit.contracts.record import Record
from capkit.files import FORMAT, now_text
from capkit.text import percent, usd

_ACTION_BY_CAUSE = {
    "segment_changed": "Review the change to the prompt before you release it.",
    "route": "Review the route (provider, gateway, retries, fallback, cache lifetime) before promotion.",
    "requests": "Review how requests are built outside the stable segments before promotion.",
    "threshold": "Compare the minimum with cold runs of the baseline; `capkit draft` proposes one.",
}
_ACTION_BY_CODE = {
    "contract_mismatch": "Name the record and the baseline that belong to this contract.",
    "empty_run": "Run the workflow again, and check that it logs its calls.",
    "usage_unreported": "Make every call report its cached-token counts; a streamed call may have to ask for usage.",
    "usage_inconsistent": "Mend the token accounting that wrote this record.",
    "prompts_unrecorded": "Log each call's whole request, or supply a run record with fingerprints.",
    "fingerprints_not_comparable": "Bless a baseline that was recorded in the same way as the candidate.",
    "cached_input_ratio_below_contract": "Find out why less is cached than the contract asks, before promotion.",
    "pricing_version_changed": "Review the new prices, then put their version in the contract.",
    "baseline_missing": "Make the first baseline with `capkit bless`.",
    "baseline_edited": "Restore the baseline, or replace it with `capkit bless`.",
}


class Report(Struct, frozen=True, kw_only=True):
    """Every field is safe to share. None means unknown."""

    contract_id: str
    candidate_run_id: str
    verdict: Verdict
    checked_at: str
    pricing_version: str | None
    resolved_model: str | None
    cached_input_ratio: float | None
    minimum_cached_input_ratio: float
    changed_segments: list[str]
    retry_count: int
    fallback_used: bool
    next_action: str
    cause: Cause | None
    explanation: str | None
    baseline_run_id: str | None
    baseline_cached_input_ratio: float | None
    monthly_usd: float | None  # more than the baseline
    monthly_usd_basis: str
    issues: list[Issue]
    mode: str
    blocked: bool
    simulated: bool
    route: str | None
    requested_model: str | None
    pricing_source: str | None
    pricing_checked_at: str | None
    effective_group: str | None
    copied_from_contract: list[str]  # and so not checked against it
    format: int = FORMAT


def build_report(
    contract: Contract, baseline: Record | None, candidate: Record, issues: list[Issue], cost: MonthlyCost, mode: str
) -> Report:
    """Put the verdict, its cause and the next action together."""
    verdict, (cause, explanation) = verdict_of(issues), cause_of(issues, baseline, candidate)
    action = "No action is needed."
    if issues:
        fallback = "Ask the workflow's owner to review the change, and bless a new baseline if it is intended."
        action = _ACTION_BY_CAUSE.get(cause or "") or _ACTION_BY_CODE.get(issues[0].code, fallback)
    return Report(
        contract_id=contract.contract_id,
        candidate_run_id=candidate.run_id,
        verdict=verdict,
        checked_at=now_text(),
        pricing_version=candidate.pricing_version,
        resolved_model=candidate.resolved_model,
        cached_input_ratio=_rounded(candidate),
        minimum_cached_input_ratio=contract.minimum_cached_input_ratio,
        changed_segments=list(dict.fromkeys(i.segment for i in issues if i.segment and i.code in SEGMENT_CODES)),
        retry_count=candidate.retry_count,
        fallback_used=candidate.fallback_used,
        next_action=action,
        cause=cause,
        explanation=explanation,
        baseline_run_id=baseline.run_id if baseline else None,
        baseline_cached_input_ratio=_rounded(baseline),
        monthly_usd=cost.usd,
        monthly_usd_basis=cost.basis,
        issues=issues,
        mode=mode,
        blocked=mode == "enforce" and verdict == "fail",
        simulated=candidate.simulated or bool(baseline and baseline.simulated),
        route=candidate.route,
        requested_model=candidate.requested_model,
        pricing_source=candidate.pricing_source,
        pricing_checked_at=candidate.pricing_checked_at,
        effective_group=candidate.effective_group,
        copied_from_contract=candidate.copied_from_contract,
    )


def _rounded(record: Record | None) -> float | None:
    ratio = record.totals.ratio if record else None
    return None if ratio is None else round(ratio, 4)


def details(issue: Issue) -> str:
    """An issue's message, with the segment and the values that it is about, each as code."""
    facts = {name: getattr(issue, name) for name in ("segment", "observed", "expected", "minimum", "maximum")}
    listed = ", ".join(f"{name} {_code(value)}" for name, value in facts.items() if value is not None)
    return f"{issue.message} ({listed})" if listed else issue.message


def comment(report: Report, owner: str | None) -> str:
    """A comment for a pull request. Whatever a user or a gateway wrote stands in a code span, where it is inert."""
    facts = {
        "Cached-input ratio": percent(report.cached_input_ratio),
        "Baseline": percent(report.baseline_cached_input_ratio),
        "Contract minimum": percent(report.minimum_cached_input_ratio),
        "Changed segments": ", ".join(map(_code, report.changed_segments)) or "none",
        "Extra cost a month": f"{usd(report.monthly_usd)}. {report.monthly_usd_basis}",
        "Retries": f"{report.retry_count:,}{', and a fallback' if report.fallback_used else ''}",
        "Model": f"{_code(report.requested_model)} asked for, {_code(report.resolved_model)} answered",
        "Prices": f"{_code(report.pricing_source)}, version {_code(report.pricing_version)}",
        "Run": _code(report.candidate_run_id) + (f", route {_code(report.route)}" if report.route else ""),
    }
    paragraphs = [
        f"### Cache contract {_code(report.contract_id)}: {report.verdict}",
        report.simulated and "**Simulated:** capkit's sandbox answered these calls.",
        report.explanation,
        f"**Next action:** {report.next_action}" + (f" Owner: {_code(owner)}." if owner and report.issues else ""),
        "| | |\n|---|---|\n" + "\n".join(f"| {name} | {value} |" for name, value in facts.items()),
        "\n".join(f"- **{issue.severity}** `{issue.code}`: {details(issue)}" for issue in report.issues),
        report.copied_from_contract
        and f"Copied from the contract, not checked: {', '.join(map(_code, report.copied_from_contract))}.",
    ]
    return "\n\n".join(str(paragraph) for paragraph in paragraphs if paragraph) + "\n"


def _code(value: object) -> str:
    return "unknown" if value is None else "`" + (re.sub(r"[`|<>\s]+", " ", str(value)).strip()[:200] or "?") + "`"
