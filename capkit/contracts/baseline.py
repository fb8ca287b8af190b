"""The baseline file: a run record and the history of its changes, in one file so that one write replaces both."""

from pathlib import Path
from typing import Any

import msgspec
from filelock import SoftFileLock, Timeout
from msgspec import Struct
from msgspec.structs import replace

from capkit.contracts.candidate import Source, read_candidate
from capkit.contracts.compare import RATIO_CODE, Issue, compare, verdict_of
from capkit.contracts.contract import convert, read_contract
from capkit.contracts.record import Record, first_value, is_record, parse_record
from capkit.errors import CapkitError
from capkit.files import StrPath, now_text, read_json, write_json
from capkit.runs.folder import fingerprint

REQUIRED = ("reason", "expected_effect", "approved_by", "rollback_signal")


class Change(Struct, frozen=True, kw_only=True):
    """Why a baseline was replaced, and by whom."""

    baseline_change_id: str = ""
    contract_id: str = ""
    reason: str = ""
    expected_effect: str = ""
    approved_by: str = ""
    pricing_version: str | None = None
    rollback_signal: str = ""
    blessed_at: str | None = None
    run_id: str | None = None
    seal: str | None = None  # of the record that was blessed
    replaced: Record | None = None


class _History(Struct):
    baseline_changes: list[Change] = []


def read_baseline(path: StrPath) -> tuple[Record | None, list[Change]]:
    """The approved record and its changes, oldest first; no record where the file does not exist yet."""
    if not Path(path).exists():
        return None, []
    if not is_record(first_value(Path(path))):
        raise CapkitError(
            f"{path}: not a baseline. Name a file that `capkit bless` wrote, or a new one for it to write."
        )
    stored = read_json(path)
    return parse_record(stored, path), convert(stored, _History, path, "baseline").baseline_changes


def was_edited(record: Record, changes: list[Change]) -> bool:
    """Whether what the gate compares differs from what was last blessed. It catches a slip, not a forgery."""
    return bool(changes) and changes[-1].seal not in (None, _seal(record))


def read_change(path: StrPath) -> Change:
    """Read a change record that was written in advance."""
    return convert(read_json(path), Change, path, "baseline change record")


def bless(
    contract_path: StrPath, candidate: Source, baseline_path: StrPath, change: Change
) -> tuple[Change, list[Issue]]:
    """Make the candidate the baseline. Return the change record, and the issues that a blessing does not settle."""
    if blank := [name for name in REQUIRED if not getattr(change, name).strip()]:
        options = ", ".join(f"--{name.replace('_', '-')}" for name in blank)
        raise CapkitError(f"A baseline changes only on purpose: give {options}.")
    contract = read_contract(contract_path)
    if change.contract_id not in ("", contract.contract_id):
        raise CapkitError(f"The change record is for another contract than {contract_path}. Mend its contract_id.")
    record = read_candidate(contract, candidate, compared=False)
    issues = compare(contract, None, record)
    # A low ratio may be the expected effect of a rollout. Any other failure would leave nothing to compare with.
    if unfit := [issue for issue in issues if issue.severity == "fail" and issue.code != RATIO_CODE]:
        reasons = " ".join(f"{issue.segment}: {issue.message}" if issue.segment else issue.message for issue in unfit)
        raise CapkitError(f"{candidate.path} cannot be a baseline. {reasons} Mend that and run the workflow again.")
    try:
        Path(baseline_path).parent.mkdir(parents=True, exist_ok=True)
        with SoftFileLock(f"{baseline_path}.lock", timeout=30):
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
    totals = record.totals
    compared: list[Any] = [record.contract_id, record.requested_model, record.resolved_model, record.pricing_version]
    compared += [record.effective_group, record.segment_fingerprints, totals.input_tokens, totals.cached_input_tokens]
    return fingerprint(compared)
