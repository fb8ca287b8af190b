"""Judge a run record against its contract and its baseline, and say which side a fall points at."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from capkit.apis.models import family_of, listed_family, model_name
from capkit.contracts.contract import Contract
from capkit.contracts.record import Record, add_up

Verdict = Literal["pass", "review", "fail"]
Cause = Literal["segment_changed", "route", "requests", "threshold"]

SEGMENT_CODES = ("stable_segment_changed", "stable_segment_varies", "stable_segment_missing")
RATIO_CODE = "cached_input_ratio_below_contract"
SEVERAL = ", "  # joins the models, or the families, of a run that met more than one
_ROUTE_CODES = ("requested_model_changed", "resolved_model_changed", "model_family_changed", "fallback_used")
_UNKNOWN = "unknown"
_SAME_RATIO = 0.02  # two ratios this close do not show a fall
# The least part of the baseline's stable tokens that an intact call is billed. Another model counts differently.
_INTACT, _INTACT_ON_ANOTHER_MODEL = 0.9, 0.6


class Issue(Struct, frozen=True, omit_defaults=True):
    """One way in which a run departs from its contract."""

    severity: Literal["review", "fail"]
    code: str
    message: str
    segment: str | None = None
    observed: float | str | None = None
    expected: str | None = None
    minimum: float | None = None
    maximum: int | None = None


def compare(contract: Contract, baseline: Record | None, candidate: Record) -> list[Issue]:
    """Every issue, failures first. With no baseline, those that the candidate has on its own."""
    for side, record in (("candidate", candidate), ("baseline", baseline)):
        if record and record.contract_id != contract.contract_id:
            message = f"The {side} is a record for another contract."
            return [Issue("fail", "contract_mismatch", message, None, record.contract_id, contract.contract_id)]
    totals = candidate.totals
    if not candidate.calls and not totals.input_tokens:
        return [Issue("fail", "empty_run", "The candidate holds no successful call.")]
    segments = list(_segments(contract, baseline, candidate))
    issues = [
        *(segments or _dropped_prefix(baseline, candidate)),
        *_usage(contract, candidate),
        *_identity(contract, baseline, candidate),
        *_limits(contract, candidate),
    ]
    return sorted(issues, key=lambda issue: issue.severity != "fail")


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
    intact = _INTACT if baseline.resolved_model == candidate.resolved_model else _INTACT_ON_ANOTHER_MODEL
    stable_tokens = {step.step_name: step.stable_tokens or 0 for step in baseline.steps}
    for step in candidate.steps:
        least = round(intact * stable_tokens.get(step.step_name, min(stable_tokens.values(), default=0)))
        if (billed := step.smallest_input_tokens) and billed < least:
            message = "A call was billed fewer input tokens than its stable segments hold."
            yield Issue("fail", "prefix_dropped", message, observed=billed, minimum=least)
            return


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


def cause_of(issues: list[Issue], baseline: Record | None, candidate: Record) -> tuple[Cause | None, str | None]:
    """Which side to look at, and why in a sentence; nothing where the evidence points at neither."""
    codes = {issue.code for issue in issues}
    ratio, before = candidate.totals.ratio or 0, baseline.totals.ratio if baseline else None
    fall = None if before is None else before - ratio
    if codes & set(SEGMENT_CODES):
        if RATIO_CODE in codes and fall is not None and fall > _SAME_RATIO:
            return "segment_changed", "The cached-input ratio fell because a stable segment changed."
        return "segment_changed", "A stable segment did not stay the same."
    if baseline is None or codes & {"prompts_unrecorded", "fingerprints_not_comparable"}:
        return None, None
    if "prefix_dropped" in codes:
        return "route", "The stable segments did not change, but the route left part of them out, or did not count it."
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
        # A baseline that began with a warm cache is no yardstick for a run that began with a cold one.
        if now.cold_start_ratio > _SAME_RATIO:
            fall = then.cold_start_ratio - now.cold_start_ratio
        if fall <= _SAME_RATIO:
            return "threshold", f"{same}, and from a cold start the baseline does no better."
        if then.repeated_share - now.repeated_share > fall / 2:
            shares = f"{now.repeated_share:.0%} against {then.repeated_share:.0%}"
            if candidate.calls < baseline.calls:
                shares += f", in a shorter run ({candidate.calls:,} against {baseline.calls:,} calls)"
            return "requests", f"{same}, but less of each prompt repeats the start of an earlier one: {shares}."
        if then.marked_share - now.marked_share > fall / 2:
            shares = f"{now.marked_share:.0%} against {then.marked_share:.0%}"
            return "requests", f"{same}, but cache markers cover less of the prompt: {shares}."
    elif fall <= 0:
        return "threshold", f"{same}, and the baseline does no better."
    return "route", f"{same}, yet the cached-input ratio fell. That points at the route."
