"""A check as DataFrames, for contract.ipynb. The verdict is that of `capkit check`, since both call `check`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from capkit.contracts import RECORD, STATEMENTS, Check, check
from capkit.contracts.compare import MARKER_CODES, RATIO_CODE, Report, details
from capkit.contracts.contract import Contract
from capkit.contracts.record import Record, Source, read_records
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.findings import Finding
from capkit.notebook import example, hides_errors, setting_advice
from capkit.summary import write_summary

_STEP_COLUMNS = {
    **dict.fromkeys(("run", "step"), "str"),
    **dict.fromkeys(("calls", "unreported_calls", "input_tokens", "cached_input_tokens", "output_tokens"), "Int64"),
    "retry_count": "Int64",
    "fallback_used": "bool",
}
_SEGMENT_COLUMNS = {"segment": "str", "stable": "bool", "baseline": "str", "candidate": "str"}
_ISSUE_COLUMNS = dict.fromkeys(("severity", "code", "segment", "message"), "str")
_CHANGE_COLUMNS = dict.fromkeys(("blessed_at", *STATEMENTS), "str")
_HISTORY_COLUMNS = {
    **dict.fromkeys(("run_id", "checked_at"), "str"),
    "calls": "int64",
    **dict.fromkeys(("ratio", "cold_start_ratio"), "float64"),
    "like_baseline": "bool",
}
_FINGERPRINT_CHARS = 12  # enough to tell two apart by eye


class CheckFrames(NamedTuple):
    """A check's report, contract and folder of evidence, and its frames. docs/ci-gate.md defines their columns."""

    report: Report
    contract: Contract
    folder: Path
    issues: pd.DataFrame
    segments: pd.DataFrame
    steps: pd.DataFrame
    history: pd.DataFrame
    changes: pd.DataFrame

    def __repr__(self) -> str:
        return f"<Check of {self.report.contract_id}: {self.report.verdict}>"


@hides_errors
def check_contract(
    contract: StrPath | None = None,
    candidate: StrPath | None = None,
    baseline: StrPath | None = None,
    mode: str = "observe",
    route: str | None = None,
    history: StrPath | None = None,
    config: StrPath | None = None,
    run_dir: StrPath | None = None,
) -> CheckFrames:
    """Check a candidate, or with no inputs the example, and write the evidence and summary.json. It blocks nothing."""
    if not (contract or candidate or baseline):
        contract, candidate = example("contract.json"), example("contract-calls.jsonl")
        baseline, history = example("contract-baseline.json"), history or example("contract-history.jsonl")
    if not contract:
        raise CapkitError(f"No contract is named: {setting_advice('contract', 'contract.json')}.")
    if not candidate:
        raise CapkitError(f"No candidate is named: {setting_advice('candidate', 'calls.jsonl')}.")
    # papermill passes a name made of digits as a number.
    source = Source(
        Path(str(candidate)), None if route is None else str(route), config=_path(config), advice=setting_advice
    )
    result = check(str(contract), source, _path(baseline), str(mode), _path(run_dir))
    _write_summary(result)
    report = result.report
    return CheckFrames(
        report,
        result.contract,
        result.folder,
        _frame(
            [(issue.severity, issue.code, issue.segment, details(issue)) for issue in report.issues], _ISSUE_COLUMNS
        ),
        _segments(result),
        _steps(result),
        _history(result, _path(history)),
        _frame([[getattr(change, name) for name in _CHANGE_COLUMNS] for change in result.changes], _CHANGE_COLUMNS),
    )


def _path(parameter: object) -> Path | None:
    return None if parameter in (None, "") else Path(str(parameter))


def _frame(rows: Iterable[Any], columns: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(columns)).astype(columns)


def _write_summary(result: Check) -> None:
    """Of the issues, a low ratio and failing markers show a loss. The report inside keeps the gate's severities."""
    report, record = result.report, result.candidate
    route = report.route or "candidate"
    losses = [
        issue for issue in report.issues if issue.severity == "fail" and issue.code in (RATIO_CODE, *MARKER_CODES)
    ]
    findings = [
        # The cost is the whole run's, so only one finding carries it.
        Finding(
            issue.code, route, "loss", details(issue), monthly_usd=report.monthly_usd if issue is losses[0] else None
        )
        if issue in losses
        else Finding(issue.code, route, "review", details(issue))
        for issue in report.issues
    ]
    errors = sum(step.failed_calls for step in record.steps)
    routes = {route: {"calls": record.calls, "errors": errors, "cached_share": report.cached_input_ratio}}
    write_summary(result.folder, report.simulated, routes, findings, verdict=report.verdict, report=report)


def _segments(result: Check) -> pd.DataFrame:
    def shortened(record: Record | None, name: str) -> str | None:
        fingerprint = record and record.segment_fingerprints.get(name)
        return str(fingerprint)[:_FINGERPRINT_CHARS] if fingerprint else None

    rows = [
        (
            name,
            name in result.contract.stable_segments,
            shortened(result.baseline, name),
            shortened(result.candidate, name),
        )
        for name in result.contract.selectors
    ]
    return _frame(rows, _SEGMENT_COLUMNS)


def _steps(result: Check) -> pd.DataFrame:
    fields = list(_STEP_COLUMNS)[2:]
    rows = [
        (run, step.step_name, *(getattr(step, name) for name in fields))
        for run, record in (("baseline", result.baseline), ("candidate", result.candidate))
        for step in (record.steps if record else ())
    ]
    return _frame(rows, _STEP_COLUMNS)


def _history(result: Check, history: Path | None) -> pd.DataFrame:
    approved, stable = result.baseline or result.candidate, result.contract.stable_segments

    def prompt_and_model(run: Record) -> list[object]:
        return [run.resolved_model, *map(run.segment_fingerprints.get, stable)]

    rows = []
    for run in _past_runs(result, history):
        like_baseline = prompt_and_model(run) == prompt_and_model(approved)
        rows.append((run.run_id, run.checked_at, run.calls, run.totals.ratio, run.cold_start_ratio, like_baseline))
    return _frame(rows, _HISTORY_COLUMNS)


def _past_runs(result: Check, history: Path | None) -> list[Record]:
    """Each earlier run once, oldest first: the baselines, and the records in a file or anywhere under a folder."""
    if history is None or history.is_dir():
        records = [record for file in sorted((history or Path("runs")).rglob(RECORD)) for record in read_records(file)]
    elif not (records := read_records(history)):
        raise CapkitError(f"{history}: holds no run records. Name a folder of evidence, or JSON Lines of records.")
    records += filter(None, [*(change.replaced for change in result.changes), result.baseline])
    runs = {_identity(record): record for record in records}
    runs.pop(_identity(result.candidate), None)
    alike = (result.contract.contract_id, result.candidate.simulated)
    kept = [run for run in runs.values() if (run.contract_id, run.simulated) == alike and run.totals.ratio is not None]
    return sorted(kept, key=lambda run: run.checked_at or "")


def _identity(record: Record) -> tuple[object, ...]:
    return record.run_id, record.route, record.totals
