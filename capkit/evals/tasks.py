"""Give each task its graders, and grade a run."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict

from capkit.apis.answers import Answer, read_answer
from capkit.apis.requests import is_request, model_of
from capkit.config import Config, load_function
from capkit.errors import CapkitError, suggest
from capkit.evals.graders import GRADERS, Grade, grader_name
from capkit.evals.results.combine import one_spelling
from capkit.evals.results.values import digest, read_score
from capkit.evals.task_file import NOTHING, task_rows
from capkit.evals.trials import Status, Trial, trial_table
from capkit.runs import Run
from capkit.sample import Sample, read_sample


class Tasks(Struct, frozen=True):
    """A sample whose rows each have a grader."""

    sample: Sample
    graders: list[tuple[int, list[Grade]]]  # each row's line and graders, of which the lowest score counts
    answer_key: str  # a digest of the graders' names and of what they expect


class _Reply(str):
    """An answer for a user's grader: its text, which also has the attributes of `Answer`."""


def read_tasks(path: Path, config: Config) -> Tasks:
    """Read and check every task, so that no grader turns out to be unusable after the money is spent."""
    graders, key = [], []
    has_models = bool(config.routes) and all(route.model or route.call for route in config.routes.values())

    def rows() -> Iterator[tuple[int, Any]]:
        for line, row, checks in task_rows(path):
            where = f"{path}, line {line}"
            if not is_request(row["request"]):
                raise CapkitError(f"{where}: not a task: it has no `request` or `prompt`. Add one, or remove the row.")
            if not model_of(row["request"]) and not row.get("responses") and not has_models:
                raise CapkitError(f"{where}: the task names no `model`. Add one, to it or to each route.")
            graders.append((line, [_grader(*check, config.eval.graders, where) for check in checks]))
            key.append(digest([(name, None if value is NOTHING else value) for name, value in checks]))
            yield line, row

    return Tasks(read_sample(path, config.baseline_api, rows()), graders, digest(key, config.eval.graders))


def _grader(name: str, expected: Any, declared: dict[str, str], where: str) -> Grade:
    # A task file is data, and may be someone else's: it can name the user's own code, but no library.
    module, colon, _ = name.partition(":")
    local = colon and module.isidentifier() and os.path.isfile(f"{module}.py")
    if name in declared or name in declared.values() or local:
        return partial(_call_own, load_function(declared.get(name, name)), None if expected is NOTHING else expected)
    if grader_name(name) not in GRADERS:
        raise CapkitError(
            f"{where}: unknown `grader`. {suggest(name, [*GRADERS, *declared])} "
            'Declare your own in the config, under [eval.graders], as name = "module:function".'
        )
    if expected is NOTHING:
        raise CapkitError(f"{where}: the task has no `expected`. Add the answer that passes.")
    try:
        return GRADERS[grader_name(name)](expected)
    except ValueError as needed:
        raise CapkitError(f"{where}: for the grader `{name}`, `expected` must be {needed}.") from None


def _call_own(function: Callable[..., Any], expected: Any, answer: Answer) -> Any:
    reply = _Reply(answer.text)
    vars(reply).update(asdict(answer))
    return function(reply, expected)


def grade_run(run: Run, tasks: Tasks, cached_routes: set[str]) -> pd.DataFrame:
    """A trial for every call that was planned. Later runs of a route with a response cache count as `cached`."""
    calls = {call.key: call for call in run.calls}
    trials = []
    for row, (line, grades) in zip(tasks.sample.rows, tasks.graders, strict=True):
        for route in run.routes:
            for repeat in range(run.plan.settings.get("runs", 1)):
                call = calls.get((row.id, route, repeat))
                score = None
                status: Status = "error" if call else "missing"
                if call and not call.error:
                    where = f"{tasks.sample.name}, line {line}"
                    answer = read_answer(call.body or {})
                    score = min(_score(grade, answer, where, run) for grade in grades)
                    status = "cached" if repeat and route in cached_routes else "answered"
                trials.append(Trial(row.id, route, repeat + 1, row.workload, score, status, f"line {line}"))
    table = trial_table(trials)
    return table.assign(workload=one_spelling(table["workload"]))


def _score(grade: Grade, answer: Answer, where: str, run: Run) -> float:
    """What the grader makes of an answer. Its own errors may quote the answer, so only their type is told."""
    remedy = f"Mend it and run again with run_dir {run.path}: the answers are kept, and nothing is sent twice."
    try:
        value = grade(answer)
    except Exception as error:
        raise CapkitError(f"{where}: the grader raised {type(error).__name__}. {remedy}") from None
    try:
        score = None if isinstance(value, str) else read_score(float(value))
    except (TypeError, ValueError, OverflowError):
        score = None
    if score is None:
        raise CapkitError(f"{where}: the grader must return True, False or a number from 0 to 1. {remedy}")
    return score
