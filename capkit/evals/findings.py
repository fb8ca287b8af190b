"""What an eval shows, as findings."""

import pandas as pd
from msgspec.structs import replace

from capkit.config.sections import Rule
from capkit.evals.compare import Consistency, Gap, gap_over
from capkit.evals.decision import outcome
from capkit.findings import MAX_EXAMPLES, Finding, Severity

FLIP_LEVEL = 0.05
DOUBT = 0.001  # an equal route falls below zero at 95% once in forty evals: too often for an accusation

_UNUSABLE = {
    "error": (
        "eval_errors",
        "calls failed. They are not wrong answers, and are left out of the pass rate.",
        "Find out why they failed, then run those tasks again.",
    ),
    "missing": (
        "eval_missing",
        "planned calls were never made.",
        "Finish the run: raise the cap or mend what stopped it. Remove tasks that cannot be sent on this route.",
    ),
    "cached": (
        "response_cached",
        "answers came from a response cache, so they are not fresh trials.",
        "Switch the cache off (promptfoo: --no-cache) and run the eval again.",
    ),
    "ungraded": (
        "eval_ungraded",
        "answers had no assertion, so they pass whatever they say.",
        "Give those tests an assertion, or remove them.",
    ),
}


def trial_findings(trials: pd.DataFrame, known_caches: set[str]) -> list[Finding]:
    """Calls that gave no usable answer, by route and cause, except response caches that are reported already."""
    calls = trials["route"].value_counts()
    findings = []
    for (route, status), some in trials[trials["status"] != "answered"].groupby(["route", "status"], sort=False):
        if status == "cached" and route in known_caches:
            continue
        code, what, remedy = _UNUSABLE[str(status)]
        of = int(calls[str(route)])
        message = f"{len(some):,} of {of:,} {what}"
        findings.append(_about(some.set_index("task"), code, str(route), "review", message, of, remedy))
    return findings


def route_findings(
    route: str, pairs: pd.DataFrame, workloads: dict[str, Gap], flips: Consistency, rule: Rule | None, routes: int = 1
) -> list[Finding]:
    """Worse answers, less consistent ones, and tasks that the two routes did not run alike."""
    findings = _worse(route, pairs, workloads, rule, routes)
    if flips.p_value is not None and flips.p_value < FLIP_LEVEL:
        message = (
            f"Less consistent: {flips.only_routed:,} tasks change their result between runs only on this route, "
            f"and {flips.only_baseline:,} only on the baseline."
        )
        remedy = "Check that it always reaches the same model with the same settings. A worse route also flips more."
        findings.append(
            Finding("eval_less_consistent", route, "review", message, flips.only_routed, flips.tasks, remedy=remedy)
        )
    absent = pairs[(pairs["baseline_absent"] > 0) | (pairs["routed_absent"] > 0)]
    if len(absent):
        message = (
            f"{len(absent):,} of {len(pairs):,} tasks lack some or all of their runs on this route or the baseline."
        )
        remedy = "Run both routes on the same tasks, equally often."
        findings.append(_about(absent, "eval_unpaired", route, "review", message, len(pairs), remedy))
    elif len(unequal := pairs[pairs["unequal_runs"]]):
        message = f"{len(unequal):,} tasks ran more often on one route. Each task still counts once."
        findings.append(_about(unequal, "eval_unequal_runs", route, "info", message, len(pairs), None))
    return findings


def sharing_the_blame(finding: Finding, not_carried: dict[str, dict[str, int]]) -> Finding:
    """Worse answers prove nothing against a route if capkit's own translation dropped part of its requests."""
    if finding.code != "eval_worse" or not not_carried.get(finding.route):
        return finding
    message = f"{finding.message} The cause may be capkit's translation, which dropped fields from these requests."
    return replace(
        finding, severity="review", message=message, remedy="Give each task a body for this route in `requests`."
    )


def _worse(route: str, pairs: pd.DataFrame, workloads: dict[str, Gap], rule: Rule | None, routes: int) -> list[Finding]:
    """One finding: about the workloads whose interval is below zero if it is only some, or else about all tasks."""
    below = [name for name, gap in workloads.items() if gap.high is not None and gap.high < 0]
    confined = 0 < len(below) < len(workloads)
    tasks = pairs[pairs["workload"].isin(below)] if confined else pairs
    gap = gap_over(tasks)
    if gap.mean is None or gap.high is None or gap.high >= 0:
        return []
    judged = [workloads[name] for name in below] if confined else [gap]
    beyond_margin = rule is not None and any(outcome(each, rule.margin_points / 100) == "failed" for each in judged)
    chances = routes * (len(workloads) if confined else 1)  # each is one more chance to look bad by luck
    certain = beyond_margin or (gap_over(tasks, 1 - DOUBT / chances).high or 0) < 0
    message = f"The pass rate is {-100 * gap.mean:.1f} points below the baseline's" + (
        f" in {', '.join(below)}" if confined else ""
    )
    remedy = "Read the tasks that flipped, and look in the replay for settings or content that the route drops."
    worse = tasks[tasks["gap"] < 0].sort_values("gap", kind="stable")
    return [_about(worse, "eval_worse", route, "loss" if certain else "review", f"{message}.", gap.tasks, remedy)]


def _about(
    rows: pd.DataFrame, code: str, route: str, severity: Severity, message: str, of: int, remedy: str | None
) -> Finding:
    """A finding about some rows that are indexed by task."""
    examples, workloads = tuple(rows.index.unique()[:MAX_EXAMPLES]), tuple(sorted(rows["workload"].unique()))
    return Finding(code, route, severity, message, len(rows), of, remedy=remedy, examples=examples, workloads=workloads)
