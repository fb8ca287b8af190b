"""The sentences and tables of contract.ipynb."""

from pathlib import Path

import pandas as pd

from capkit.contracts import Check, Source, check
from capkit.contracts.compare import RATIO_CODE
from capkit.contracts.gate import FIRST_BASELINE
from capkit.contracts.history import past_runs
from capkit.contracts.record import Record
from capkit.contracts.report import details
from capkit.contracts.threshold import propose_threshold
from capkit.errors import CapkitError
from capkit.findings import Finding
from capkit.notebook import example, hides_errors
from capkit.show import page
from capkit.summary import write_summary
from capkit.text import counted, percent, usd

_EXAMPLES = ("contract.json", "contract-calls.jsonl", "contract-baseline.json", "contract-history.jsonl")
_HEADLINES = {
    "pass": "Pass: {} is within its cache contract.",
    "review": "Review: something about {} changed, and its owner should look.",
    "fail": "Fail: {} breaks its cache contract.",
}


@hides_errors
def run_check(mode: str, route: object, **paths: object) -> tuple[Check, list[Record]]:
    """The check and the past runs for the notebook's parameters, or for the example if they name no input."""
    given = {name: Path(str(value)) for name, value in paths.items() if value not in (None, "")}
    if not given.keys() & {"contract", "candidate", "baseline"}:
        given = (
            dict(zip(("contract", "candidate", "baseline", "history"), map(example, _EXAMPLES), strict=True)) | given
        )
    elif missing := sorted({"contract", "candidate"} - given.keys()):
        raise CapkitError(f"Give `{missing[0]}` too, as in: -p contract contract.json -p candidate calls.jsonl")
    source = Source(given["candidate"], None if route is None else str(route), config=given.get("config"))
    result = check(given["contract"], source, given.get("baseline"), str(mode).lower(), given.get("run_dir"))
    report, record = result.report, result.candidate
    stats = {"calls": record.calls, "errors": sum(step.failed_calls for step in record.steps)}
    routes = {report.route or "candidate": stats | {"cached_share": report.cached_input_ratio}}
    write_summary(result.folder, report.simulated, routes, _findings(result), verdict=report.verdict, report=report)
    return result, past_runs(result, given.get("history") or (Path("runs") if Path("runs").is_dir() else None))


def _findings(result: Check) -> list[Finding]:
    """The issues as findings. Only a low ratio shows a loss; the report keeps the gate's own severities."""
    report = result.report
    return [
        Finding(
            issue.code,
            report.route or "candidate",
            "loss" if issue.code == RATIO_CODE else "review",
            details(issue),
            monthly_usd=report.monthly_usd if issue.code == RATIO_CODE else None,
        )
        for issue in report.issues
    ]


def answer(result: Check) -> None:
    """The verdict, its cause, its cost and the next action."""
    report = result.report
    headline = _HEADLINES[report.verdict].format(result.contract.workflow or "the workflow")
    figures = {
        "of input read from the cache": percent(report.cached_input_ratio),
        "in the baseline": percent(report.baseline_cached_input_ratio),
        "the contract's minimum": percent(report.minimum_cached_input_ratio),
        "more a month than the baseline": usd(report.monthly_usd),
    }
    changed = ", ".join(f"`{name}`" for name in report.changed_segments)
    steps = [report.next_action] if report.issues else []
    if report.cause == "segment_changed":
        steps.append("If the change is intended, record it with `capkit bless`, which replaces the baseline.")
    if report.verdict == "fail" and not report.blocked:
        steps.append(f"Nothing is blocked in mode `{report.mode}`; `enforce` would stop the release.")
    page.answer(
        " ".join(filter(None, [headline, report.explanation, changed and f"Changed: {changed}."])),
        figures,
        [],
        steps,
        report.simulated,
    )


def issues(result: Check) -> None:
    """Every departure from the contract."""
    rows = [(issue.severity, issue.code, details(issue)) for issue in result.report.issues]
    page.table(pd.DataFrame(rows, columns=["severity", "code", "what was found"]))
    page.say(None if rows else "Nothing departs from the contract.")


def segments(result: Check) -> None:
    """Each segment's fingerprint on both sides."""
    contract, record = result.contract, result.candidate
    before = result.baseline.segment_fingerprints if result.baseline else {}
    rows = []
    for name in contract.selectors:
        then, now = before.get(name), record.segment_fingerprints.get(name)
        if name in contract.variable_segments:
            state = "may vary"
        elif name in record.varying_segments:
            state = "varies from call to call"
        elif not now or name in record.missing_segments:
            state = "missing"
        else:
            state = "not compared" if result.baseline is None else "the same" if then == now else "changed"
        kind = "variable" if name in contract.variable_segments else "stable"
        rows.append((name, kind, *(f"`{str(value)[:12]}`" if value else None for value in (then, now)), state))
    page.table(pd.DataFrame(rows, columns=["segment", "kind", "baseline", "this run", "result"]), missing="none")


def steps(result: Check) -> None:
    """The token buckets of each step, beside the baseline's ratio."""
    before = {step.step_name: step.ratio for step in result.baseline.steps} if result.baseline else {}
    rows = [
        {
            "step": step.step_name,
            "calls": step.calls,
            "input tokens": step.input_tokens,
            "cached": step.cached_input_tokens,
            "ratio": step.ratio,
            "baseline ratio": before.get(step.step_name),
            "output tokens": step.output_tokens,
            "retries": step.retry_count,
            "fallback": step.fallback_used,
        }
        for step in result.candidate.steps
    ]
    page.table(pd.DataFrame(rows), {"ratio": ".1%", "baseline ratio": ".1%"})
    report = result.report
    gap = report.monthly_usd or 0
    change = f"{usd(abs(gap))} {'less' if gap < 0 else 'more'}"
    cost = f"Against the baseline, a month of this run's calls costs {change}. That assumes"
    page.say(f"{'The monthly cost is unknown.' if report.monthly_usd is None else cost} {report.monthly_usd_basis}")


def threshold(result: Check, runs: list[Record]) -> None:
    """What the past runs say about the minimum."""
    contract = result.contract
    # A run that fell short only of the minimum may show that it is too high, so the prompt decides which ones count.
    model = result.baseline or result.candidate
    good = [run for run in runs if _as_blessed(run, model, contract.stable_segments)]
    below = sum((run.totals.ratio or 0) < contract.minimum_cached_input_ratio for run in good)
    if proposal := propose_threshold(good):
        page.say(
            f"Of {counted(len(good), 'past run')} with the baseline's segments and model, {below} fell below the "
            f"minimum of {contract.minimum_cached_input_ratio:.2f}. They suggest {proposal[0]:.2f}. {proposal[1]}"
        )
    else:
        page.say("No past run suggests a minimum yet. Keep the evidence of checks in `observe` mode for a week.")
    if contract.threshold_reason not in (None, proposal and proposal[1]):
        page.say(f"The contract's own reason: {contract.threshold_reason}")


def _as_blessed(run: Record, model: Record, stable: list[str]) -> bool:
    same = all(run.segment_fingerprints.get(name) == model.segment_fingerprints.get(name) for name in stable)
    return same and run.resolved_model == model.resolved_model


def provenance(result: Check) -> None:
    """Who blessed which baseline, and the pinned prices."""
    columns = ["blessed_at", "approved_by", "reason", "expected_effect", "rollback_signal"]
    page.table(
        pd.DataFrame([[getattr(change, name) for name in columns] for change in result.changes], columns=columns)
    )
    report = result.report
    prices = [report.pricing_source, f"version {report.pricing_version or 'unknown'}"]
    page.provenance(
        {
            "Contract": ", owned by ".join(filter(None, [report.contract_id, result.contract.owner])),
            "This run": ", route ".join(filter(None, [report.candidate_run_id, report.route])),
            "Baseline": report.baseline_run_id or "none",
            "Checked": f"{report.checked_at}, in mode {report.mode}",
            "Model": f"{report.requested_model or 'unknown'} asked for, {report.resolved_model or 'unknown'} answered",
            "Prices": ", ".join(
                filter(None, [*prices, f"checked {report.pricing_checked_at or 'at an unknown time'}"])
            ),
            "Account group": report.effective_group,
            "Copied from the contract, not checked": ", ".join(report.copied_from_contract),
        }
    )


def enforce(result: Check) -> None:
    """Under `enforce`, end the notebook with an error, as `capkit check` ends with an exit code."""
    if result.report.blocked:
        raise CapkitError(f"The cache gate failed. {result.report.next_action} The evidence has been written.")
    if result.baseline is None and result.report.mode == "enforce":
        raise CapkitError(FIRST_BASELINE)
