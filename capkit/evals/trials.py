"""The one table that every source of scores becomes: a row for each task, route and run."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import pandas as pd

Status = Literal["answered", "error", "missing", "cached", "ungraded"]


class Trial(NamedTuple):
    """One attempt at one task on one route."""

    task: str
    route: str | None
    run: int
    workload: str | None
    score: float | None  # 0 to 1; None for an `error` or a `missing` call
    status: Status  # `cached` (a stored answer) and `ungraded` (no assertion) have a score that proves nothing
    where: str  # its place in the source, such as "line 7"
    question: str | None = None  # a digest of what was asked and how it was scored, where the source tells


def trial_table(trials: Iterable[Trial]) -> pd.DataFrame:
    """Trials as a DataFrame."""
    return pd.DataFrame(trials, columns=Trial._fields, dtype=object).astype({"run": int, "score": float})
