"""Results in plain form: CSV or JSON Lines with `task_id`, `route`, `run`, `passed` and `workload`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from capkit.errors import CapkitError
from capkit.evals.results.values import label, read_score
from capkit.tables import match_columns, read_table
from capkit.text import folded

REQUIRED = {
    "task_id": ("task", "test_id", "sample_id", "question_id", "case_id", "id"),
    "passed": ("pass", "pass_fail", "success", "correct", "is_correct", "result", "outcome", "score", "status"),
}
OPTIONAL = {
    "route": ("system", "provider", "model"),
    "run": ("repeat", "epoch", "trial", "attempt", "run_id"),
    "workload": (),
    "error": ("error_message", "exception"),
    "status": (),
}
_NO_ERROR = ("", "0", "0.0", "false", "no", "none", "null", "nan", "na", "n/a", "-", "ok")
_CALL_FAILED = r"(?i)^[45]\d\d$|^(?!no[\W_]|assert).*(?:error|exception)|time.*out|rate.?limit|skipped"


def read_csv(path: Path) -> pd.DataFrame:
    """The trials in a CSV file."""
    return _trials(read_table(path, REQUIRED, OPTIONAL), path)


def read_rows(rows: Iterable[tuple[int, Any]], path: Path) -> pd.DataFrame:
    """The trials in JSON objects, one for each."""
    columns: dict[tuple[str, ...], dict[str, str]] = {}
    records = {}
    for line, row in rows:
        keys = tuple(row) if isinstance(row, dict) else ()
        if keys not in columns:
            columns[keys] = {name: keys[at] for name, at in match_columns(keys, REQUIRED | OPTIONAL, path).items()}
        names = columns[keys]
        if "task_id" not in names or not names.keys() & {"passed", "error"}:
            raise CapkitError(
                f"{path}, line {line}: expected an object with `task_id` and `passed`. capkit also reads promptfoo's "
                "JSON, Inspect's logs and lm-evaluation-harness's samples files."
            )
        records[line] = {"passed": None} | {name: _cell(name, row[key]) for name, key in names.items()}
    return _trials(pd.DataFrame(list(records.values()), index=list(records), dtype=object), path)


def _cell(name: str, value: Any) -> str | None:
    """A value as text. A list or an object becomes a word that is neither a score nor the absence of an error."""
    return "nested" if name in ("passed", "error") and value and isinstance(value, list | dict) else label(value)


def _trials(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Check a table of text that is indexed by line, and give it the columns of a trial."""
    table = table.drop(columns=[name for name in OPTIONAL if name in table and table[name].isna().all()])
    for name in ("task_id", "route", "run"):
        if name in table and table[name].isna().any():
            raise CapkitError(
                f"{path}, line {table[name].isna().idxmax()}: `{name}` is empty. Fill it or remove the row."
            )
    score = _scores(table["passed"], path)
    # Harnesses often write `passed = 0` beside the error or status of a call that never got an answer.
    if "error" in table:
        score = score.mask(~table["error"].fillna("").str.casefold().isin(_NO_ERROR) & (score == 0))
    if "status" in table:
        score = score.mask(table["status"].fillna("").str.contains(_CALL_FAILED) & (score == 0))
    return pd.DataFrame(
        {
            "task": table["task_id"],
            "route": table.get("route"),
            "run": _run_numbers(table["run"]) if "run" in table else 0,
            "workload": table.get("workload"),
            "score": score,
            "status": np.where(score.isna(), "error", "answered"),
            "where": [f"line {line}" for line in table.index],
            "question": None,
        }
    )


def _scores(passed: pd.Series, path: Path) -> pd.Series:
    """Each cell's score, read once for each distinct spelling."""
    scores = {}
    for line, text in passed.dropna().drop_duplicates().items():
        try:
            scores[text] = read_score(text)
        except ValueError:
            raise CapkitError(
                f"{path}, line {line}: `passed` is not a score. Write true or false, pass or fail, or a number "
                "from 0 to 1; for a failed call, `error` or nothing."
            ) from None
    return passed.map(scores).astype(float)


def _run_numbers(runs: pd.Series) -> pd.Series:
    """Run labels as 1, 2, 3..., in natural order: "run 2" comes before "run 10"."""
    keys = {text: re.sub(r"\d+", lambda digits: digits[0].zfill(20), folded(text)) for text in runs.unique()}
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values())), 1)}
    return runs.map({text: numbers[key] for text, key in keys.items()})
