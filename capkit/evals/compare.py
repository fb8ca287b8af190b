"""Pass rates and paired gaps. The unit is the task: runs of one task are not independent evidence."""

from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from capkit.intervals import LEVEL, flip_p_value, gap_interval, rate_interval, shared_level

COUNTED = ("error", "missing", "cached", "ungraded")


class Gap(Struct, frozen=True):
    """Route minus baseline, as shares of 1, over the tasks that both answered. None without two such tasks."""

    tasks: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    worst_low: float | None = None  # `low` if every call without a usable answer had gone against the route


class Consistency(Struct, frozen=True):
    """How many tasks disagree with themselves on one route only, and how likely that is by chance."""

    tasks: int
    only_routed: int
    only_baseline: int
    p_value: float | None  # None if no task has two runs on both routes


def pair_tasks(trials: pd.DataFrame, baseline: str, route: str) -> pd.DataFrame:
    """A row for each task of either route: both mean scores, their `gap`, and the `worst` that the gap could be."""
    first, second = (trials[trials["route"] == name] for name in (baseline, route))
    places = pd.concat([first, second]).drop_duplicates("task").set_index("task")[["workload", "where"]]
    base, routed = _per_task(first, places.index), _per_task(second, places.index)
    # A run is owed where the other route has it and this route makes that many of other tasks.
    base_owed = np.maximum(base["runs"], routed["runs"].clip(upper=base["runs"].max()))
    routed_owed = np.maximum(routed["runs"], base["runs"].clip(upper=routed["runs"].max()))
    return places.assign(
        baseline=base["mean"],
        routed=routed["mean"],
        gap=routed["mean"] - base["mean"],
        worst=routed["passes"] / routed_owed - (base["passes"] + base_owed - base["usable"]) / base_owed,
        baseline_absent=base_owed - base["runs"],
        routed_absent=routed_owed - routed["runs"],
        unequal_runs=base["runs"] != routed["runs"],
    )


def _per_task(trials: pd.DataFrame, tasks: pd.Index) -> pd.DataFrame:
    """One route's runs, mean score, and count and sum of usable scores, for each of `tasks`."""
    usable = trials.assign(usable=trials["score"].where(trials["status"] == "answered"))
    table = usable.groupby("task", sort=False).agg(
        runs=("score", "size"), mean=("score", "mean"), usable=("usable", "count"), passes=("usable", "sum")
    )
    return table.reindex(tasks).fillna({"runs": 0, "usable": 0, "passes": 0})


def gap_over(pairs: pd.DataFrame, level: float = LEVEL) -> Gap:
    """The paired gap over some rows of `pair_tasks`."""
    gaps = pairs["gap"].dropna().to_numpy()
    if len(gaps) < 2:
        return Gap(len(gaps))
    low, high = gap_interval(gaps, level)
    return Gap(len(gaps), float(gaps.mean()), low, high, min(low, gap_interval(pairs["worst"], level)[0]))


def workload_level(table: pd.DataFrame, routes: int = 1) -> float:
    """The level for each workload's interval, so that together they hold 95% of the time."""
    return shared_level(table["workload"].nunique() * routes)


def workload_gaps(pairs: pd.DataFrame, routes: int = 1) -> dict[str, Gap]:
    """The gap in each workload."""
    level = workload_level(pairs, routes)
    return {str(name): gap_over(tasks, level) for name, tasks in pairs.groupby("workload")}


def pass_rates(trials: pd.DataFrame, by: list[str], level: float = LEVEL) -> pd.DataFrame:
    """For each group of `by`: the mean of its tasks' mean scores, its interval, and its calls by status."""
    means = trials.groupby([*by, "task"], sort=False)["score"].mean().groupby(by, sort=False)
    rates = pd.DataFrame([_rate(scores.dropna().to_numpy(), level) for _, scores in means], index=means.size().index)
    statuses = trials[by].assign(calls=1, **{status: trials["status"] == status for status in COUNTED})
    return rates.join(statuses.groupby(by).sum()).reset_index()


def _rate(task_means: Any, level: float) -> dict[str, float]:
    low, high = rate_interval(task_means, level) if len(task_means) > 1 else (np.nan, np.nan)
    mean = task_means.mean() if len(task_means) else np.nan
    return {"tasks": len(task_means), "pass_rate": mean, "low": low, "high": high}


def consistency(trials: pd.DataFrame, baseline: str, route: str) -> Consistency:
    """The flip test, on as many fresh runs of each task as both routes have: more runs would flip more often."""
    fresh = trials[(trials["status"] == "answered") & trials["route"].isin([baseline, route])].sort_values("run")
    runs = fresh.groupby(["task", "route"]).size().unstack().reindex(columns=[baseline, route])
    common = fresh["task"].map(runs.fillna(0).min(axis=1))
    kept = fresh[(common > 1) & (fresh.groupby(["task", "route"]).cumcount() < common)]
    if kept.empty:
        return Consistency(0, 0, 0, None)
    flips = (kept.groupby(["task", "route"])["score"].nunique() > 1).unstack()
    only_routed, only_baseline = (
        int((flips[route] & ~flips[baseline]).sum()),
        int((flips[baseline] & ~flips[route]).sum()),
    )
    return Consistency(len(flips), only_routed, only_baseline, flip_p_value(only_routed, only_baseline))
