"""Make a run record, with its pricing evidence, of whatever the user names as the candidate."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from capkit.config import load_config
from capkit.contracts.contract import Contract
from capkit.contracts.pricing import Pricing, pin_pricing, rates_of
from capkit.contracts.record import Record, first_value, is_record, parse_record
from capkit.errors import CapkitError
from capkit.files import json_rows, now_text


class Source(NamedTuple):
    """A run record, a run folder or a log, and what the user says about the run."""

    path: Path
    route: str | None = None
    run_id: str | None = None
    pricing: Pricing = Pricing()
    config: Path | None = None


def read_records(path: Path) -> list[Record]:
    """The run records in a file; none if it holds something else."""
    if not is_record(first_value(path)):
        return []
    return [parse_record(value, f"{path}, line {line}") for line, value in json_rows(path)]


def read_candidate(contract: Contract, source: Source, *, compared: bool) -> Record:
    """A stored record as it is, apart from what `source` states, or else the record of the calls."""
    records = read_records(source.path)
    if len(records) > 1:
        raise CapkitError(f"{source.path}: holds {len(records)} run records. Name a file with one.")
    if records and source.route not in (None, records[0].route):
        raise CapkitError(f"{source.path} is a run record, which has no routes to choose from. Leave the route out.")
    record = records[0] if records else _record(contract, source, compared)
    stated: dict[str, Any] = {name: value for name, value in source.pricing._asdict().items() if value}
    copied = [name for name in record.copied_from_contract if name not in stated]
    if contract.pricing_source and not record.pricing_source and record.pricing_version == contract.pricing_version:
        record = replace(record, pricing_source=contract.pricing_source)  # The same version is of the same list.
    if not record.fingerprint_method:  # A record from elsewhere has one checked time, for its run and its prices.
        record = replace(record, pricing_checked_at=record.pricing_checked_at or record.checked_at)
    return replace(record, run_id=source.run_id or record.run_id, copied_from_contract=copied, **stated)


def _record(contract: Contract, source: Source, compared: bool) -> Record:
    from capkit.contracts.calls import read_calls  # A check of two records need not wait for the log readers.
    from capkit.contracts.tally import tally

    calls = read_calls(source.path, source.route, compared=compared)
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
    return f"log-{datetime.fromtimestamp(path.stat().st_mtime, UTC):%Y%m%d-%H%M%S}"
