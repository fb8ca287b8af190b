"""promptfoo's `-o results.json` and `-o results.jsonl`."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct, ValidationError, field
from msgspec.json import decode

from capkit.apis.values import as_dict
from capkit.errors import CapkitError
from capkit.evals.results.values import checked, digest, label
from capkit.evals.trials import Status, Trial, trial_table
from capkit.files import MAX_DOCUMENT_BYTES, open_bytes

_CALL_FAILED = 2  # of `failureReason`; 1 is a failed assertion


# Rows hold no cycles, so the garbage collector need not walk a large export again and again.
class _Part(Struct, rename="camel", gc=False):
    """What is read of a row's prompt, test case, response or grading; all else is skipped unparsed."""

    label: Any = None
    display: Any = None
    description: Any = None
    cached: Any = None
    reason: Any = None
    metadata: Any = None
    component_results: "list[_Part | None] | None" = None


class _Provider(Struct, gc=False):
    id: str
    label: str | None = None


class _Row(Struct, rename="camel", gc=False):
    success: bool
    provider: _Provider
    prompt: _Part = field(default_factory=_Part)
    prompt_id: str | None = None
    prompt_idx: int | None = None
    test_idx: int = 0
    test_case: _Part = field(default_factory=_Part)
    vars: dict[str, Any] = {}
    response: _Part | None = None
    grading_result: _Part | None = None
    failure_reason: int | None = None
    error: Any = None


class _Export(Struct):
    results: "_Export | list[_Row] | None" = None  # old exports have the rows and the time at the top
    timestamp: Any = None


def is_row(value: Any) -> bool:
    """Whether this is one of promptfoo's result rows."""
    return isinstance(value, dict) and "success" in value and isinstance(value.get("provider"), dict)


def read_export(path: Path) -> tuple[pd.DataFrame, Any] | None:
    """The trials in a whole export and the time of the eval; None if the file is something else."""
    with open_bytes(path) as file:
        data = file.read(MAX_DOCUMENT_BYTES).removeprefix(BOM_UTF8)
    try:
        export = decode(data, type=_Export)
    except ValidationError as error:
        raise CapkitError(f"{path}: not as promptfoo writes it ({error}). Export the results again.") from None
    except (ValueError, RecursionError):
        return None
    export = export.results if isinstance(export.results, _Export) else export
    return (_trials(export.results, path), export.timestamp) if isinstance(export.results, list) else None


def read_rows(values: Iterable[tuple[int, Any]], path: Path) -> pd.DataFrame:
    """The trials in a file with one of promptfoo's rows on each line."""
    return _trials([checked(value, _Row, f"{path}, line {line}", "promptfoo") for line, value in values], path)


def _trials(rows: list[_Row], path: Path) -> pd.DataFrame:
    """A task is one prompt with one test's variables, since no id is stable."""
    trials = []
    runs: Counter[tuple[str, str]] = Counter()
    columns: dict[tuple[str, str], int | None] = {}
    for at, row in sorted(enumerate(rows, 1), key=lambda item: item[1].test_idx):
        route = _route(row.provider)
        prompt = row.prompt_id or digest(row.prompt.label, row.prompt.display)
        if columns.setdefault((route, prompt), row.prompt_idx) != row.prompt_idx:
            raise CapkitError(
                f"{path}: two providers, or two prompts, have the same name, so their results cannot be told apart. "
                "Give each a `label` in promptfoo's config, such as direct and gateway."
            )
        # promptfoo adds variables of its own that differ between repeats.
        variables = {
            name: value for name, value in row.vars.items() if not name.startswith("_") and name != "sessionId"
        }
        task = digest(prompt, variables, row.test_case.description)
        runs[route, task] += 1
        status = _status(row)
        workload = label(as_dict(row.test_case.metadata).get("workload"))
        score = None if status == "error" else float(row.success)
        trials.append(Trial(task, route, runs[route, task], workload, score, status, f"result {at}"))
    return trial_table(trials)


def _route(provider: _Provider) -> str:
    """The provider's label, or else its id. An id may be a URL with a key in it, of which only the host is kept."""
    return provider.label or re.sub(r"://(?:[^/?#]*@)?([^/?#]*).*", r"://\1", provider.id, flags=re.DOTALL)


def _status(row: _Row) -> Status:
    grading = row.grading_result or _Part()
    # `error` also holds the reason for a failed assertion; exports without `failureReason` grade no failed call.
    if row.failure_reason == _CALL_FAILED or (not row.failure_reason and row.error and not row.grading_result):
        return "error"
    parts = [grading, *filter(None, grading.component_results or ())]
    if not row.success and any(as_dict(part.metadata).get("graderError") for part in parts):
        return "error"
    if row.response and row.response.cached:
        return "cached"
    return "ungraded" if grading.reason == "No assertions" else "answered"
