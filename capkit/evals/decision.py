"""Apply a rule: non-inferiority on the gap, then the replay's losses and the cost limit, workload by workload."""

from typing import Literal

import pandas as pd
from msgspec import Struct

from capkit.calls import DEFAULT_WORKLOAD
from capkit.config.sections import Rule
from capkit.evals.compare import Gap, gap_over, workload_gaps, workload_level
from capkit.evals.replayed import Replayed, WorkloadReplay
from capkit.intervals import shared_level, tasks_to_settle

Verdict = Literal["migrate", "migrate_subset", "decline", "inconclusive"]
Outcome = Literal["met", "open", "failed"]
Cause = Literal["answers", "missing_answers", "no_tasks", "no_passes", "cache", "reasoning", "cost", "cost_range"]
UNMEASURED: tuple[Cause, ...] = ("cache", "reasoning", "cost", "cost_range")  # if open, a replay can settle them


class Objection(Struct, frozen=True):
    """A condition of the rule that a workload fails or, if not `proven`, has yet to meet."""

    cause: Cause
    proven: bool


class Stay(Struct, frozen=True):
    """An exception: a workload that should stay direct, with its score and its cost."""

    workload: str
    objections: list[Objection]
    gap: Gap | None  # None: the eval has no tasks under this name
    monthly_gap_usd: float | None
    tasks_to_settle: int | None

    @property
    def declined(self) -> bool:
        """Whether it fails a condition, rather than has yet to meet one."""
        return any(objection.proven for objection in self.objections)


class Decision(Struct, frozen=True):
    """What the rule says about one route."""

    verdict: Verdict
    answers: Outcome  # non-inferiority over all tasks
    workloads: list[str]  # those that may move
    exceptions: list[Stay]
    gap: Gap | None  # over the workloads that may move
    monthly_gap_usd: float | None  # likewise
    tasks_to_settle: int | None  # for all workloads together, where more tasks are what is lacking


class _Unit(Struct, eq=False):
    """A workload under judgement: its name, the eval's workload that scores it, and the replay's that prices it."""

    name: str
    workload: str
    gap: Gap | None
    replay: WorkloadReplay | None
    objections: list[Objection] = []


def outcome(gap: Gap, margin: float) -> Outcome:
    """Non-inferiority. Calls without an answer can withhold an approval, but can neither win one nor fail a route."""
    if gap.worst_low is not None and gap.worst_low > -margin:
        return "met"
    return "failed" if gap.high is not None and gap.high < -margin else "open"


def decide(pairs: pd.DataFrame, rule: Rule, replayed: Replayed | None = None, routes: int = 1) -> Decision:
    """The verdict for one route, from its rows of `pair_tasks` and what a replay showed of it.

    With `routes`, the intervals are widened so that they hold for that many routes at once.
    """
    margin, level = rule.margin_points / 100, workload_level(pairs, routes)
    overall, gaps = gap_over(pairs, shared_level(routes)), workload_gaps(pairs, routes)
    units = _units(gaps, replayed)
    # Where nothing passes, the gap is zero whatever the route does.
    no_passes = overall.tasks > 0 and not pairs[["baseline", "routed"]].any(axis=None)
    for unit in units:
        unit.objections += _replay_objections(unit, units, rule, replayed is not None)
        if unit.gap is None:
            unit.objections.append(Objection("no_tasks", False))
        elif no_passes:
            unit.objections.append(Objection("no_passes", False))
        elif _plainly_worse(unit.gap, margin):
            unit.objections.append(Objection("answers", outcome(unit.gap, margin) == "failed"))

    def pooled(some: list[_Unit]) -> Gap:
        workloads = {unit.workload for unit in some}
        # A subset is picked after seeing the data, so it is held to the workloads' stricter level.
        return overall if len(workloads) == len(gaps) else gap_over(pairs[pairs["workload"].isin(workloads)], level)

    _require_good_answers(_clear(units), pooled(_clear(units)), margin)
    # Only now, so that failing a workload's calls is no way to drop it from the pool.
    worst = workload_gaps(pairs.assign(gap=pairs["worst"]), routes)
    for unit in _clear(units):
        if unit.gap and _hidden_by_failures(unit.gap, worst[unit.workload], margin):
            unit.objections.append(Objection("missing_answers", False))
    # Each step can unsettle the other: what is left must be cheap enough and good enough without the rest.
    moving: list[_Unit] | None = None
    while moving != _clear(units):
        moving = _clear(units)
        if replayed and rule.max_monthly_usd is not None:
            _require_low_cost(moving, rule.max_monthly_usd, replayed.whole if moving == units else None)
        _require_good_answers(_clear(units), pooled(_clear(units)), margin)

    # Where only a measurement seems to be lacking, say so if the answers would fall short too.
    waiting = _waiting(units)
    _require_good_answers(waiting, pooled(waiting + moving), margin)

    answers = outcome(overall, margin)
    needed = {name: _needed(tasks, gaps[str(name)], margin, level) for name, tasks in pairs.groupby("workload")}
    return Decision(
        _verdict(units, answers),
        answers,
        [unit.name for unit in moving],
        [_stay(unit, len(units) == 1, needed.get(unit.name)) for unit in units if unit.objections],
        pooled(moving) if moving else None,
        _monthly_gap_usd(moving) if moving else None,
        _needed(pairs, overall, margin, shared_level(routes)),
    )


def _units(gaps: dict[str, Gap], replayed: Replayed | None) -> list[_Unit]:
    """Match the eval's workloads with the replay's, by name."""
    if replayed is None:
        return [_Unit(name, name, gap, None) for name, gap in gaps.items()]
    if list(gaps) == [DEFAULT_WORKLOAD] and replayed.workloads:  # unlabelled tasks speak for all the traffic
        return [_Unit(each.name, DEFAULT_WORKLOAD, gaps[DEFAULT_WORKLOAD], each) for each in replayed.workloads]
    unmatched = {each.name.casefold(): each for each in replayed.workloads}
    if not any(name.casefold() in unmatched for name in gaps):  # no loss can be placed, so each counts everywhere
        return [_Unit(name, name, gap, replayed.whole) for name, gap in gaps.items()]
    units = [_Unit(name, name, gap, unmatched.pop(name.casefold(), None)) for name, gap in gaps.items()]
    return units + [_Unit(each.name, "", None, each) for each in unmatched.values()]


def _clear(units: list[_Unit]) -> list[_Unit]:
    return [unit for unit in units if not unit.objections]


def _waiting(units: list[_Unit]) -> list[_Unit]:
    """Workloads held back only by what a replay has yet to measure."""
    unmeasured = {Objection(cause, False) for cause in UNMEASURED}
    return [unit for unit in units if unit.objections and unmeasured.issuperset(unit.objections)]


def _verdict(units: list[_Unit], answers: Outcome) -> Verdict:
    if moving := _clear(units):
        return "migrate" if len(moving) == len(units) else "migrate_subset"
    all_declined = all(any(objection.proven for objection in unit.objections) for unit in units)
    return "decline" if all_declined or (answers == "failed" and not _waiting(units)) else "inconclusive"


def _replay_objections(unit: _Unit, units: list[_Unit], rule: Rule, has_replay: bool) -> list[Objection]:
    """The losses and the cost that count against one workload, whichever others move."""
    losses = rule.losses(has_replay)
    seen = unit.replay.losses if unit.replay else dict.fromkeys(losses, False)
    objections = [Objection(loss, seen[loss]) for loss in losses if loss in seen]
    if rule.max_monthly_usd is None:
        return objections
    if unit.replay is None or unit.replay.monthly_gap_usd is None:
        return [*objections, Objection("cost", False)]
    savers = [other.replay for other in units if _range_usd([other.replay])[0] < 0]
    too_dear = _range_usd([unit.replay, *savers])[0] > rule.max_monthly_usd
    return [*objections, Objection("cost", True)] if too_dear else objections


def _plainly_worse(gap: Gap, margin: float) -> bool:
    """Surely worse than the baseline, and probably by more than the margin: good workloads must not carry it."""
    return gap.mean is not None and gap.high is not None and gap.high < 0 and gap.mean < -margin


def _hidden_by_failures(gap: Gap, worst: Gap, margin: float) -> bool:
    """Whether a workload lacks so many answers that a loss beyond the margin could lie in them."""
    if gap.mean is None or worst.mean is None:
        return gap.tasks < max(worst.tasks, 1)
    return outcome(gap, margin) != "met" and (gap.mean - worst.mean > margin + 1e-9 or _plainly_worse(worst, margin))


def _require_good_answers(units: list[_Unit], together: Gap, margin: float) -> None:
    """Unless these workloads are non-inferior together, object to each that is not so on its own."""
    if outcome(together, margin) == "met":
        return
    cause: Cause = "missing_answers" if together.low is not None and together.low > -margin else "answers"
    for unit in units:
        if unit.gap and outcome(unit.gap, margin) != "met":
            unit.objections.append(Objection(cause, False))


def _require_low_cost(units: list[_Unit], limit_usd: float, whole: WorkloadReplay | None) -> None:
    """Object to the dearest workloads until the whole range of the rest's cost is within the limit.

    `whole` is the replay's own total, if these are all the workloads.
    """
    left = sorted(units, key=lambda unit: _range_usd([unit.replay])[1])
    while left:
        has_total = whole and whole.range_usd and len(left) == len(units)
        low, high = _range_usd([whole] if has_total else [unit.replay for unit in left])
        if high <= limit_usd:
            return
        left.pop().objections.append(Objection("cost", True) if low > limit_usd else Objection("cost_range", False))


def _range_usd(replays: list[WorkloadReplay | None]) -> tuple[float, float]:
    """The least and the most that these add a month, as far as they are priced. Each counts once."""
    ranges = {id(each): each.range_usd or (each.monthly_gap_usd or 0,) * 2 for each in replays if each}.values()
    return sum(ends[0] for ends in ranges), sum(ends[1] for ends in ranges)


def _monthly_gap_usd(units: list[_Unit]) -> float | None:
    """The extra cost of moving these workloads, if known. One that stands for the whole replay counts once."""
    costs = {id(unit.replay): unit.replay.monthly_gap_usd if unit.replay else None for unit in units}
    known = [cost for cost in costs.values() if cost is not None]
    return sum(known) if len(known) == len(costs) else None


def _needed(pairs: pd.DataFrame, gap: Gap, margin: float, level: float) -> int | None:
    """How many tasks would settle a gap whose interval holds the margin."""
    if gap.low is None or gap.high is None or not gap.low <= -margin <= gap.high:
        return None
    return tasks_to_settle(pairs["gap"].dropna(), margin, level)


def _stay(unit: _Unit, alone: bool, needed: int | None) -> Stay:
    """The exception for a workload. It carries only the score and the cost that are its own."""
    own_cost = alone or (unit.replay is not None and unit.replay.name != "")
    gap = unit.gap if alone or unit.workload == unit.name else None
    lacks_tasks = Objection("answers", False) in unit.objections
    cost_usd = _monthly_gap_usd([unit]) if own_cost else None
    return Stay(unit.name, unit.objections, gap, cost_usd, needed if lacks_tasks else None)
