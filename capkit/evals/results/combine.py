"""Join the trials of several files, making sure that a task's id means the same task everywhere."""

import pandas as pd

from capkit.calls import DEFAULT_WORKLOAD
from capkit.errors import CapkitError
from capkit.text import folded

MAX_ROUTES = 100
MAX_WORKLOADS = 1000


def combine(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """One table in which each task has one workload, and its runs on a route are numbered from 1."""
    trials = pd.concat(tables, ignore_index=True)
    for name, most in (("route", MAX_ROUTES), ("workload", MAX_WORKLOADS)):
        trials[name] = one_spelling(trials[name])
        if (count := trials[name].nunique()) > most:
            raise CapkitError(
                f"{trials['file'][0]}: the results name {count:,} {name}s, and the limit is {most:,}. "
                f"Check what the `{name}` column holds, or merge some."
            )
    trials["task"] = _distinct_tasks(trials)
    trials["workload"] = trials.groupby("task", sort=False)["workload"].transform("first").fillna(DEFAULT_WORKLOAD)
    _check_questions(trials)
    trials["run"] = _runs(trials)
    return trials.drop(columns=["file", "question"])


def _place(trial: pd.Series) -> str:
    return f"{trial['file']}, {trial['where']}"


def one_spelling(names: pd.Series) -> pd.Series:
    """Names that differ only in case or Unicode form, as typed ones do, take the first spelling."""
    first: dict[str, str] = {}
    spellings = {name: first.setdefault(folded(name), name) for name in names.dropna().unique()}
    return names.map(spellings).astype(object)


def _distinct_tasks(trials: pd.DataFrame) -> pd.Series:
    """Task ids, prefixed with the workload where workloads number their tasks separately."""
    shared = trials[trials.groupby("task", sort=False)["workload"].transform("nunique") > 1]
    if shared.empty:
        return trials["task"]
    # One id in two workloads is two tasks only if some run of some route has both.
    together = shared.groupby(["task", "route", "run"])["workload"].transform("nunique") > 1
    unclear = shared[~together.groupby(shared["task"]).transform("any") | shared["workload"].isna()]
    if not unclear.empty:
        raise CapkitError(
            f"{_place(unclear.iloc[0])}: this task has another workload in another row. Give it the same in all."
        )
    return (shared["workload"] + "/" + shared["task"]).reindex(trials.index).fillna(trials["task"])


def _check_questions(trials: pd.DataFrame) -> None:
    """Refuse logs whose ids pair different questions, as happens when a dataset is shuffled or edited."""
    versions = trials.dropna(subset="question").drop_duplicates(["task", "question"])
    again = versions[versions.duplicated("task")]
    if not again.empty:
        first = versions[versions["task"] == again["task"].iloc[0]].iloc[0]
        raise CapkitError(
            f"{_place(first)} and {_place(again.iloc[0])} have the same id but not the same question, target or "
            "scorer, so they cannot be paired. Run every route on the same data, with stable ids and one scorer."
        )


def _runs(trials: pd.DataFrame) -> pd.Series:
    """Run numbers: in order of appearance where a file gives none, and going on from file to file."""
    keys = ["file", "route", "task"]
    runs = trials["run"].mask(trials["run"] == 0, trials.groupby(keys, sort=False).cumcount() + 1)
    trials = trials.assign(run=runs)
    twice = trials[trials.duplicated([*keys, "run"])]
    if not twice.empty:
        raise CapkitError(
            f"{_place(twice.iloc[0])}: an earlier row has the same task, route and run. Remove one, or renumber it."
        )
    in_file = trials.groupby(["file", "route"], sort=False)["run"].rank(method="dense").astype(int)
    in_task = trials.groupby(keys, sort=False)["run"].rank(method="dense").astype(int)
    # Labels that no task has all of, such as an id for each call, are not passes over the suite.
    trials["run"] = in_file if in_file.max() == in_task.max() else in_task
    last = trials.groupby(keys, sort=False)["run"].max()
    earlier = last.groupby(["route", "task"], sort=False).cumsum() - last
    return trials["run"] + trials.join(earlier.rename("earlier"), on=keys)["earlier"]
