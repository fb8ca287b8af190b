"""Read a task set, send it down each route, and grade what comes back."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct

from capkit.apis.answers import Answer, read_answer
from capkit.config import Config, load_function
from capkit.errors import CapkitError, suggest
from capkit.evals.graders import GRADERS, Grade
from capkit.evals.results.values import digest, read_score
from capkit.evals.trials import Status, Trial, trial_table
from capkit.files import json_rows
from capkit.runs import Run
from capkit.sample import Sample, read_sample


class Tasks(Struct, frozen=True):
    """A sample whose rows each have a grader."""

    sample: Sample
    graders: list[tuple[int, Grade]]  # each row's line and grader
    answer_key: str  # a digest of the graders' names and of what they expect


def read_tasks(path: Path, config: Config) -> Tasks:
    """Read and check every task, so that no grader turns out to be unusable after the money is spent."""
    own = {name: load_function(function) for name, function in config.eval.graders.items()}
    graders, key = [], []
    for line, value in json_rows(path):
        fields = {name.lower(): item for name, item in value.items()} if isinstance(value, dict) else {}
        name = fields.get("grader") or "exact"
        graders.append((line, _grader(fields, str(name).strip(), own, f"{path}, line {line}")))
        key.append(digest(name, fields.get("expected")))
    if len(graders) < 2:
        raise CapkitError(f"{path}: an eval needs at least two tasks. Put one on each line.")
    baseline_api = next((route.api for route in config.routes.values()), None)
    return Tasks(read_sample(path, baseline_api), graders, digest(key, config.eval.graders))


def _grader(fields: dict[str, Any], name: str, own: dict[str, Callable[..., Any]], where: str) -> Grade:
    # In a bare request body, the expected answer would be sent along with the question.
    if "request" not in fields:
        raise CapkitError(
            f'{where}: not a task. Write it as {{"request": {{...}}, "grader": "exact", "expected": "42"}}.'
        )
    expected = fields.get("expected")
    if name in own:
        return lambda answer: own[name](answer, expected)
    if name.lower() not in GRADERS:
        raise CapkitError(
            f"{where}: unknown `grader`. {suggest(name, [*GRADERS, *own])} "
            'Declare your own in the config, under [eval.graders], as name = "module:function".'
        )
    if "expected" not in fields:
        raise CapkitError(f"{where}: the task has no `expected`. Add the answer that passes.")
    try:
        return GRADERS[name.lower()](expected)
    except ValueError as needed:
        raise CapkitError(f"{where}: for the grader `{name}`, `expected` must be {needed}.") from None


def grade_run(run: Run, tasks: Tasks, cached_routes: set[str]) -> pd.DataFrame:
    """A trial for every call that was planned. Later runs of a route with a response cache count as `cached`."""
    calls = {call.key: call for call in run.calls}
    trials = []
    for row, (line, grade) in zip(tasks.sample.rows, tasks.graders, strict=True):
        for route in run.routes:
            for repeat in range(run.plan.settings.get("runs", 1)):
                call = calls.get((row.id, route, repeat))
                score = None
                status: Status = "error" if call else "missing"
                if call and not call.error:
                    where = f"{tasks.sample.name}, line {line}"
                    score = _score(grade, read_answer(call.body or {}), where, run)
                    status = "cached" if repeat and route in cached_routes else "answered"
                trials.append(Trial(row.id, route, repeat + 1, row.workload, score, status, f"line {line}"))
    return trial_table(trials)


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
