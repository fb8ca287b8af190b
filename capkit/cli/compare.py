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

Kind = Literal["new", "remains", "unverified", "fixed", "ruled out"]
_NO_COUNTS = ("cache_unreported", "usage_inconsistent")  # with these, no loss that only token counts show can be seen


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
    unlike = ["samples"] * (old_plan.rows_sha256 != new_plan.rows_sha256)
    unlike += ["`stream` settings"] * (old_plan.settings.get("stream") != new_plan.settings.get("stream"))
    lines = [
        f"The {name} differ, which can change a finding or a gap by itself, so no loss counts as fixed."
        for name in unlike
    ]
    lines += ["One of the replays is simulated."] * (old_plan.simulated != new_plan.simulated)
    lines += [f"{name}: not in the later replay." for name in old_routes if name not in new_routes and not is_renamed]
    is_worse = False
    for was, route in pairs:
        changes = list(_changes(old, was, new, route, is_alike=not unlike))
        is_worse |= any(change.kind == "new" for change in changes)
        lines.append(f"{route}: the gap was {_gap(old.routes.get(was, Figures()))}, and is {_gap(new.routes[route])}.")
        for kind, workload, finding in changes:
            lines.append(f"  {kind:<11}{finding.code} in {workload}{f' at {finding.path}' * bool(finding.path)}")
            lines += [f"{'':<13}{finding.message}"] * (kind == "new")
        lines += ["  Neither replay shows a loss."] * all(change.kind == "ruled out" for change in changes)
    return lines, is_worse


def _changes(old: Summary, was: str, new: Summary, route: str, *, is_alike: bool) -> Iterator[Change]:
    """A loss is fixed only if the later replay made the same calls, and could have shown it."""
    before, after = _by_workload(old, was), _by_workload(new, route)
    measured = {line.workload for line in new.workloads if line.route == route and is_alike and new.is_measured(line)}
    for key, finding in after.items():
        if finding.severity == "loss":
            yield Change("remains" if key in before and before[key].severity == "loss" else "new", key[0], finding)
    for key, finding in before.items():
        later = [one for (workload, _, _), one in after.items() if workload == key[0]]
        is_gone = key[0] in measured and key not in after and not any(_may_hide(one, finding) for one in later)
        if finding.severity == "loss" and not (key in after and after[key].severity == "loss"):
            yield Change("fixed" if is_gone else "unverified", key[0], finding)
        elif is_gone and code_of(finding.code).hides:
            yield Change("ruled out", key[0], finding)


def _may_hide(later: Finding, earlier: Finding) -> bool:
    """Whether a loss may only have given way to a doubt, or to another loss of its kind."""
    old, new = code_of(earlier.code), code_of(later.code)
    kinds = {old.blocks, *old.hides} - {None}
    return not kinds.isdisjoint((new.blocks, *new.hides)) or (bool(old.parts) and later.code in _NO_COUNTS)


def _by_workload(summary: Summary, route: str) -> dict[tuple[str, str, str | None], Finding]:
    """The worst finding of each code and path in each workload."""
    evidence = summary.evidence(route)
    return {
        (workload.name, finding.code, finding.path): finding
        for workload in evidence.workloads
        for finding in sorted(met_by(workload.name, evidence.findings), key=lambda one: one.severity == "loss")
        if finding.severity != "info"
    }


def _gap(figures: Figures) -> str:
    if figures.monthly_gap_usd_range:
        return f"{usd_range(figures.monthly_gap_usd, figures.monthly_gap_usd_range)} a month"
    per_1000 = usd_range(figures.gap_usd_per_1000_calls, figures.gap_usd_per_1000_calls_range)
    return per_1000 + " per 1,000 calls" * bool(figures.gap_usd_per_1000_calls_range)
