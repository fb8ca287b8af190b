"""Apply a rule: non-inferiority on the gap, then a replay's losses and the cost limit, workload by workload."""

from math import isnan
from pathlib import Path
from typing import Literal, get_args

import pandas as pd
from msgspec import Struct

from capkit.calls import DEFAULT_WORKLOAD
from capkit.config.sections import Loss, Rule
from capkit.errors import CapkitError
from capkit.evals.compare import Gap, Outcome, gap_over, workload_gaps, workload_level
from capkit.files import read_record
from capkit.findings import CODES, Code, Finding
from capkit.intervals import ROUNDING, shared_level, tasks_to_settle
from capkit.runs import Plan, RouteInfo, load_plan
from capkit.runs.folder import SUMMARY
from capkit.trace import MOSTLY

Verdict = Literal["migrate", "migrate_subset", "decline", "inconclusive"]
Cause = Literal["answers", "missing_answers", "no_tasks", "no_passes", "cache", "reasoning", "cost", "cost_range"]
UNMEASURED: tuple[Cause, ...] = ("cache", "reasoning", "cost", "cost_range")  # if open, a replay can settle them
TIMES_TO_DECLINE = 2  # a loss that the replay saw only once has not been reproduced


class WorkloadReplay(Struct, frozen=True):
    """One workload on one route; the name is empty for all workloads together."""

    name: str
    monthly_gap_usd: float | None
    losses: dict[Loss, bool]  # True: it reproduces. False: seen only once, or it could not be measured.
    range_usd: tuple[float, float] | None = None  # of `monthly_gap_usd`


class RouteReplay(Struct, frozen=True):
    """One route in a replay."""

    workloads: list[WorkloadReplay]
    whole: WorkloadReplay
    findings: list[Finding]

    @property
    def losses(self) -> list[Finding]:
        """The findings that are losses."""
        return [finding for finding in self.findings if finding.severity == "loss"]

    @property
    def unweighed_codes(self) -> list[str]:
        """The kinds of loss found that no rule can decline on."""
        return sorted({finding.code for finding in self.losses if not _code(finding).blocks})

    def hiding(self, loss: str) -> list[Finding]:
        """The findings because of which a kind of loss could have gone unseen."""
        return [finding for finding in self.findings if loss in _code(finding).hides and finding.severity != "info"]


NOT_REPLAYED = RouteReplay([], WorkloadReplay("", None, dict.fromkeys(get_args(Loss), False)), [])


class _Figures(Struct):
    route: str = ""
    workload: str = ""
    monthly_gap_usd: float | None = None
    monthly_gap_usd_range: tuple[float, float] | None = None
    pairs: int | None = None
    priced_share: float = 1.0

    def replayed(self, losses: dict[Loss, bool]) -> WorkloadReplay:
        """The figures as a decision may use them. The cost of a part says too little of the whole."""
        is_priced = self.priced_share >= MOSTLY
        gap, span = (self.monthly_gap_usd, self.monthly_gap_usd_range) if is_priced else (None, None)
        return WorkloadReplay(self.workload, gap, losses, span)


class _Summary(Struct):
    routes: dict[str, _Figures]
    findings: list[Finding]
    workloads: list[_Figures] = []


class Objection(Struct, frozen=True):
    """A condition of the rule that a workload fails or, if not `proven`, has yet to meet."""

    cause: Cause
    proven: bool


class Exclusion(Struct, frozen=True):
    """A workload that the decision lists as an exception, to stay on the baseline, with its gap and its cost."""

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
    exceptions: list[Exclusion]
    gap: Gap | None  # over the workloads that may move
    monthly_gap_usd: float | None  # likewise
    tasks_to_settle: int | None  # for all workloads together, where more tasks are what is lacking


class _Candidate(Struct, eq=False):
    """A workload that might move: its name, the eval's workload that scores it, and the replay's that prices it."""

    name: str
    workload: str
    gap: Gap | None
    replay: WorkloadReplay | None
    objections: list[Objection] = []


def decide(
    pairs: pd.DataFrame, overall: Gap, rule: Rule, replayed: RouteReplay | None = None, routes: int = 1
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
        one.objections += _replay_objections(one, candidates, rule, replayed is not None)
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
            _require_low_cost(moving, rule.max_monthly_usd, replayed.whole if moving == candidates else None)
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
        _monthly_gap_usd(moving) if moving else None,
        _tasks_needed(pairs, overall, margin, shared_level(routes)),
    )


def _candidates(gaps: dict[str, Gap], replayed: RouteReplay | None) -> list[_Candidate]:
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
    unmeasured = {Objection(cause, False) for cause in UNMEASURED}
    return [one for one in candidates if one.objections and unmeasured.issuperset(one.objections)]


def _verdict(candidates: list[_Candidate], answers: Outcome) -> Verdict:
    if moving := _movable(candidates):
        return "migrate" if len(moving) == len(candidates) else "migrate_subset"
    all_declined = all(any(objection.proven for objection in one.objections) for one in candidates)
    return "decline" if all_declined or (answers == "failed" and not _waiting(candidates)) else "inconclusive"


def _replay_objections(one: _Candidate, candidates: list[_Candidate], rule: Rule, has_replay: bool) -> list[Objection]:
    """The losses and the cost that count against one workload, whichever others move."""
    losses = rule.losses(has_replay)
    seen = one.replay.losses if one.replay else dict.fromkeys(losses, False)
    objections = [Objection(loss, seen[loss]) for loss in losses if loss in seen]
    if rule.max_monthly_usd is None:
        return objections
    if one.replay is None or one.replay.monthly_gap_usd is None:
        return [*objections, Objection("cost", False)]
    saving = [other.replay for other in candidates if _range_usd([other.replay])[0] < 0]
    too_expensive = _range_usd([one.replay, *saving])[0] > rule.max_monthly_usd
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


def _require_low_cost(candidates: list[_Candidate], limit_usd: float, whole: WorkloadReplay | None) -> None:
    """Object to the most expensive workloads until the whole range of the rest's cost is within the limit.

    `whole` is the replay's own total, if these are all the workloads.
    """
    left = sorted(candidates, key=lambda one: _range_usd([one.replay])[1])
    while left:
        has_total = whole and whole.range_usd and len(left) == len(candidates)
        low, high = _range_usd([whole] if has_total else [one.replay for one in left])
        if high <= limit_usd:
            return
        left.pop().objections.append(Objection("cost", True) if low > limit_usd else Objection("cost_range", False))


def _range_usd(replays: list[WorkloadReplay | None]) -> tuple[float, float]:
    """The least and the most that these add a month, as far as they are priced. Each counts once."""
    ranges = {id(each): each.range_usd or (each.monthly_gap_usd or 0,) * 2 for each in replays if each}.values()
    return sum(ends[0] for ends in ranges), sum(ends[1] for ends in ranges)


def _monthly_gap_usd(candidates: list[_Candidate]) -> float | None:
    """The extra cost of moving these workloads, if known. One that stands for the whole replay counts once."""
    costs = {id(one.replay): one.replay.monthly_gap_usd if one.replay else None for one in candidates}
    known = [cost for cost in costs.values() if cost is not None]
    return sum(known) if len(known) == len(costs) else None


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
    cost_usd = _monthly_gap_usd([one]) if own_cost else None
    return Exclusion(one.name, one.objections, gap, cost_usd, needed if lacks_tasks else None)


def read_replay(folder: Path) -> tuple[Plan, dict[str, RouteReplay]]:
    """A replay's plan, and what it showed of each route but its baseline."""
    plan, path = load_plan(folder), folder / SUMMARY
    if plan.kind != "replay":
        raise CapkitError(f"{folder} is a run of {plan.kind}.ipynb. As `replay_run`, name the run_dir of replay.ipynb.")
    if not path.exists():
        raise CapkitError(f"{folder} has no summary.json. Run replay.ipynb on it to the end first.")
    summary = read_record(path, _Summary, "Run replay.ipynb on its folder again.")
    return plan, {route: _route_replay(summary, route) for route in list(plan.routes)[1:]}


def check_routes(plan: Plan, folder: Path, names: list[str], known: dict[str, RouteInfo], simulated: bool) -> None:
    """Refuse a replay that is not of the eval's routes: `names`, baseline first, and all that is `known` of them."""
    if plan.simulated != simulated:
        kinds = ("real", "simulated") if simulated else ("simulated", "real")
        raise CapkitError(
            f"The replay in {folder} is {kinds[0]} and these scores are {kinds[1]}, so it says nothing about them. "
            "Name a replay of the same routes, or leave out `replay_run`."
        )
    replayed = {name.casefold(): route for name, route in plan.routes.items()}
    if next(iter(replayed)) != names[0].casefold() or not any(name.casefold() in replayed for name in names[1:]):
        raise CapkitError(
            f"The replay in {folder} is of other routes: {', '.join(plan.routes)}, where the eval has "
            f"{', '.join(names)} (each baseline first). Give the routes the same names, or name another replay."
        )
    for name in () if plan.recorded else names:
        ours, theirs = known.get(name), replayed.get(name.casefold())
        if ours and theirs and ours.fingerprint != theirs.fingerprint:
            raise CapkitError(
                f"The replay in {folder} is of another route `{name}`: its address, API, model, headers or other "
                "settings differ from the config's. Use the replay's config, or replay again with this one."
            )


def _route_replay(summary: _Summary, route: str) -> RouteReplay:
    findings = [finding for finding in summary.findings if finding.route == route]
    rows = [row for row in summary.workloads if row.route == route]
    workloads = [
        row.replayed(_losses([f for f in findings if row.workload in f.workloads or not f.workloads], bool(row.pairs)))
        for row in rows
    ]
    measured = bool(rows) and all(row.pairs for row in rows)
    whole = summary.routes.get(route, _Figures()).replayed(_losses(findings, measured))
    return RouteReplay(workloads, whole, findings)


def _losses(findings: list[Finding], measured: bool) -> dict[Loss, bool]:
    """The kinds of loss that are not ruled out, each with whether it was seen more than once."""
    coded = [(finding, _code(finding)) for finding in findings if finding.severity != "info"]
    losses = {}
    for loss in get_args(Loss):
        seen = sum(finding.count or 1 for finding, code in coded if code.blocks == loss and finding.severity == "loss")
        if not measured or any(loss in (code.blocks, *code.hides) for _, code in coded):
            losses[loss] = seen >= TIMES_TO_DECLINE
    return losses


def _code(finding: Finding) -> Code:
    """Another release may have written a code that this one lacks."""
    return CODES.get(finding.code, Code(finding.code))
