"""95% intervals over tasks: a t interval with pseudo-tasks at both ends, so that it never collapses to a point."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from capkit.chance import REVIEW_LEVEL
from capkit.errors import CapkitError

if TYPE_CHECKING:
    import pandas as pd
    from pandas.api.typing import SeriesGroupBy

LEVEL = 1 - REVIEW_LEVEL  # a gap whose interval is below zero is one to review
MIN_TASKS = 2  # one task has no spread
PSEUDO_TASKS = 1.5  # at each end; chosen by simulation, where 1 and 2 both covered less than 94%
MAX_TASKS_TO_SETTLE = 1_000_000  # no suite is larger, so a gap that needs more lies on the margin
ROUNDING = 1e-9  # means of equal scores can differ by this much in floating point

_LOWEST_RATE, _LOWEST_GAP = 0.0, -1.0


def rate_interval(task_means: ArrayLike, level: float = LEVEL) -> tuple[float, float]:
    """The interval of a pass rate, from each task's mean score (0 to 1)."""
    return _interval(task_means, _LOWEST_RATE, level)


def gap_interval(task_differences: ArrayLike, level: float = LEVEL) -> tuple[float, float]:
    """The interval of a paired gap, from each task's routed mean minus its baseline mean (-1 to 1)."""
    return _interval(task_differences, _LOWEST_GAP, level)


def rate_intervals(task_means: "SeriesGroupBy", level: float = LEVEL) -> "pd.DataFrame":
    """For each group of task means: its `tasks` that have one, its `pass_rate`, and the interval `low` to `high`."""
    return _intervals(task_means, _LOWEST_RATE, level).set_axis(["tasks", "pass_rate", "low", "high"], axis="columns")


def gap_intervals(task_differences: "SeriesGroupBy", level: float = LEVEL) -> "pd.DataFrame":
    """For each group of differences: its `paired_tasks`, its `gap`, and the interval `gap_low` to `gap_high`."""
    gaps = _intervals(task_differences, _LOWEST_GAP, level)
    gaps["mean"] = gaps["mean"].where(gaps["count"] >= MIN_TASKS)
    return gaps.set_axis(["paired_tasks", "gap", "gap_low", "gap_high"], axis="columns")


def shared_level(intervals: int) -> float:
    """The level at which so many intervals all hold together 95% of the time (Bonferroni)."""
    return 1 - (1 - LEVEL) / intervals


def single_run_band(pass_rate: Any, tasks: Any) -> Any:
    """The common recipe's half-width for one run. For reference only: it covers far less than it claims."""
    return ndtri((1 + LEVEL) / 2) * np.sqrt(pass_rate * (1 - pass_rate) / tasks)


def tasks_to_settle(task_differences: ArrayLike, margin: float, level: float = LEVEL) -> int | None:
    """How many tasks like these would put the whole interval on one side of -margin; None if over a million."""
    values = np.asarray(task_differences, dtype=float)
    # Every count up to 1,000, then steps of under 1%.
    sizes = np.r_[np.arange(MIN_TASKS, 1000), np.geomspace(1000, MAX_TASKS_TO_SETTLE, 1000).round()]
    sizes = sizes[sizes >= len(values)]
    low, high = _bounds(sizes, values.mean(), values.var(), _LOWEST_GAP, level)
    settled = sizes[(low > -margin) | (high < -margin)]
    return int(settled[0]) if len(settled) else None


def _interval(per_task: ArrayLike, floor: float, level: float) -> tuple[float, float]:
    values = np.asarray(per_task, dtype=float)
    if values.ndim != 1 or len(values) < MIN_TASKS:
        raise CapkitError("An interval needs one value for each of at least two tasks.")
    _check_range(values, floor)
    low, high = _bounds(len(values), values.mean(), values.var(), floor, level)
    return float(low), float(high)


def _intervals(per_task: "SeriesGroupBy", floor: float, level: float) -> "pd.DataFrame":
    """Tasks without a value are left out, and a group with too few tasks has no interval."""
    _check_range(np.r_[per_task.min().dropna(), per_task.max().dropna()], floor)
    groups = per_task.count().to_frame("count").assign(mean=per_task.mean())
    tasks = np.where(groups["count"] >= MIN_TASKS, groups["count"], np.nan)
    low, high = _bounds(tasks, groups["mean"].to_numpy(), per_task.var(ddof=0).to_numpy(), floor, level)
    return groups.assign(low=low, high=high)


def _check_range(values: Any, floor: float) -> None:
    if not ((values >= floor - ROUNDING) & (values <= 1 + ROUNDING)).all():
        raise CapkitError(f"Each task's value must be a number from {floor:g} to 1. Give shares, not points.")


def _bounds(tasks: Any, mean: Any, variance: Any, floor: float, level: float) -> tuple[Any, Any]:
    """The ends of the interval for the mean of values between `floor` and 1. The first three may be arrays."""
    size = tasks + 2 * PSEUDO_TASKS
    centre = (tasks * mean + PSEUDO_TASKS * (floor + 1)) / size
    spread = tasks * (variance + mean**2) + PSEUDO_TASKS * (floor**2 + 1) - size * centre**2
    half = stdtrit(tasks - 1, (1 + level) / 2) * np.sqrt(spread / (size * (size - 1)))
    return np.maximum(centre - half, floor), np.minimum(centre + half, 1.0)
