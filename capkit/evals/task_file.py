"""Read a task file as people write it, into plain sample rows and what each should be checked for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capkit.apis.compose import is_responses_body, prompt_request
from capkit.apis.values import as_dict, words
from capkit.errors import CapkitError
from capkit.evals.graders import GRADERS, grader_name
from capkit.files import json_rows
from capkit.tables import read_table

Check = tuple[str, Any]  # a grader's name and what it expects
NOTHING: Any = ...  # expected, since null is a JSON value that a task may expect

_ID = ("id", "task_id", "custom_id")
_PROMPT = ("prompt", "question", "input")
_GRADER = ("grader", "graders", "grade", "grading", "check", "checks", "assert", "scorer")
_MAYBE_GRADER = ("type", "kind", "match", "name")  # or the user's own note
_ANSWER = ("answer", "target", "ideal", "reference", "gold", "value")
_EXPECTED = ("expected", "expect", "expected_output", "expected_answer", *_ANSWER)
_ROW = words("api workload conversation timestamp headers requests responses")
_NOTES = words("description notes tags category")
_TOOL = words("name tool arguments args")


def task_rows(path: Path) -> Iterator[tuple[int, dict[str, Any], list[Check]]]:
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
    elif request is None:
        own = {*_ID, *_GRADER, *_MAYBE_GRADER, *_EXPECTED, *_ROW, *_NOTES, *_TOOL}
        request = {key: item for key, item in value.items() if key.lower() not in own and not _names_grader(key)}
        fields = {key: item for key, item in fields.items() if key in own}
    return fields | {"id": _first(fields, _ID), "request": request}


def _names_grader(key: Any) -> bool:
    return isinstance(key, str) and grader_name(key) in GRADERS


def _checks(spec: Any, expected: Any = NOTHING, nested: bool = False) -> list[Check]:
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
    if expected is NOTHING and (has_arguments or (call and grader_name(str(grader)) == "tool_call")):
        return [("tool_call", call)]
    if grader:  # what it expects may stand under its own name, as in {"type": "regex", "pattern": ...}
        return _checks(grader, named[0][1] if named and expected is NOTHING else expected, nested=True)
    if named:
        return named if expected is NOTHING else named + _checks({"expected": expected})
    if isinstance(expected, dict) and any(map(_names_grader, [*expected, expected.get("type")])):
        return _checks(expected, nested=True)
    return [(str(spec.get("name", "exact")) if nested else "exact", expected)]
