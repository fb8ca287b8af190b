"""A contract's past runs, from the evidence that checks have left."""

from pathlib import Path

from capkit.contracts.candidate import read_records
from capkit.contracts.gate import RECORD, Check
from capkit.contracts.record import Record
from capkit.errors import CapkitError


def past_runs(check: Check, history: Path | None) -> list[Record]:
    """Each earlier run once, oldest first: the baselines, and the records in a file or anywhere under a folder."""
    files = [] if history is None else sorted(history.rglob(RECORD)) if history.is_dir() else [history]
    found = [record for file in files for record in read_records(file)]
    if history and not history.is_dir() and not found:
        raise CapkitError(f"{history}: holds no run records. Name a folder of evidence, or JSON Lines of records.")
    found += filter(None, [*(change.replaced for change in check.changes), check.baseline])
    runs = {_identity(record): record for record in found}
    runs.pop(_identity(check.candidate), None)
    alike = (check.contract.contract_id, check.candidate.simulated)
    kept = [run for run in runs.values() if (run.contract_id, run.simulated) == alike and run.totals.ratio is not None]
    return sorted(kept, key=lambda run: run.checked_at or "")


def _identity(record: Record) -> tuple[object, ...]:
    return record.run_id, record.route, record.totals
