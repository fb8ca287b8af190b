"""Check a candidate and write the evidence. The command and the notebook are both this function."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from capkit.config import load_config
from capkit.contracts.baseline import Change, read_baseline, was_edited
from capkit.contracts.candidate import Source, read_candidate
from capkit.contracts.compare import Issue, compare
from capkit.contracts.contract import Contract, read_contract
from capkit.contracts.pricing import MonthlyCost, monthly_cost
from capkit.contracts.record import Record
from capkit.contracts.report import Report, build_report, comment
from capkit.errors import CapkitError, suggest
from capkit.files import StrPath, write_json, write_text
from capkit.runs.folder import SUMMARY, default_folder, holds_run

MODES = ("observe", "review", "enforce")
REPORT, RECORD, COMMENT = "report.json", "record.json", "comment.md"
FIRST_BASELINE = (
    "There is no baseline yet. Make the first from a good run: `capkit bless CONTRACT CANDIDATE --baseline FILE "
    "--reason ... --expected-effect ... --approved-by ... --rollback-signal ...`"
)


class Check(NamedTuple):
    """A report, what it was made from, and the folder that holds its evidence."""

    report: Report
    contract: Contract
    candidate: Record
    baseline: Record | None
    changes: list[Change]
    folder: Path


def check(
    contract_path: StrPath, candidate: Source, baseline_path: StrPath | None, mode: str, out: StrPath | None = None
) -> Check:
    """Compare, and write the evidence into `out` or a new folder under runs/. Blocking is left to the caller."""
    if mode not in MODES:
        raise CapkitError(f"There is no mode `{mode}`. {suggest(mode, MODES)}")
    contract = read_contract(contract_path)
    baseline, changes = read_baseline(baseline_path) if baseline_path else (None, [])
    record = read_candidate(contract, candidate, compared=True)
    issues = compare(contract, baseline, record)
    if baseline is None:
        issues.append(Issue("review", "baseline_missing", FIRST_BASELINE))
    elif was_edited(baseline, changes):
        issues.append(Issue("review", "baseline_edited", "The baseline has been edited since it was blessed."))
    if issues and issues[0].code in ("contract_mismatch", "prefix_dropped", "usage_inconsistent", "usage_unreported"):
        cost = MonthlyCost(None, "The two runs' token counts cannot be compared.")
    else:
        cost = monthly_cost(contract, baseline, record, load_config(candidate.config))
    report = build_report(contract, baseline, record, issues, cost, mode)
    record = replace(record, verdict=report.verdict)

    inputs = [Path(path) for path in (contract_path, candidate.path, baseline_path) if path]
    folder = Path(out) if out else default_folder("contract", (inputs, candidate.route))
    _refuse_overwrite(folder, inputs)
    write_json(folder / RECORD, msgspec.to_builtins(record))
    write_json(folder / REPORT, msgspec.to_builtins(report))
    if mode == "observe":
        (folder / COMMENT).unlink(missing_ok=True)  # An earlier check's comment would contradict this report.
    else:
        write_text(folder / COMMENT, comment(report, contract.owner))
    return Check(report, contract, record, baseline, changes, folder)


def _refuse_overwrite(folder: Path, inputs: list[Path]) -> None:
    """Evidence must never take the place of a baseline, another input, or a replay's own results."""
    outputs = {(folder / name).resolve() for name in (REPORT, RECORD, COMMENT, SUMMARY)}
    if holds_run(folder) or any(path.resolve() in outputs for path in inputs):
        raise CapkitError(
            f"{folder}: the evidence would overwrite an input or a run there. Name another folder for it."
        )
