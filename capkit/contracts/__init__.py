"""The CI gate: check a run against its contract and baseline, or bless it. Nothing here imports a heavy library."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from capkit.config import load_config
from capkit.contracts.compare import RATIO_CODE, Issue, Report, build_report, comment, find_issues, verdict_of
from capkit.contracts.contract import Contract, read_contract
from capkit.contracts.pricing import PRICING_FIELDS, MonthlyCost, monthly_cost, pin_pricing, rates_of
from capkit.contracts.record import Change, Record, Source, read_baseline, read_records
from capkit.errors import CapkitError, suggest
from capkit.files import STANDARD_INPUT, StrPath, now_text, write_json, write_text
from capkit.runs.folder import SUMMARY, default_folder, fingerprint, holds_run

MODES = ("observe", "review", "enforce")
REPORT, RECORD, COMMENT = "report.json", "record.json", "comment.md"
FIRST_BASELINE = (
    "There is no baseline yet. Make the first from a good run: `capkit bless CONTRACT CANDIDATE --baseline FILE "
    "--reason ... --expected-effect ... --approved-by ... --rollback-signal ...`"
)
STATEMENTS = ("reason", "expected_effect", "approved_by", "rollback_signal")  # that a blessing needs
_LOCK_WAIT_S = 30  # a write takes milliseconds, so a lock that is held for longer was left behind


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
    if (mode := mode.lower()) not in MODES:
        raise CapkitError(f"There is no mode `{mode}`. {suggest(mode, MODES)}")
    contract = read_contract(contract_path)
    baseline, changes = read_baseline(baseline_path) if baseline_path else (None, [])
    record = read_candidate(contract, candidate, compared=True)
    issues = find_issues(contract, baseline, record)
    if baseline is None:
        issues.append(Issue("review", "baseline_missing", FIRST_BASELINE))
    elif changes and changes[-1].seal not in (None, _seal(baseline)):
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


def bless(
    contract_path: StrPath, candidate: Source, baseline_path: StrPath, change: Change
) -> tuple[Change, list[Issue]]:
    """Make the candidate the baseline. Return the change record, and the issues that a blessing does not settle."""
    from filelock import SoftFileLock, Timeout  # It is slow to import, and a check takes no lock.

    if blank := [name for name in STATEMENTS if not getattr(change, name).strip()]:
        options = ", ".join(f"--{name.replace('_', '-')}" for name in blank)
        raise CapkitError(f"A baseline changes only on purpose: give {options}.")
    contract = read_contract(contract_path)
    if change.contract_id not in ("", contract.contract_id):
        raise CapkitError(f"The change record is for another contract than {contract_path}. Fix its contract_id.")
    record = read_candidate(contract, candidate, compared=False)
    issues = find_issues(contract, None, record)
    # A low ratio may be the expected effect of a rollout. Any other failure would leave nothing to compare with.
    if unfit := [issue for issue in issues if issue.severity == "fail" and issue.code != RATIO_CODE]:
        reasons = " ".join(f"{issue.segment}: {issue.message}" if issue.segment else issue.message for issue in unfit)
        raise CapkitError(f"{candidate.path} cannot be a baseline. {reasons} Fix that and run the workflow again.")
    try:
        Path(baseline_path).parent.mkdir(parents=True, exist_ok=True)
        with SoftFileLock(f"{baseline_path}.lock", timeout=_LOCK_WAIT_S):
            return _replace_baseline(baseline_path, replace(record, verdict=verdict_of(issues)), change), issues
    except Timeout:
        raise CapkitError(
            f"{baseline_path}: another `capkit bless` is writing it. If none is, delete its .lock file."
        ) from None
    except OSError as error:
        raise CapkitError(f"{baseline_path}: cannot be written ({error.strerror}). Name another place.") from None


def _replace_baseline(path: StrPath, record: Record, change: Change) -> Change:
    previous, changes = read_baseline(path)
    if previous and previous.contract_id != record.contract_id:
        raise CapkitError(f"{path}: the baseline of another contract. Name a new file.")
    now = now_text()
    name = f"cache_baseline_{now[:10].replace('-', '_')}_{record.contract_id}_{len(changes) + 1}"
    change = replace(
        change,
        baseline_change_id=change.baseline_change_id or name,
        contract_id=record.contract_id,
        pricing_version=record.pricing_version,
        blessed_at=now,
        run_id=record.run_id,
        seal=_seal(record),
        replaced=previous,
    )
    write_json(path, msgspec.to_builtins(record) | {"baseline_changes": msgspec.to_builtins([*changes, change])})
    return change


def _seal(record: Record) -> str:
    """A hash of what the gate compares. It catches an accidental edit, not a forgery."""
    totals = record.totals
    compared: list[Any] = [record.contract_id, record.requested_model, record.resolved_model, record.pricing_version]
    compared += [record.effective_group, record.segment_fingerprints, totals.input_tokens, totals.cached_input_tokens]
    if record.markings is not None:  # A baseline without them keeps the seal that it was blessed with.
        compared.append(msgspec.to_builtins(record.markings))
    return fingerprint(compared)


def read_candidate(contract: Contract, source: Source, *, compared: bool) -> Record:
    """A stored record as it is, apart from what `source` states, or else the record of the calls."""
    records = read_records(source.path)
    if len(records) > 1:
        raise CapkitError(f"{source.path}: holds {len(records)} run records. Name a file with one.")
    if records and source.route not in (None, records[0].route):
        raise CapkitError(f"{source.path} is a run record, which has no routes to choose from. Leave the route out.")
    record = records[0] if records else _record(contract, source, compared)
    stated: dict[str, Any] = {name: value for name in PRICING_FIELDS if (value := getattr(source, name))}
    copied = [name for name in record.copied_from_contract if name not in stated]
    if contract.pricing_source and not record.pricing_source and record.pricing_version == contract.pricing_version:
        record = replace(record, pricing_source=contract.pricing_source)  # The same version is of the same list.
    if not record.fingerprint_method:  # A record from elsewhere has one checked time, for its run and its prices.
        record = replace(record, pricing_checked_at=record.pricing_checked_at or record.checked_at)
    return replace(record, run_id=source.run_id or record.run_id, copied_from_contract=copied, **stated)


def _record(contract: Contract, source: Source, compared: bool) -> Record:
    from capkit.contracts.tally import read_calls, tally  # A check of two records need not wait for the log readers.

    calls = read_calls(source, compared=compared)
    record, run, now = tally(contract, calls.stream), calls.run, now_text()
    frozen = run.prices.get(calls.route or "", {}).get(record.requested_model or "") if run else None
    record = replace(
        record,
        run_id=run.path.resolve().name if run and run.path else _log_id(source.path),
        checked_at=now,
        route=calls.route,
        incomplete=bool(run and run.stopped),
        rates=frozen or rates_of(record, load_config(source.config)),
    )
    return pin_pricing(contract, record)


def _log_id(path: Path) -> str:
    """Named for when the log was last written, so that checking it twice does not make it two runs."""
    written = datetime.now(UTC) if str(path) == STANDARD_INPUT else datetime.fromtimestamp(path.stat().st_mtime, UTC)
    return f"log-{written:%Y%m%d-%H%M%S}"
