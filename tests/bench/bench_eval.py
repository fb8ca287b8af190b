"""Judging 10,000 tasks, three runs on two routes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import bootstrap
from timing import Result, best_s

from capkit.config import Config
from capkit.config.sections import Rule
from capkit.evals.evaluation import evaluate

TASKS = 10_000


def write_results(path: Path, tasks: int) -> None:
    rng = np.random.default_rng(0)
    levels = {"task_id": range(tasks), "route": ["direct", "gateway"], "run": [1, 2, 3]}
    table = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    table["passed"] = rng.random(len(table)) < rng.beta(0.8, 0.2, tasks)[table["task_id"]]
    table["workload"] = "workload-" + (table["task_id"] % 5).astype(str)
    table.to_csv(path, index=False)


def by_hand(path: Path) -> None:
    """The gap's intervals alone, overall and by workload, as one would get them with pandas and SciPy."""
    means = pd.read_csv(path).pivot_table("passed", ["workload", "task_id"], "route")
    gaps = means["gateway"] - means["direct"]
    for some in [gaps, *(group for _, group in gaps.groupby("workload"))]:
        bootstrap([some.to_numpy()], np.mean, method="percentile", batch=500, rng=0)


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        small, large = Path(name, "small.csv"), Path(name, "large.csv")
        write_results(small, TASKS)
        write_results(large, 10 * TASKS)

        def judge(path: Path) -> None:
            evaluate(Config(rule=Rule()), results=path, run_dir=Path(name, "run"))

        small_s = best_s(lambda: judge(small))
        work = "Read and judge 10,000 eval tasks"
        yield Result(work, small_s, best_s(lambda: by_hand(small)), "s", "pandas and SciPy's bootstrap, gaps only", 0.5)
        yield Result(
            "The same for 100,000 tasks", best_s(lambda: judge(large), 1), 10 * small_s, "s", "ten times 10,000", 1.5
        )
