"""95% intervals over tasks: a t interval with pseudo-tasks at both ends, so that it never collapses to a point."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtrc, ndtri, stdtrit

from capkit.errors import CapkitError

LEVEL = 0.95
PSEUDO_TASKS = 1.5  # at each end; chosen by simulation, where 1 and 2 both covered less than 94%
MAX_TASKS_TO_SETTLE = 1_000_000

Floats = NDArray[np.float64]


def rate_interval(task_means: ArrayLike, level: float = LEVEL) -> tuple[float, float]:
    """The interval of a pass rate, from each task's mean score (0 to 1)."""
    return _interval(task_means, 0.0, level)


def gap_interval(task_differences: ArrayLike, level: float = LEVEL) -> tuple[float, float]:
    """The interval of a paired gap, from each task's routed mean minus its baseline mean (-1 to 1)."""
    return _interval(task_differences, -1.0, level)


def shared_level(intervals: int) -> float:
    """The level at which so many intervals all hold together 95% of the time (Bonferroni)."""
    return 1 - (1 - LEVEL) / intervals


def single_run_band(pass_rate: float, tasks: int) -> float:
    """The common recipe's half-width for one run. For reference only: it covers far less than it claims."""
    return float(ndtri((1 + LEVEL) / 2) * np.sqrt(pass_rate * (1 - pass_rate) / tasks))


def flip_p_value(only_routed: int, only_baseline: int) -> float:
    """One-sided sign test that more tasks disagree with themselves on the route than on the baseline."""
    return float(bdtrc(only_routed - 1, only_routed + only_baseline, 0.5)) if only_routed else 1.0


def tasks_to_settle(task_differences: ArrayLike, margin: float, level: float = LEVEL) -> int | None:
    """How many tasks like these would put the whole interval on one side of -margin; None if over a million."""
    values = np.asarray(task_differences, dtype=float)
    # Every count up to 1,000, then steps of under 1%.
    sizes = np.r_[np.arange(2, 1000), np.geomspace(1000, MAX_TASKS_TO_SETTLE, 1000).round()]
    sizes = sizes[sizes >= len(values)]
    low, high = _bounds(sizes, sizes * values.mean(), sizes * (values**2).mean(), -1.0, level)
    settled = sizes[(low > -margin) | (high < -margin)]
    return int(settled[0]) if len(settled) else None


def _interval(per_task: ArrayLike, floor: float, level: float) -> tuple[float, float]:
    """The adjusted t interval of the mean of values that lie between `floor` and 1."""
    values = np.asarray(per_task, dtype=float)
    if values.ndim != 1 or len(values) < 2:
        raise CapkitError("An interval needs one value for each of at least two tasks.")
    if not ((values >= floor - 1e-9) & (values <= 1 + 1e-9)).all():
        raise CapkitError(f"Each task's value must be a number from {floor:g} to 1. Give shares, not points.")
    low, high = _bounds(np.float64(len(values)), values.sum(), values @ values, floor, level)
    return float(low), float(high)


def _bounds(
    tasks: Floats | np.float64, total: Floats, squares: Floats, floor: float, level: float
) -> tuple[Floats, Floats]:
    """The interval's ends from the number of values, their sum and their sum of squares."""
    size = tasks + 2 * PSEUDO_TASKS
    centre = (total + PSEUDO_TASKS * (floor + 1)) / size
    spread = squares + PSEUDO_TASKS * (floor**2 + 1) - size * centre**2
    half = stdtrit(tasks - 1, (1 + level) / 2) * np.sqrt(spread / (size * (size - 1)))
    return np.maximum(centre - half, floor), np.minimum(centre + half, 1.0)
