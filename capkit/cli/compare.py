"""`capkit compare` on two replays: which losses were fixed, which are new, and how each gap moved."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from capkit.errors import CapkitError
from capkit.evals.evidence import Figures, Summary, code_of, met_by, read_replay
from capkit.findings import Finding
from capkit.runs import load_plan
from capkit.runs.folder import SUMMARY, holds_run
from capkit.text import usd_range

Kind = Literal["new", "remains", "unverified", "fixed"]


class Change(NamedTuple):
    """What became of one loss in one workload."""

    kind: Kind
    workload: str
    finding: Finding


def replay_folder(path: str) -> Path | None:
    """The folder of a replay, if this names one or its summary."""
    folder = Path(path).parent if Path(path).name == SUMMARY else Path(path)
    return folder if holds_run(folder) and load_plan(folder).kind == "replay" else None


def compare_replays(before: Path, after: Path) -> tuple[list[str], bool]:
    """The lines to print, and whether a loss is new."""
    (old_plan, old), (new_plan, new) = read_replay(before), read_replay(after)
    old_routes, new_routes = list(old_plan.routes)[1:], list(new_plan.routes)[1:]
    is_renamed = len(old_routes) == len(new_routes) == 1
    pairs = [(*old_routes, *new_routes)] if is_renamed else [(name, name) for name in new_routes]
    if not is_renamed and not set(old_routes) & set(new_routes):
        raise CapkitError(f"{before} and {after} have no compared route in common. Give the routes the same names.")
    lines = ["The samples differ, which can change a finding or a gap by itself."] * (
        old_plan.rows_sha256 != new_plan.rows_sha256
    )
    lines += ["One of the replays is simulated."] * (old_plan.simulated != new_plan.simulated)
    lines += [f"{name}: not in the later replay." for name in old_routes if name not in new_routes and not is_renamed]
    is_worse = False
    for was, route in pairs:
        changes = list(_changes(old, was, new, route))
        is_worse |= any(change.kind == "new" for change in changes)
        lines.append(f"{route}: the gap was {_gap(old.routes.get(was, Figures()))}, and is {_gap(new.routes[route])}.")
        for kind, workload, finding in changes:
            lines.append(f"  {kind:<11}{finding.code} in {workload}{f' at {finding.path}' * bool(finding.path)}")
            lines += [f"{'':<13}{finding.message}"] * (kind == "new")
        lines += ["  Neither replay shows a loss."] * (not changes)
    return lines, is_worse


def _changes(old: Summary, was: str, new: Summary, route: str) -> Iterator[Change]:
    before, after = _losses(old, was), _losses(new, route)
    measured = {line.workload for line in new.workloads if line.route == route and line.pairs}
    for key, finding in after.items():
        yield Change("remains" if key in before else "new", key[0], finding)
    for (workload, code, path), finding in before.items():
        if (workload, code, path) in after:
            continue
        # A loss that gave way to a doubt, or to another loss of its kind, is not shown to be gone.
        kind = code_of(code).blocks
        doubts = [one for one in met_by(workload, new.evidence(route).findings) if one.severity != "info"]
        is_open = any((one.code, one.path) == (code, path) or kind in code_of(one.code).hides for one in doubts)
        is_open |= bool(kind) and any(code_of(one.code).blocks == kind for one in doubts)
        yield Change("fixed" if workload in measured and not is_open else "unverified", workload, finding)


def _losses(summary: Summary, route: str) -> dict[tuple[str, str, str | None], Finding]:
    evidence = summary.evidence(route)
    return {
        (workload.name, finding.code, finding.path): finding
        for workload in evidence.workloads
        for finding in met_by(workload.name, evidence.losses)
    }


def _gap(figures: Figures) -> str:
    if figures.monthly_gap_usd_range:
        return f"{usd_range(figures.monthly_gap_usd, figures.monthly_gap_usd_range)} a month"
    per_1000 = usd_range(figures.gap_usd_per_1000_calls, figures.gap_usd_per_1000_calls_range)
    return per_1000 + " per 1,000 calls" * bool(figures.gap_usd_per_1000_calls_range)
