"""What a sample covers, what was left out and what was replaced."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from capkit.errors import CapkitError
from capkit.files import FORMAT, read_record
from capkit.logs.folders import skipped_lines
from capkit.logs.patterns import KINDS
from capkit.text import printable
from capkit.trace import trace_beside

_SHAPES_SHOWN, _IDS_SHOWN = 20, 10


class Tally(Struct):
    """How often something happened, and where first."""

    first: str
    count: int = 0


class Shape(Struct, frozen=True):
    """One stratum, with its true share of the calls in the log."""

    workload: str
    api: str
    model: str | None
    features: list[str]
    calls: int
    share: float
    rows: int


class Coverage(Struct):
    """The record of one `capkit sample`, filled in as it goes."""

    seed: int
    calls: float = 0  # that reached a model and succeeded
    arrivals: int = 0
    strata: list[Shape] = []
    unreplayable: dict[str, Tally] = {}  # among `calls`, by reason
    skipped: dict[str, Tally] = {}  # entries that are not among `calls`
    uncounted: dict[str, Tally] = {}  # calls whose token counts were left out of the trace, by reason
    skipped_files: dict[str, str] = {}  # why each was not read
    repeated_ids: Tally | None = None
    aliases: dict[str, str] = {}  # what the gateway that wrote the log calls each model
    replaced: dict[str, int] | None = None  # distinct values by kind; None if redaction was off
    redacted_rows: int = 0
    signed_rows_edited: list[str] = []
    sample_sha256: str = ""  # of the sample that this describes

    def skip(self, reason: str, where: str) -> None:
        """Count an entry that is not a billed call."""
        self.skipped.setdefault(reason, Tally(where)).count += 1

    def doubt(self, reason: str, where: str) -> None:
        """Count a call whose token counts cannot be trusted."""
        self.uncounted.setdefault(reason, Tally(where)).count += 1

    def unusable(self) -> dict[str, Tally]:
        """Every reason for which an entry could not become a row."""
        return self.unreplayable | self.skipped

    def stored(self) -> dict[str, Any]:
        """The content of the coverage file."""
        return {"format": FORMAT, **msgspec.to_builtins(self), "calls": round(self.calls)}


def coverage_beside(sample_path: Path) -> Path:
    """Where a sample's coverage file is."""
    return sample_path.with_suffix(".coverage.json")


def redaction_note(sample_path: Path, sample_sha256: str) -> str:
    """One sentence on whether a sample was redacted, and of what. It holds no path and no text from any file."""
    unknown = "capkit cannot tell whether the sample was redacted: the coverage file beside it {}."
    try:
        if not (path := coverage_beside(sample_path)).is_file():
            return "capkit has no record of redacting the sample: there is no coverage file beside it."
        coverage = read_record(path, Coverage)
    except (CapkitError, OSError, ValueError):
        return unknown.format("cannot be read")
    if not coverage.sample_sha256:
        return unknown.format("does not say which sample it describes")
    if coverage.sample_sha256 != sample_sha256:
        return unknown.format("describes another sample, or this one before an edit")
    if coverage.replaced is None:
        return "The sample was not redacted: it holds the prompts as they were logged."
    if not (replaced := _by_kind(coverage.replaced)):
        return "The sample went through redaction, which found nothing to replace; it does not look for names."
    rows = sum(shape.rows for shape in coverage.strata)
    return f"The sample was redacted in {coverage.redacted_rows:,} of {rows:,} rows (distinct values: {replaced})."


def _by_kind(replaced: dict[str, int]) -> str:
    return ", ".join(f"{kind} {replaced[kind]:,}" for kind in KINDS if kind in replaced)


def describe(coverage: Coverage, output: Path) -> Iterator[str]:
    """The lines that `capkit sample` prints."""
    strata = coverage.strata
    sampled = [shape for shape in strata if shape.rows]
    covered = sum(shape.calls for shape in sampled)
    yield f"Wrote {sum(shape.rows for shape in strata):,} rows to {output}."
    calls = ("{:,.0f} calls that were read" if coverage.skipped_files else "log's {:,.0f} calls").format(coverage.calls)
    yield (
        f"They stand for {covered:,} of the {calls} ({_percent(covered / coverage.calls)}), "
        f"in {len(sampled):,} of {len(strata):,} replayable shapes."
    )
    yield from skipped_lines(coverage.skipped_files)
    if len(sampled) < len(strata):
        yield f"To cover every shape, pass --size {len(strata)} or more."
    yield ""
    yield from _table(strata)
    left_out = {
        "Cannot be replayed": coverage.unreplayable,
        "Not counted as calls": coverage.skipped,
        "Token counts not read": coverage.uncounted,
    }
    for title, tallies in left_out.items():
        if tallies:
            yield f"\n{title}:"
        for reason, tally in tallies.items():
            yield f"  {tally.count:>7,}  {reason}; first at {tally.first}"
    if coverage.unreplayable:
        yield "\nThe sample says nothing about the calls that cannot be replayed, and these are often the largest."
    if repeated := coverage.repeated_ids:
        yield f"\n{repeated.count:,} calls have a duplicate id, first at {repeated.first}."
        yield "Each counts as a call of its own. If they are copies, remove them and sample again."
    if aliases := {shape.model: coverage.aliases[shape.model] for shape in sampled if shape.model in coverage.aliases}:
        yield "\nThe rows name each model as its provider does. A route through this gateway needs, in capkit.toml:"
        yield f"  models = {json.dumps(aliases, separators=(', ', ' = '))}"
    yield ""
    yield from _redaction(coverage)
    yield ""
    if coverage.arrivals:
        yield f"The times and prefixes of {coverage.arrivals:,} calls, for the monthly cost: {trace_beside(output)}"
    else:
        yield "The log does not give the time of every call. For a monthly cost, set [traffic] in capkit.toml."
    yield f"All of this, in full: {coverage_beside(output)}"


def _percent(share: float) -> str:
    """Never rounds some to none, or most to all."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _table(strata: list[Shape]) -> Iterator[str]:
    lines = [("workload", "api", "model", "features", "calls", "share", "rows")]
    for shape in strata[:_SHAPES_SHOWN]:
        model = printable(shape.model or "-")[:50]
        words = (shape.workload, shape.api, model, " ".join(shape.features) or "-")
        lines.append((*words, f"{shape.calls:,}", _percent(shape.share), f"{shape.rows:,}"))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  " + "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<<<>>>", widths, strict=True)
        )
    if len(strata) > _SHAPES_SHOWN:
        yield f"  and {len(strata) - _SHAPES_SHOWN:,} rarer shapes"


def _redaction(coverage: Coverage) -> Iterator[str]:
    if coverage.replaced is None:
        yield "Not redacted: the sample holds the prompts exactly as logged."
        return
    replaced = _by_kind(coverage.replaced)
    yield f"Redacted {coverage.redacted_rows:,} rows. Distinct values replaced: {replaced or 'none found'}."
    yield "Names and street addresses in free text are not found, nor anything inside images and files."
    yield "Read the sample before you share it; add your own patterns with --redact."
    if ids := coverage.signed_rows_edited:
        more = f" and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
        yield f"\n{len(ids):,} rows carry signed reasoning that the edit may void, so a provider may refuse them:"
        yield f"  {', '.join(ids[:_IDS_SHOWN])}{more}"
