"""Read a task file as people write it, give each task its graders, and grade a run."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict

from capkit.apis.answers import Answer, read_answer
from capkit.apis.compose import is_responses_body, prompt_request
from capkit.apis.edits import with_output_limit
from capkit.apis.requests import is_request, model_of
from capkit.apis.values import as_dict, words
from capkit.config import Config, load_function
from capkit.errors import CapkitError, suggest
from capkit.evals.graders import GRADERS, Grade, grader_name
from capkit.evals.trials import Status, Trial, digest, one_spelling, read_score, trial_table
from capkit.files import json_rows
from capkit.notebook import rerun_advice
from capkit.runs import Run
from capkit.sample import Sample, read_sample
from capkit.tables import read_table

Check = tuple[str, Any]  # a grader's name and what it expects
_NOTHING: Any = ...  # expected, since null is a JSON value that a task may expect

_ID = ("id", "task_id", "custom_id")
_PROMPT = ("prompt", "question", "input")
_GRADER = ("grader", "graders", "grade", "grading", "check", "checks", "assert", "scorer")
_MAYBE_GRADER = ("type", "kind", "match", "name")  # or the user's own note
_ANSWER = ("answer", "target", "ideal", "reference", "gold", "value")
_EXPECTED = ("expected", "expect", "expected_output", "expected_answer", *_ANSWER)
_ROW = words("api workload conversation timestamp headers requests responses")
_NOTES = words("description notes tags category")
_TOOL = words("name tool arguments args")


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
    has_models = bool(config.routes) and all(route.first.model or route.first.call for route in config.routes.values())

    def rows() -> Iterator[tuple[int, Any]]:
        for line, row, checks in _task_rows(path):
            where = f"{path}, line {line}"
            if not is_request(row["request"]):
                raise CapkitError(f"{where}: not a task: it has no `request` or `prompt`. Add one, or remove the row.")
            if not model_of(row["request"]) and not row.get("responses") and not has_models:
                raise CapkitError(f"{where}: the task names no `model`. Add one, to it or to each route.")
            graders.append((line, [_grader(*check, config.eval.graders, where) for check in checks]))
            key.append(digest([(name, None if value is _NOTHING else value) for name, value in checks]))
            yield line, row

    return Tasks(read_sample(path, config.baseline_api, rows()), graders, digest(key, config.eval.graders))


def _task_rows(path: Path) -> Iterator[tuple[int, dict[str, Any], list[Check]]]:
    """Each task's line, its sample row, and the checks that its answer must pass."""
    for line, value in _values(path):
        fields = {key.lower(): item for key, item in as_dict(value).items()}
        try:
            checks = _checks(fields)
        except ValueError as problem:
            raise CapkitError(f"{path}, line {line}: {problem}") from None
        yield line, _row(as_dict(value), fields), checks


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    if not {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}:
        return json_rows(path)
    optional = {"id": _ID, "grader": _GRADER, "workload": (), "model": (), "system": ()}
    table = read_table(path, {"prompt": _PROMPT, "expected": _EXPECTED}, optional).to_dict("index")
    return (
        (int(str(line)), {key: cell for key, cell in row.items() if isinstance(cell, str)})
        for line, row in table.items()
    )


def _first(fields: dict[str, Any], keys: tuple[str, ...], otherwise: Any = None) -> Any:
    return next((fields[key] for key in keys if key in fields), otherwise)


def _row(value: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """The task as a sample row. Nothing that tells the answer may stay in a bare request body."""
    request = _first(fields, ("request", "body"))
    prompt = _first(fields, _PROMPT) if request is None else request
    if isinstance(prompt, str) and (request is not None or not is_responses_body(fields)):
        request = prompt_request(prompt, fields)
        if "max_tokens" in request and "system" not in request:  # a Chat request, whose spelling depends on the model
            request = with_output_limit("chat", request, request.pop("max_tokens"))
    elif request is None:
        own = {*_ID, *_GRADER, *_MAYBE_GRADER, *_EXPECTED, *_ROW, *_NOTES, *_TOOL}
        request = {key: item for key, item in value.items() if key.lower() not in own and not _names_grader(key)}
        fields = {key: item for key, item in fields.items() if key in own}
    return fields | {"id": _first(fields, _ID), "request": request}


def _names_grader(key: Any) -> bool:
    return isinstance(key, str) and grader_name(key) in GRADERS


def _checks(spec: Any, expected: Any = _NOTHING, nested: bool = False) -> list[Check]:
    """The checks in a task, or in the name, object or list that it has as its grader. Raises ValueError."""
    if isinstance(spec, list) and spec:
        return [check for item in spec for check in _checks(item, expected, nested=True)]
    if not isinstance(spec, dict):
        return [(str(spec).strip(), expected)]
    # An option that is ignored would silently grade otherwise than the user meant.
    known = {*_GRADER, *_MAYBE_GRADER, *_EXPECTED, *_TOOL, "function"}
    if nested and not all(key in known or _names_grader(key) for key in spec):
        raise ValueError('the grader has an option that capkit lacks. Write {"type": "regex", "value": "(?i)yes"}.')
    expected = _first(spec, _EXPECTED, expected)
    named = [(key, item) for key, item in spec.items() if _names_grader(key)]
    call = {key: spec[key] for key in _TOOL & spec.keys()}
    has_arguments = bool(call.keys() & {"arguments", "args"})
    grader = _first(spec, ("function", *_GRADER, *_MAYBE_GRADER[:-1]) if nested else _GRADER)
    grader = grader or next((spec[key] for key in _MAYBE_GRADER if _names_grader(spec.get(key))), None)
    if expected is _NOTHING and (has_arguments or (call and grader_name(str(grader)) == "tool_call")):
        return [("tool_call", call)]
    if grader:  # what it expects may stand under its own name, as in {"type": "regex", "pattern": ...}
        return _checks(grader, named[0][1] if named and expected is _NOTHING else expected, nested=True)
    if named:
        return named if expected is _NOTHING else named + _checks({"expected": expected})
    if isinstance(expected, dict) and any(map(_names_grader, [*expected, expected.get("type")])):
        return _checks(expected, nested=True)
    return [(str(spec.get("name", "exact")) if nested else "exact", expected)]


def _grader(name: str, expected: Any, declared: dict[str, str], where: str) -> Grade:
    # A task file is data, and may be someone else's: it can name the user's own code, but no library.
    module, colon, _ = name.partition(":")
    local = colon and module.isidentifier() and os.path.isfile(f"{module}.py")
    if name in declared or name in declared.values() or local:
        return partial(_call_own, load_function(declared.get(name, name)), None if expected is _NOTHING else expected)
    if grader_name(name) not in GRADERS:
        raise CapkitError(
            f"{where}: unknown `grader`. {suggest(name, [*GRADERS, *declared])} "
            'Declare your own in the config, under [eval.graders], as name = "module:function".'
        )
    if expected is _NOTHING:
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
    table = trial_table(trials).drop(columns="question")
    return table.assign(workload=one_spelling(table["workload"]))


def _score(grade: Grade, answer: Answer, where: str, run: Run) -> float:
    """What the grader makes of an answer. Its own errors may quote the answer, so only their type is told."""

    def refusal(problem: str) -> CapkitError:
        again = rerun_advice("eval", run.path or Path())
        return CapkitError(
            f"{where}: {problem}. Fix it, then {again}. The answers are kept, and nothing is sent twice."
        )

    try:
        value = grade(answer)
    except Exception as error:
        raise refusal(f"the grader raised {type(error).__name__}") from None
    try:
        score = None if isinstance(value, str) else read_score(float(value))
    except (TypeError, ValueError, OverflowError):
        score = None
    if score is None:
        raise refusal("the grader must return True, False or a number from 0 to 1")
    return score
