"""Apply a rule to each workload: non-inferiority on the gap, then other runs' losses and the cost limit."""

from collections.abc import Sequence
from math import isnan
from typing import Literal, cast

import pandas as pd
from msgspec import Struct

from capkit.calls import DEFAULT_WORKLOAD
from capkit.config.sections import Rule
from capkit.evals.compare import Gap, Outcome, gap_over, workload_gaps, workload_level
from capkit.evals.evidence import UNMEASURED_LOSSES, UNPROBED, Losses, RouteEvidence, WorkloadEvidence, code_of
from capkit.intervals import ROUNDING, shared_level, tasks_to_settle

Verdict = Literal["migrate", "migrate_subset", "decline", "inconclusive"]
Cause = Literal[
    "answers",
    "missing_answers",
    "no_tasks",
    "no_passes",
    "cache",
    "reasoning",
    "loss",
    "unprobed",
    "cost",
    "cost_range",
]
# If these are open, another run can settle them.
UNMEASURED: tuple[Cause, ...] = ("cache", "reasoning", "loss", "unprobed", "cost", "cost_range")


class Objection(Struct, frozen=True):
    """A condition of the rule that a workload fails or, if not `proven`, has yet to meet."""

    cause: Cause
    proven: bool
    code: str | None = None  # of the finding behind it


class Exclusion(Struct, frozen=True):
    """A workload that the decision lists as an exception, to stay on the baseline, with its gap and its cost."""

    workload: str
    objections: list[Objection]
    gap: Gap | None  # None: the eval has no tasks under this name
    monthly_gap_usd: float | None
    tasks_to_settle: int | None

    @property
    def codes(self) -> list[str]:
        """The findings that hold it back."""
        return sorted({objection.code for objection in self.objections if objection.code})

    @property
    def declined(self) -> bool:
        """Whether it fails a condition, rather than has yet to meet one."""
        return any(objection.proven for objection in self.objections)


class Decision(Struct, frozen=True):
    """What the rule says about one route."""

    verdict: Verdict
    answers: Outcome  # non-inferiority over all tasks
    workloads: list[str]  # those that may move
    exceptions: list[Exclusion]
    gap: Gap | None  # over the workloads that may move
    monthly_gap_usd: float | None  # likewise, with the route's fixed cost
    monthly_gap_usd_range: tuple[float, float] | None
    tasks_to_settle: int | None  # for all workloads together, where more tasks are what is lacking


class _Candidate(Struct, eq=False):
    """A workload that might move: its name, the eval's workload that scores it, and the replay's that prices it."""

    name: str
    workload: str
    gap: Gap | None
    replay: WorkloadEvidence | None
    objections: list[Objection] = []


def decide(
    pairs: pd.DataFrame, overall: Gap, rule: Rule, replayed: RouteEvidence | None = None, routes: int = 1
) -> Decision:
    """The verdict for one route, from its pairs, the gap over all of them, and what a replay showed of it.

    With `routes`, the intervals are widened so that they hold for that many routes at once, as `overall` must be.
    """
    margin, level = rule.margin_points / 100, workload_level(pairs, routes)
    names = pairs["workload"].unique()
    gaps = workload_gaps(pairs, routes) if len(names) > 1 else {names[0]: overall}
    candidates = _candidates(gaps, replayed)
    # Where nothing passes, the gap is zero whatever the route does.
    no_passes = overall.tasks > 0 and not pairs[["baseline", "routed"]].any(axis=None)
    for one in candidates:
        one.objections += _replay_objections(one, candidates, rule, replayed)
        if one.gap is None:
            one.objections.append(Objection("no_tasks", False))
        elif no_passes:
            one.objections.append(Objection("no_passes", False))
        elif _plainly_worse(one.gap, margin):
            one.objections.append(Objection("answers", one.gap.outcome(margin) == "failed"))

    def pooled(some: list[_Candidate]) -> Gap:
        workloads = {one.workload for one in some}
        # A subset is picked after seeing the data, so it is held to the workloads' stricter level.
        return overall if len(workloads) == len(gaps) else gap_over(pairs[pairs["workload"].isin(workloads)], level)

    _require_good_answers(_movable(candidates), pooled(_movable(candidates)), margin)
    # This comes second, so that failing a workload's calls is no way to drop it from the pooled gap.
    worst = workload_gaps(pairs.assign(gap=pairs["worst_gap"]), routes)
    for one in _movable(candidates):
        if one.gap and _hidden_by_failures(one.gap, worst[one.workload], margin):
            one.objections.append(Objection("missing_answers", False))
    # Each step can unsettle the other: what is left must be cheap enough and good enough without the rest.
    moving: list[_Candidate] | None = None
    while moving != _movable(candidates):
        moving = _movable(candidates)
        if replayed and rule.max_monthly_usd is not None:
            _require_low_cost(moving, rule.max_monthly_usd, replayed, is_all=moving == candidates)
        _require_good_answers(_movable(candidates), pooled(_movable(candidates)), margin)

    # Where only a measurement seems to be lacking, say so if the answers would fall short too.
    waiting = _waiting(candidates)
    _require_good_answers(waiting, pooled(waiting + moving), margin)

    answers = overall.outcome(margin)
    needed = {name: _tasks_needed(tasks, gaps[str(name)], margin, level) for name, tasks in pairs.groupby("workload")}
    return Decision(
        _verdict(candidates, answers),
        answers,
        [one.name for one in moving],
        [_exclusion(one, len(candidates) == 1, needed.get(one.name)) for one in candidates if one.objections],
        pooled(moving) if moving else None,
        *_cost_of(moving, replayed, is_all=moving == candidates),
        _tasks_needed(pairs, overall, margin, shared_level(routes)),
    )


def _candidates(gaps: dict[str, Gap], replayed: RouteEvidence | None) -> list[_Candidate]:
    """Match the eval's workloads with the replay's, by name."""
    if replayed is None:
        return [_Candidate(name, name, gap, None) for name, gap in gaps.items()]
    if list(gaps) == [DEFAULT_WORKLOAD] and replayed.workloads:  # unlabelled tasks speak for all the traffic
        return [_Candidate(each.name, DEFAULT_WORKLOAD, gaps[DEFAULT_WORKLOAD], each) for each in replayed.workloads]
    unmatched = {each.name.casefold(): each for each in replayed.workloads}
    if not any(name.casefold() in unmatched for name in gaps):  # no loss can be placed, so each counts everywhere
        return [_Candidate(name, name, gap, replayed.whole) for name, gap in gaps.items()]
    candidates = [_Candidate(name, name, gap, unmatched.pop(name.casefold(), None)) for name, gap in gaps.items()]
    return candidates + [_Candidate(each.name, "", None, each) for each in unmatched.values()]


def _movable(candidates: list[_Candidate]) -> list[_Candidate]:
    return [one for one in candidates if not one.objections]


def _waiting(candidates: list[_Candidate]) -> list[_Candidate]:
    """Workloads held back only by what a replay has yet to measure."""
    held = (one for one in candidates if one.objections)
    return [one for one in held if all(each.cause in UNMEASURED and not each.proven for each in one.objections)]


def _verdict(candidates: list[_Candidate], answers: Outcome) -> Verdict:
    if moving := _movable(candidates):
        return "migrate" if len(moving) == len(candidates) else "migrate_subset"
    all_declined = all(any(objection.proven for objection in one.objections) for one in candidates)
    return "decline" if all_declined or (answers == "failed" and not _waiting(candidates)) else "inconclusive"


def loss_objections(losses: Losses, rule: Rule, has_evidence: bool = True) -> list[Objection]:
    """The losses that a rule holds against a workload."""
    objections = []
    for name, proven in losses.items():
        code = code_of(name)
        if name in (*UNMEASURED_LOSSES, UNPROBED):
            objections.append(Objection(cast(Cause, name), proven))
        elif name not in rule.accept:
            if proven or not code.hides:
                objections.append(Objection(cast(Cause, code.blocks or "loss"), proven, name))
            objections += [Objection(cast(Cause, kind), False, name) for kind in code.hides]
    weighed = rule.decline_on if rule.decline_on is not None else UNMEASURED if has_evidence else ()
    return [objection for objection in objections if objection.cause in weighed]


def _replay_objections(
    one: _Candidate, candidates: list[_Candidate], rule: Rule, replayed: RouteEvidence | None
) -> list[Objection]:
    """The losses and the cost that count against one workload, whichever others move."""
    objections = loss_objections(one.replay.losses if one.replay else UNMEASURED_LOSSES, rule, replayed is not None)
    if rule.max_monthly_usd is None:
        return objections
    if one.replay is None or one.replay.monthly_gap_usd is None:
        return [*objections, Objection("cost", False)]
    saving = [other.replay for other in candidates if _range_usd([other.replay])[0] < 0]
    too_expensive = _range_usd([one.replay, *saving], replayed)[0] > rule.max_monthly_usd
    return [*objections, Objection("cost", True)] if too_expensive else objections


def _plainly_worse(gap: Gap, margin: float) -> bool:
    """Worse than the baseline, and probably by more than the margin. Good workloads must not make up for that."""
    return gap.high < 0 and gap.mean < -margin


def _hidden_by_failures(gap: Gap, worst: Gap, margin: float) -> bool:
    """Whether a workload lacks so many answers that a loss beyond the margin could lie in them."""
    if isnan(gap.mean) or isnan(worst.mean):
        return gap.tasks < max(worst.tasks, 1)
    return gap.outcome(margin) != "met" and (gap.mean - worst.mean > margin + ROUNDING or _plainly_worse(worst, margin))


def _require_good_answers(candidates: list[_Candidate], together: Gap, margin: float) -> None:
    """Unless these workloads are non-inferior together, object to each that is not so on its own."""
    if together.outcome(margin) == "met":
        return
    cause: Cause = "missing_answers" if together.low > -margin else "answers"
    for one in candidates:
        if one.gap and one.gap.outcome(margin) != "met":
            one.objections.append(Objection(cause, False))


def _require_low_cost(candidates: list[_Candidate], limit_usd: float, replayed: RouteEvidence, is_all: bool) -> None:
    """Object to the most expensive workloads until the whole range of the rest's cost is within the limit."""
    left = sorted(candidates, key=lambda one: _range_usd([one.replay])[1])
    while left:
        low, high = _cost_of(left, replayed, is_all and len(left) == len(candidates))[1] or (0, 0)
        if high <= limit_usd:
            return
        left.pop().objections.append(Objection("cost", True) if low > limit_usd else Objection("cost_range", False))


def _range_usd(parts: Sequence[WorkloadEvidence | None], route: RouteEvidence | None = None) -> tuple[float, float]:
    """The least and the most that these add a month, as far as they are priced, with the route's fixed cost."""
    ranges = {id(each): each.range_usd or (each.monthly_gap_usd or 0,) * 2 for each in parts if each}
    fixed_usd = route.fixed_monthly_usd if route and id(route.whole) not in ranges else 0
    return fixed_usd + sum(ends[0] for ends in ranges.values()), fixed_usd + sum(ends[1] for ends in ranges.values())


def _cost_of(
    candidates: list[_Candidate], route: RouteEvidence | None, is_all: bool = False
) -> tuple[float | None, tuple[float, float] | None]:
    """The extra cost of moving these workloads and its range, if known. What stands for several counts once."""
    parts = (
        [route.whole]
        if is_all and route and route.whole.range_usd and route.whole.monthly_gap_usd is not None
        else [one.replay for one in candidates]
    )
    costs = {id(each): each.monthly_gap_usd if each else None for each in parts}
    known = [cost for cost in costs.values() if cost is not None]
    if not known or len(known) < len(costs):
        return None, None
    return sum(known) + (route.fixed_monthly_usd if route and id(route.whole) not in costs else 0), _range_usd(
        parts, route
    )


def _tasks_needed(pairs: pd.DataFrame, gap: Gap, margin: float, level: float) -> int | None:
    """How many tasks would settle a gap whose interval holds the margin."""
    if not gap.low <= -margin <= gap.high:
        return None
    return tasks_to_settle(pairs["gap"].dropna(), margin, level)


def _exclusion(one: _Candidate, alone: bool, needed: int | None) -> Exclusion:
    """The exception for a workload. It carries only the score and the cost that are its own."""
    own_cost = alone or (one.replay is not None and one.replay.name != "")
    gap = one.gap if alone or one.workload == one.name else None
    lacks_tasks = Objection("answers", False) in one.objections
    cost_usd = _cost_of([one], None)[0] if own_cost else None
    return Exclusion(one.name, one.objections, gap, cost_usd, needed if lacks_tasks else None)
