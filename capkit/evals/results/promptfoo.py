"""promptfoo's `-o results.json` and `-o results.jsonl`."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct

from capkit.apis.values import as_dict, dicts
from capkit.errors import CapkitError
from capkit.evals.results.values import checked, digest, label
from capkit.evals.trials import Status, Trial, trial_table

_CALL_FAILED = 2  # of `failureReason`; 1 is a failed assertion


class _Provider(Struct):
    id: str
    label: str | None = None


class _Row(Struct, rename="camel"):
    success: bool
    provider: _Provider
    prompt: dict[str, Any] = {}
    prompt_id: str | None = None
    prompt_idx: int | None = None
    test_idx: int = 0
    test_case: dict[str, Any] = {}
    vars: dict[str, Any] = {}
    response: dict[str, Any] | None = None
    grading_result: dict[str, Any] | None = None
    failure_reason: int | None = None
    error: Any = None


def is_row(value: Any) -> bool:
    """Whether this is one of promptfoo's result rows."""
    return isinstance(value, dict) and "success" in value and isinstance(value.get("provider"), dict)


def unwrap(document: Any) -> tuple[list[Any], Any]:
    """The rows of a whole export, if it is one, and the time of the eval. Old exports keep both at the top."""
    holder = as_dict(as_dict(document).get("results")) or as_dict(document)
    rows = holder.get("results")
    return (rows if isinstance(rows, list) else []), holder.get("timestamp")


def read_rows(values: Iterable[Any], path: Path) -> pd.DataFrame:
    """The trials in promptfoo's rows. A task is one prompt with one test's variables, since no id is stable."""
    rows = [(at, checked(value, _Row, f"{path}, result {at}", "promptfoo")) for at, value in enumerate(values, 1)]
    trials = []
    runs: Counter[tuple[str, str]] = Counter()
    columns: dict[tuple[str, str], int | None] = {}
    for at, row in sorted(rows, key=lambda item: item[1].test_idx):
        route = _route(row.provider)
        prompt = row.prompt_id or digest(row.prompt.get("label"), row.prompt.get("display"))
        if columns.setdefault((route, prompt), row.prompt_idx) != row.prompt_idx:
            raise CapkitError(
                f"{path}: two providers, or two prompts, have the same name, so their results cannot be told apart. "
                "Give each a `label` in promptfoo's config, such as direct and gateway."
            )
        # promptfoo adds variables of its own that differ between repeats.
        variables = {
            name: value for name, value in row.vars.items() if not name.startswith("_") and name != "sessionId"
        }
        task = digest(prompt, variables, row.test_case.get("description"))
        runs[route, task] += 1
        status = _status(row)
        workload = label(as_dict(row.test_case.get("metadata")).get("workload"))
        score = None if status == "error" else float(row.success)
        trials.append(Trial(task, route, runs[route, task], workload, score, status, f"result {at}"))
    return trial_table(trials)


def _route(provider: _Provider) -> str:
    """The provider's label, or else its id. An id may be a URL with a key in it, of which only the host is kept."""
    return provider.label or re.sub(r"://(?:[^/?#]*@)?([^/?#]*).*", r"://\1", provider.id, flags=re.DOTALL)


def _status(row: _Row) -> Status:
    grading = row.grading_result or {}
    # `error` also holds the reason for a failed assertion; exports without `failureReason` grade no failed call.
    if row.failure_reason == _CALL_FAILED or (not row.failure_reason and row.error and not grading):
        return "error"
    parts = [grading, *dicts(grading.get("componentResults"))]
    if not row.success and any(as_dict(part.get("metadata")).get("graderError") for part in parts):
        return "error"
    if as_dict(row.response).get("cached"):
        return "cached"
    return "ungraded" if grading.get("reason") == "No assertions" else "answered"
