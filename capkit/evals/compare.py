"""Compare each route's trials with the baseline's. The unit is the task: its runs are not independent evidence."""

from collections.abc import Collection
from math import nan
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from capkit import chance
from capkit.findings import CODES, MAX_EXAMPLES, Finding, Severity
from capkit.intervals import LEVEL, ROUNDING, gap_intervals, rate_intervals, shared_level

Outcome = Literal["met", "open", "failed"]

# A loss needs a 99.9% interval below zero. At chance.LOSS_LEVEL, equal routes are accused about ten times as often.
WORSE_LEVEL = 0.001

# Each status of a trial that is no fresh, graded answer, with the code and the words of its finding.
UNUSABLE = {
    "error": ("eval_errors", "calls failed. They are not wrong answers, and are left out of the pass rate."),
    "missing": ("eval_missing", "planned calls were never made."),
    "cached": ("response_cached", "answers came from a response cache, so they are not fresh trials."),
    "ungraded": ("eval_ungraded", "answers had no assertion, so they pass whatever they say."),
}
GAP_COLUMNS = ["paired_tasks", "gap", "gap_low", "gap_high", "worst_low"]


class Gap(NamedTuple):
    """A row of GAP_COLUMNS: route minus baseline, as shares of 1. NaN unless both answered two tasks in common."""

    tasks: int = 0
    mean: float = nan
    low: float = nan
    high: float = nan
    worst_low: float = nan  # `low` if every call without a usable answer had gone against the route

    def outcome(self, margin: float) -> Outcome:
        """Non-inferiority. Calls without an answer can withhold an approval, but neither win one nor fail a route."""
        if self.low > -margin and self.worst_low > -margin:
            return "met"
        return "failed" if self.high < -margin else "open"


class Consistency(NamedTuple):
    """The tasks whose runs disagree on one route only, among those with two fresh runs on both."""

    tasks: int = 0
    only_routed: tuple[str, ...] = ()
    only_baseline: tuple[str, ...] = ()

    @property
    def p_value(self) -> float | None:
        """How often equal routes would look this bad; None if no task could show it."""
        # Half of all tasks can flip, too many for the test's shortcut on a route that fails every pair: name no pairs.
        return chance.p_value(len(self.only_routed), len(self.only_baseline), pairs=0) if self.tasks else None

    @property
    def is_worse(self) -> bool:
        """Whether chance is unlikely to explain the route's flips."""
        return self.p_value is not None and self.p_value < chance.REVIEW_LEVEL


def compare_trials(trials: pd.DataFrame, baseline: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The frames `rates`, `pairs` and `gaps`, by the steps that eval.ipynb shows."""
    means = trials.groupby(["route", "task"], sort=False)["score"].mean()
    pairs = pair_tasks(trials, baseline).join(means.rename("routed"), on=["route", "task"])
    pairs = pairs.join(means[baseline].rename("baseline"), on="task")
    pairs["gap"] = pairs["routed"] - pairs["baseline"]
    return rate_intervals(means.groupby("route", sort=False)), pairs, gaps_by(pairs, "route")


def pair_tasks(trials: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """A row for each compared route and each task that it or the baseline has, with what their runs leave unknown."""
    usable = trials.assign(usable=trials["score"].where(trials["status"] == "answered"))
    tasks = usable.groupby(["route", "task"], sort=False).agg(
        workload=("workload", "first"),
        where=("where", "first"),
        runs=("usable", "size"),
        usable=("usable", "count"),
        passes=("usable", "sum"),
    )
    routes = {route: own.droplevel("route") for route, own in tasks.groupby("route", sort=False)}
    base = routes.pop(baseline)
    paired = {route: _paired(base, own) for route, own in routes.items()} or {baseline: _paired(base, base).head(0)}
    return pd.concat(paired, names=["route", "task"]).reset_index()


def _paired(base: pd.DataFrame, routed: pd.DataFrame) -> pd.DataFrame:
    """One route's rows of `pair_tasks`, from the counts of its tasks and of the baseline's."""
    places = pd.concat([base, routed.drop(base.index, errors="ignore")])[["workload", "where"]]
    base, routed = (own[["runs", "usable", "passes"]].reindex(places.index, fill_value=0) for own in (base, routed))
    # A run is due where the other route has it, and this route makes that many runs of other tasks.
    base_due = np.maximum(base["runs"], routed["runs"].clip(upper=base["runs"].max()))
    routed_due = np.maximum(routed["runs"], base["runs"].clip(upper=routed["runs"].max()))
    return places.assign(
        worst_gap=routed["passes"] / routed_due - (base["passes"] + base_due - base["usable"]) / base_due,
        lacks_runs=(base_due > base["runs"]) | (routed_due > routed["runs"]),
        unequal_runs=base["runs"] != routed["runs"],
    )


def status_counts(trials: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Each group's calls, and how many have each status in UNUSABLE."""
    counts = trials.groupby([*by, "status"], sort=False).size().unstack(fill_value=0)
    return counts.reindex(columns=list(UNUSABLE), fill_value=0).assign(calls=counts.sum(axis="columns"))


def gaps_by(pairs: pd.DataFrame, by: str, level: float = LEVEL) -> pd.DataFrame:
    """Each group's gap, in GAP_COLUMNS."""
    groups = pairs.groupby(by, sort=False)
    return gap_intervals(groups["gap"], level).assign(worst_low=gap_intervals(groups["worst_gap"], level)["gap_low"])


def as_gaps(gaps: pd.DataFrame) -> dict[str, Gap]:
    """The rows of a frame of gaps, by their names."""
    return {name: Gap(*row) for name, *row in gaps[GAP_COLUMNS].itertuples()}


def gap_over(pairs: pd.DataFrame, level: float = LEVEL) -> Gap:
    """The gap over some of one route's pairs."""
    return next(iter(as_gaps(gaps_by(pairs, "route", level)).values()), Gap())


def workload_level(table: pd.DataFrame, routes: int = 1) -> float:
    """The level for each workload's interval, so that together they hold 95% of the time."""
    return shared_level(table["workload"].nunique() * routes)


def workload_gaps(pairs: pd.DataFrame, routes: int = 1) -> dict[str, Gap]:
    """The gap in each workload of one route's pairs."""
    return as_gaps(gaps_by(pairs, "workload", workload_level(pairs, routes)).sort_index())


def consistency(trials: pd.DataFrame, baseline: str, route: str) -> Consistency:
    """The flips in as many fresh runs of each task as both routes have, since more runs would flip more often."""
    fresh = trials[(trials["status"] == "answered") & trials["route"].isin([baseline, route])].sort_values("run")
    runs = fresh.groupby(["task", "route"]).size().unstack().reindex(columns=[baseline, route])
    common = fresh["task"].map(runs.fillna(0).min(axis="columns"))
    kept = fresh[(common > 1) & (fresh.groupby(["task", "route"]).cumcount() < common)]
    if kept.empty:
        return Consistency()
    flips = (kept.groupby(["task", "route"])["score"].nunique() > 1).unstack()
    only_routed, only_baseline = flips[route] & ~flips[baseline], flips[baseline] & ~flips[route]
    return Consistency(len(flips), tuple(flips.index[only_routed]), tuple(flips.index[only_baseline]))


def trial_findings(trials: pd.DataFrame, known_caches: Collection[str] = ()) -> list[Finding]:
    """Calls that gave no usable answer, by route and cause, except from a response cache that is reported already."""
    calls = trials["route"].value_counts()
    findings = []
    for (route, status), some in trials[trials["status"] != "answered"].groupby(["route", "status"], sort=False):
        (code, what), of = UNUSABLE[str(status)], int(calls[str(route)])
        finding = _finding(code, "review", f"{len(some):,} of {of:,} {what}", some, of)
        if status != "cached":
            findings.append(finding)
        elif route not in known_caches:
            findings.append(
                replace(finding, remedy="Switch the cache off (promptfoo: --no-cache) and run the eval again.")
            )
    return findings


def route_findings(
    pairs: pd.DataFrame, gap: Gap, flips: Consistency, margin: float | None, routes: int = 1
) -> list[Finding]:
    """In one route's pairs: worse answers, less consistent ones, and tasks that it did not run as the baseline did."""
    findings = _worse_answers(pairs, gap, margin, routes)
    if flips.is_worse:  # never a loss: a route that sometimes passes what the baseline always fails also flips more
        message = (
            f"Less consistent: {len(flips.only_routed):,} tasks change their result between runs only on this route, "
            f"and {len(flips.only_baseline):,} only on the baseline."
        )
        flipping = pairs[pairs["task"].isin(flips.only_routed)]
        findings.append(_finding("eval_less_consistent", "review", message, flipping, flips.tasks))
    if len(short := pairs[pairs["lacks_runs"]]):
        message = (
            f"{len(short):,} of {len(pairs):,} tasks lack some or all of their runs on this route or the baseline."
        )
        findings.append(_finding("eval_unpaired", "review", message, short, len(pairs)))
    elif len(unequal := pairs[pairs["unequal_runs"]]):
        message = f"{len(unequal):,} tasks ran more often on one route. Each task still counts once."
        findings.append(_finding("eval_unequal_runs", "info", message, unequal, len(pairs)))
    return findings


def allow_for_translation(finding: Finding, not_carried: dict[str, dict[str, int]]) -> Finding:
    """Downgrade a finding of worse answers if capkit's translation dropped fields from the route's requests."""
    if finding.code != "eval_worse" or not not_carried.get(finding.route):
        return finding
    message = f"{finding.message} The cause may be capkit's translation, which dropped fields from these requests."
    remedy = "Give each task a body for this route in `requests`."
    return replace(finding, severity="review", message=message, remedy=remedy)


def _worse_answers(pairs: pd.DataFrame, overall: Gap, margin: float | None, routes: int) -> list[Finding]:
    """One finding: about the workloads whose interval is below zero if only some are, or else about all tasks."""
    workloads = workload_gaps(pairs)
    below = {name: gap for name, gap in workloads.items() if gap.high < 0}
    if 0 < len(below) < len(workloads):
        pairs = pairs[pairs["workload"].isin(below)]
        gap, judged, tests, where = gap_over(pairs), list(below.values()), len(workloads), f" in {', '.join(below)}"
    else:
        gap, judged, tests, where = overall, [overall], 1, ""
    if not gap.high < 0:
        return []
    beyond_margin = margin is not None and any(each.outcome(margin) == "failed" for each in judged)
    is_loss = beyond_margin or gap_over(pairs, 1 - WORSE_LEVEL / (tests * routes)).high < 0
    message = f"The pass rate is {-100 * gap.mean:.1f} points below the baseline's{where}."
    lower = pairs[pairs["gap"] < -ROUNDING].sort_values("gap", kind="stable")
    return [_finding("eval_worse", "loss" if is_loss else "review", message, lower, gap.tasks)]


def _finding(code: str, severity: Severity, message: str, showing: pd.DataFrame, of: int) -> Finding:
    """A finding that some trials or pairs of one route show."""
    tasks = tuple(showing["task"].unique())
    return Finding(
        code,
        showing["route"].iloc[0],
        severity,
        message,
        count=len(showing),
        of=of,
        remedy=CODES[code].remedy,
        examples=tasks[:MAX_EXAMPLES],
        workloads=tuple(sorted(showing["workload"].unique())),
        rows=tasks,
    )
