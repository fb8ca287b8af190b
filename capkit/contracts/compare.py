"""Compare a run record with its contract and its baseline: the issues, their cause, and the report of both."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from capkit.apis.models import family_of, listed_family, model_name
from capkit.contracts.contract import Contract
from capkit.contracts.markers import describe, find_losses, harmless_changes, is_shortened, route_shortens
from capkit.contracts.pricing import MonthlyCost
from capkit.contracts.record import SEVERAL, Record, add_up
from capkit.files import FORMAT, now_text
from capkit.findings import CODES
from capkit.text import percent, usd

Verdict = Literal["pass", "review", "fail"]
Cause = Literal["segment_changed", "route", "requests", "threshold"]

RATIO_CODE = "cached_input_ratio_below_contract"
MARKER_CODES = _SHORTENED, _LOST = "cache_lifetime_shortened", "cache_marker_lost"
_SEGMENT_CODES = ("stable_segment_changed", "stable_segment_varies", "stable_segment_missing")
_ROUTE_CODES = ("requested_model_changed", "resolved_model_changed", "model_family_changed", "fallback_used")
_UNKNOWN = "unknown"
_LONGEST_QUOTED_CHARS = 200  # of a name in a comment; no model, segment or price list needs more

# A longer question or a provider's rounding of cached tokens moves a ratio by this much, so it shows no fall.
_SAME_RATIO = 0.02
# The requests are the cause of a fall, rather than the route, if they account for most of it.
_MOST_OF_A_FALL = 0.5
# The least part of the baseline's stable tokens that an intact call is billed. That count is an estimate from bytes,
# and another model's tokenizer may need a third fewer tokens for the same text.
_INTACT_SHARE = 0.9
_INTACT_SHARE_ON_ANOTHER_MODEL = 0.6

_ACTION_BY_CAUSE = {
    "segment_changed": "Review the change to the prompt before you release it.",
    "route": "Review the route (provider, gateway, retries, fallback, cache lifetime) before promotion.",
    "requests": "Review how requests are built outside the stable segments before promotion.",
    "threshold": "Compare the minimum with cold runs of the baseline; `capkit draft` proposes one.",
}
_ASK_OWNER = "Ask the workflow's owner to review the change, and bless a new baseline if it is intended."
NO_ACTION = "No action is needed."


class Issue(Struct, frozen=True, omit_defaults=True):
    """One way in which a run departs from its contract. Its code and remedy are in `findings.CODES`."""

    # Not a Finding, because these fields and severities are the published keys and values of report.json.

    severity: Literal["review", "fail"]
    code: str
    message: str
    segment: str | None = None
    observed: float | str | None = None
    expected: str | None = None
    minimum: float | None = None
    maximum: int | None = None
    step: str | None = None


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
    notes: list[str] = []  # what changed harmlessly or was not compared; never part of the verdict
    format: int = FORMAT

    @property
    def other_notes(self) -> list[str]:
        """The notes that `next_action` does not repeat."""
        return [note for note in self.notes if note not in self.next_action]


def find_issues(contract: Contract, baseline: Record | None, candidate: Record) -> list[Issue]:
    """Every issue, failures first. With no baseline, those that the candidate has on its own."""
    for side, record in (("candidate", candidate), ("baseline", baseline)):
        if record and record.contract_id != contract.contract_id:
            message = f"The {side} is a record for another contract."
            return [Issue("fail", "contract_mismatch", message, None, record.contract_id, contract.contract_id)]
    if _is_empty(candidate):
        return [Issue("fail", "empty_run", "The candidate holds no successful call.")]
    segments = list(_segments(contract, baseline, candidate))
    issues = [
        *(segments or _dropped_prefix(baseline, candidate)),
        *_usage(contract, candidate),
        *_markers(baseline, candidate),
        *_identity(contract, baseline, candidate),
        *_limits(contract, candidate),
    ]
    return sorted(issues, key=lambda issue: issue.severity != "fail")


def _is_empty(record: Record) -> bool:
    return not record.calls and not record.totals.input_tokens


def verdict_of(issues: list[Issue]) -> Verdict:
    """The worst severity, or a pass."""
    return "fail" if any(issue.severity == "fail" for issue in issues) else "review" if issues else "pass"


def _segments(contract: Contract, baseline: Record | None, candidate: Record) -> Iterator[Issue]:
    if contract.stable_segments and not candidate.prompts_seen:
        yield Issue("fail", "prompts_unrecorded", "The log holds no whole request, so no segment can be checked.")
        return
    now, before = candidate.segment_fingerprints, baseline.segment_fingerprints if baseline else {}
    stable = contract.stable_segments
    changed = [name for name in stable if baseline and (now.get(name) or None) != (before.get(name) or None)]
    if baseline and changed and changed == stable and baseline.fingerprint_method != candidate.fingerprint_method:
        changed = []
        yield Issue("fail", "fingerprints_not_comparable", "The two records were fingerprinted by different methods.")
    for name in stable:
        if name in changed:
            yield Issue("fail", "stable_segment_changed", "A stable segment differs from the baseline's.", name)
        if values := candidate.varying_segments.get(name):
            message = f"A stable segment took {values:,} different values within this run."
            yield Issue("fail", "stable_segment_varies", message, name, values)
        if not now.get(name):
            message = "A stable segment is in no call. If it is sent, say where under `segments` in the contract."
            yield Issue("fail", "stable_segment_missing", message, name)
        elif calls := candidate.missing_segments.get(name):
            message = f"A stable segment is missing from {calls:,} of this run's calls."
            yield Issue("fail", "stable_segment_missing", message, name, calls)


def _dropped_prefix(baseline: Record | None, candidate: Record) -> Iterator[Issue]:
    """A prefix that is lost on the way leaves the ratio high, since its tokens vanish from both of its terms."""
    if baseline is None:
        return
    same_model = baseline.resolved_model == candidate.resolved_model
    intact = _INTACT_SHARE if same_model else _INTACT_SHARE_ON_ANOTHER_MODEL
    stable_tokens = {step.step_name: step.stable_tokens or 0 for step in baseline.steps}
    for step in candidate.steps:
        least = round(intact * stable_tokens.get(step.step_name, min(stable_tokens.values(), default=0)))
        if (billed := step.smallest_input_tokens) and billed < least:
            message = "A call was billed fewer input tokens than its stable segments hold."
            yield Issue("fail", "prefix_dropped", message, observed=billed, minimum=least)
            return


def _markers(baseline: Record | None, candidate: Record) -> Iterator[Issue]:
    """A test run is over before any entry expires, so its ratio cannot show a shorter lifetime."""
    if baseline is None:
        return
    for loss in find_losses(baseline, candidate):
        code = _SHORTENED if is_shortened(loss) else _LOST
        segment = loss.marker.segment or loss.marker.covers[-1][0]
        if loss.certain:
            yield Issue("fail", code, describe(loss), segment, step=loss.step)
        else:
            message = f"{describe(loss)} A smaller share of the baseline's calls did the same."
            yield Issue("review", code, message, segment, step=loss.step)
    if route_shortens(baseline, candidate):
        message = (
            "The markers ask for the longer lifetime, as in the baseline, but usage shows writes at the usual one."
        )
        yield Issue("fail", _SHORTENED, message)


def _markers_unchecked(baseline: Record | None, candidate: Record) -> str | None:
    """Why cache markers could not be compared, and what to do about it; None if they were, or nothing was."""
    if baseline is None or baseline.contract_id != candidate.contract_id or _is_empty(candidate):
        return None
    unchecked = "Cache markers and lifetimes were not checked, because the {} does not record them. To check them, {}."
    if baseline.markings is None:
        return unchecked.format("baseline", "run `capkit bless` on the log or folder of a good run")
    if candidate.markings is None:
        return unchecked.format("candidate", "name a log of its requests")
    return None


def _notes(baseline: Record | None, candidate: Record) -> list[str]:
    if unchecked := _markers_unchecked(baseline, candidate):
        return [unchecked]
    if baseline is None or baseline.contract_id != candidate.contract_id:
        return []
    changes = harmless_changes(baseline, candidate)
    return (
        [" ".join(["Caching is asked for differently, at no loss to a stable segment.", *changes])] if changes else []
    )


def _usage(contract: Contract, candidate: Record) -> Iterator[Issue]:
    minimum, ratio = contract.minimum_cached_input_ratio, candidate.totals.ratio
    if ratio is None:
        yield Issue("fail", "usage_unreported", "No cached-token count was reported, so the ratio is unknown.")
        return
    if any((part.ratio or 0) > 1 for part in (candidate.totals, *candidate.steps)):
        message = "More tokens are cached than were input. `input_tokens` must include the cached ones."
        yield Issue("fail", "usage_inconsistent", message)
    elif ratio < minimum:
        message = "The cached-input ratio is below the contract's minimum."
        yield Issue("fail", RATIO_CODE, message, observed=round(ratio, 4), minimum=minimum)
    elif (by_steps := add_up(candidate.steps).ratio) is not None and by_steps < minimum:
        message = "The totals meet the minimum, but the steps add up to less."
        yield Issue("fail", "usage_inconsistent", message, observed=round(by_steps, 4), minimum=minimum)
    if unknown := sum(step.calls if step.ratio is None else step.unreported_calls for step in candidate.steps):
        # If the ratio holds even had those calls cached nothing, a person may let the run through.
        holds = ratio * (1 - unknown / max(candidate.calls, unknown)) >= minimum
        message = f"{unknown:,} of {candidate.calls:,} calls reported no usable token counts."
        yield Issue("review" if holds else "fail", "usage_unreported", message, observed=unknown)


def _identity(contract: Contract, baseline: Record | None, candidate: Record) -> Iterator[Issue]:
    """The prices, account group and models: each as the contract has it, or else as the baseline does."""
    for field, code, message in (
        ("pricing_version", "pricing_version_changed", "This run was priced from another price list."),
        ("effective_group", "effective_group_changed", "This run was billed to another account group."),
        ("requested_model", "requested_model_changed", "This run asked for another model."),
        ("resolved_model", "resolved_model_changed", "Another model answered this run."),
    ):
        expected, observed = getattr(contract, field, None) or getattr(baseline, field, None), getattr(candidate, field)
        # A gateway may put the vendor before the same model's name.
        spelling = _model_names if field == "resolved_model" else str
        if expected is not None and (observed is None or spelling(observed) != spelling(expected)):
            yield Issue("review", code, message, observed=observed or _UNKNOWN, expected=expected)
    if expected := contract.resolved_model_family:
        # A log that keeps only the token counts names no model but the one asked for.
        claims = [candidate.provider_family or candidate.resolved_model or candidate.requested_model or _UNKNOWN]
        if listed_family(expected) and listed_family(candidate.resolved_model or ""):
            claims.append(candidate.resolved_model or "")
        if wrong := [claim for claim in claims if not _families(claim) <= _families(expected)]:
            message = "The model that answered is not of the contract's family."
            yield Issue("review", "model_family_changed", message, observed=wrong[0], expected=expected)


def _families(joined: str) -> set[str]:
    return set(map(family_of, joined.split(SEVERAL)))


def _model_names(joined: str) -> set[str]:
    return set(map(model_name, joined.split(SEVERAL)))


def _limits(contract: Contract, candidate: Record) -> Iterator[Issue]:
    retries, most = candidate.retry_count, contract.maximum_retry_count
    if most is not None and retries > most:
        message = "The run needed more retries than the contract allows."
        yield Issue("review", "retry_count_above_contract", message, observed=retries, maximum=most)
    output, most = candidate.largest_output_tokens, contract.maximum_output_tokens
    if most is not None and output > most:
        message = "An answer was longer than the contract allows."
        yield Issue("review", "output_tokens_above_contract", message, observed=output, maximum=most)
    elif most is not None and candidate.totals.output_tokens is None and candidate.totals.ratio is not None:
        yield Issue("review", "usage_unreported", "No output count was reported, so its limit cannot be checked.")
    if candidate.fallback_used and not contract.allow_fallback:
        yield Issue("review", "fallback_used", "A fallback route answered some calls.")
    if failed := sum(step.failed_calls for step in candidate.steps):
        yield Issue("review", "calls_failed", "Some calls failed for good, and are not in the ratio.", observed=failed)
    if candidate.incomplete:
        yield Issue("review", "run_incomplete", "The run stopped early, so it is not the whole workflow.")


def _cause_of(issues: list[Issue], baseline: Record | None, candidate: Record) -> tuple[Cause | None, str | None]:
    """Which side to look at, and why in a sentence; nothing where the evidence points at neither."""
    codes = {issue.code for issue in issues}
    ratio, before = candidate.totals.ratio or 0, baseline.totals.ratio if baseline else None
    fall = None if before is None else round(before - ratio, 4)
    if codes & set(_SEGMENT_CODES):
        if RATIO_CODE in codes and fall is not None and fall > _SAME_RATIO:
            return "segment_changed", "The cached-input ratio fell because a stable segment changed."
        return "segment_changed", "A stable segment did not stay the same."
    if baseline is None or codes & {"prompts_unrecorded", "fingerprints_not_comparable"}:
        return None, None
    if "prefix_dropped" in codes:
        return "route", "The stable segments did not change, but the route left part of them out, or did not count it."
    if asked := [issue for issue in issues if issue.code in MARKER_CODES and issue.step is not None]:
        less = "for less long" if all(issue.code == _SHORTENED for issue in asked) else "with fewer markers"
        return "requests", f"The stable segments did not change, but the requests cache them {less}."
    if _SHORTENED in codes:
        return "route", "The requests did not change, but the route shortens the cache's lifetime."
    if RATIO_CODE in codes and fall is not None:
        return _cause_of_fall(fall, baseline, candidate)
    if any(issue.code in _ROUTE_CODES and issue.observed != _UNKNOWN for issue in issues):
        return "route", "The stable segments did not change, but the route did."
    return None, None


def _cause_of_fall(fall: float, baseline: Record, candidate: Record) -> tuple[Cause, str]:
    """With the same segments the route is to blame, unless the requests gave it less to cache."""
    same = "The stable segments did not change"
    then, now = baseline.reuse, candidate.reuse
    if then and now:
        # A baseline that began with a warm cache cannot be compared with a run that began with a cold one.
        if now.cold_start_ratio > _SAME_RATIO:
            fall = round(then.cold_start_ratio - now.cold_start_ratio, 4)
        if fall <= _SAME_RATIO:
            return "threshold", f"{same}, and from a cold start the baseline does no better."
        if then.repeated_share - now.repeated_share > fall * _MOST_OF_A_FALL:
            shares = f"{now.repeated_share:.0%} against {then.repeated_share:.0%}"
            if candidate.calls < baseline.calls:
                shares += f", in a shorter run ({candidate.calls:,} against {baseline.calls:,} calls)"
            return "requests", f"{same}, but less of each prompt repeats the start of an earlier one: {shares}."
        if then.marked_share - now.marked_share > fall * _MOST_OF_A_FALL:
            shares = f"{now.marked_share:.0%} against {then.marked_share:.0%}"
            return "requests", f"{same}, but cache markers cover less of the prompt: {shares}."
    elif fall <= 0:
        return "threshold", f"{same}, and the baseline does no better."
    return "route", f"{same}, yet the cached-input ratio fell. That points at the route."


def build_report(
    contract: Contract, baseline: Record | None, candidate: Record, issues: list[Issue], cost: MonthlyCost, mode: str
) -> Report:
    """Put the verdict, its cause and the next action together."""
    verdict, (cause, explanation) = verdict_of(issues), _cause_of(issues, baseline, candidate)
    actions = [_action(issues, cause), _markers_unchecked(baseline, candidate)]
    return Report(
        contract_id=contract.contract_id,
        candidate_run_id=candidate.run_id,
        verdict=verdict,
        checked_at=now_text(),
        pricing_version=candidate.pricing_version,
        resolved_model=candidate.resolved_model,
        cached_input_ratio=_rounded(candidate),
        minimum_cached_input_ratio=contract.minimum_cached_input_ratio,
        changed_segments=list(dict.fromkeys(i.segment for i in issues if i.segment and i.code in _SEGMENT_CODES)),
        retry_count=candidate.retry_count,
        fallback_used=candidate.fallback_used,
        next_action=" ".join(filter(None, actions)) or NO_ACTION,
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
        notes=_notes(baseline, candidate),
    )


def _action(issues: list[Issue], cause: Cause | None) -> str | None:
    """What to do about the issues: by their cause if one is known, or else by the first."""
    if cause == "requests" and (code := next((one.code for one in issues if one.code in MARKER_CODES), None)):
        return CODES[code].remedy
    if cause:
        return _ACTION_BY_CAUSE[cause]
    return (CODES[issues[0].code].remedy or _ASK_OWNER) if issues else None


def _rounded(record: Record | None) -> float | None:
    ratio = record.totals.ratio if record else None
    return None if ratio is None else round(ratio, 4)


def details(issue: Issue) -> str:
    """An issue's message, with the segment and the values that it is about, each as code."""
    facts = {name: getattr(issue, name) for name in ("segment", "step", "observed", "expected", "minimum", "maximum")}
    listed = ", ".join(f"{name} {_code(value)}" for name, value in facts.items() if value is not None)
    return f"{issue.message} ({listed})" if listed else issue.message


def comment(report: Report, owner: str | None) -> str:
    """A comment for a pull request. Text from a user or a gateway goes in a code span, so it is not rendered."""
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
        *report.other_notes,
        report.copied_from_contract
        and f"Copied from the contract, not checked: {', '.join(map(_code, report.copied_from_contract))}.",
    ]
    return "\n\n".join(str(paragraph) for paragraph in paragraphs if paragraph) + "\n"


def _code(value: object) -> str:
    escaped = re.sub(r"[`|<>\s]+", " ", str(value)).strip()[:_LONGEST_QUOTED_CHARS]
    return _UNKNOWN if value is None else f"`{escaped or '?'}`"
