"""Read scores that were made elsewhere, from one file or several, into one table of trials."""

import glob
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from capkit.calls import DEFAULT_WORKLOAD
from capkit.config.sections import Eval
from capkit.errors import CapkitError
from capkit.evals import harnesses
from capkit.evals.trials import label, one_spelling, read_score
from capkit.files import StrPath, file_sha256, json_rows, open_bytes, parse_time
from capkit.logs.folders import skipped_lines
from capkit.notebook import tell
from capkit.tables import match_columns, read_table
from capkit.text import folded

Files = StrPath | Sequence[StrPath] | Mapping[str, StrPath | Sequence[StrPath]]

_IN_A_FOLDER = re.compile(r"\.(eval|json|jsonl|ndjson|csv|tsv)(\.\d+)?(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)
_NOT_RESULTS = re.compile(r"(results_\d{4}-.*|logs|listing|eval-set)\.json")  # what the tools keep beside their logs

# More than these means that a column of ids was taken for the route or the workload.
MAX_ROUTES = 100
MAX_WORKLOADS = 1000

# The columns of plain results, as CSV or JSON Lines, each with its other names.
_REQUIRED = {
    "task_id": ("task", "test_id", "sample_id", "question_id", "case_id", "id"),
    "passed": ("pass", "pass_fail", "success", "correct", "is_correct", "result", "outcome", "score", "status"),
}
_OPTIONAL = {
    "route": ("system", "provider", "model"),
    "run": ("repeat", "epoch", "trial", "attempt", "run_id"),
    "workload": (),
    "error": ("error_message", "exception"),
    "status": (),
}
_NO_ERROR = ("", "0", "0.0", "false", "no", "none", "null", "nan", "na", "n/a", "-", "ok")
_CALL_FAILED = r"(?i)^[45]\d\d$|^(?!no[\W_]|assert).*(?:error|exception)|time.*out|rate.?limit|skipped"


class Source(Struct, frozen=True):
    """A file of results. `made_s` is the time that it states, or else (`dated` False) when it was last saved."""

    name: str
    tool: str
    sha256: str
    made_s: float
    dated: bool


def read_results(files: Files, settings: Eval | None = None) -> tuple[pd.DataFrame, list[Source]]:
    """The trials in `files`: paths, patterns or folders, separated by commas, each with an optional `route=`."""
    tables, sources = [], []
    for route, path in _named_paths(files):
        table, tool, stated = _read_file(path, settings or Eval())
        if table.empty:
            raise CapkitError(f"{path} holds no results. Put one row in it for each task, route and run.")
        if route and table["route"].str.casefold().nunique() > 1:
            raise CapkitError(f"{path} holds several routes of its own. Leave out `{route}=` before it.")
        if route or table["route"].isna().all():
            table["route"] = route or path.stem
        tables.append(table.assign(file=str(path)))
        sources.append(_source(path, tool, stated))
    return _combine(tables), sources


def _named_paths(files: Files) -> list[tuple[str | None, Path]]:
    """Each file with the route that the user gave it, if any."""
    items: list[tuple[str | None, str]] = []
    if isinstance(files, Mapping):
        items = [(str(route), str(path)) for route, paths in files.items() for path in _listed(paths)]
    else:
        route = None
        for item in map(str, _listed(files)):
            if "=" in item and not os.path.exists(item):
                route, _, item = (part.strip() for part in item.partition("="))
            items.append((route, item))  # a name holds until the next one
    named = [(route, path) for route, item in items for path in _matches(os.path.expanduser(item))]
    if not named:
        raise CapkitError("`results` names no file. Write it as results.csv, or as direct=a.eval,gateway=b.eval.")
    seen = set()
    for _, path in named:
        if path.resolve() in seen:
            raise CapkitError(f"{path} is named twice in `results`. Give each file to one route, once.")
        seen.add(path.resolve())
    return named


def _listed(paths: Any) -> Sequence[Any]:
    if isinstance(paths, list | tuple):
        return paths
    text = str(paths)
    return [text] if os.path.exists(text) else [part.strip() for part in text.split(",") if part.strip()]


def _matches(item: str) -> list[Path]:
    """The files that a path, a folder or a pattern stands for."""
    if os.path.isfile(item):
        return [Path(item)]
    is_folder = os.path.isdir(item)
    matched = sorted(map(Path, glob.glob(os.path.join(glob.escape(item), "**") if is_folder else item, recursive=True)))
    matched = [path for path in matched if path.is_file() and not _NOT_RESULTS.fullmatch(path.name)]
    if others := {
        str(path): "not named as results are" for path in matched if is_folder and not _IN_A_FOLDER.search(path.name)
    }:
        tell("\n".join(skipped_lines(others)))
        matched = [path for path in matched if str(path) not in others]
    if not item or not matched:
        raise CapkitError(f"{item}: no such file of results. Paths are relative to the folder that you run from.")
    return matched


def _read_file(path: Path, settings: Eval) -> tuple[pd.DataFrame, str, Any]:
    """A file's trials, the tool that wrote it (told by its content), and the time that it states."""
    with open_bytes(path) as file:
        head = file.read(4096).removeprefix(BOM_UTF8).lstrip()
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    archive = head.startswith(b"PK\x03\x04")
    if archive or harnesses.is_inspect_json(head):
        table, created = harnesses.read_inspect(path, settings, archive)
        return table, "Inspect", created
    if not re.match(rb"\{|\[\s*[{\]]", head) and not {".json", ".jsonl"} & suffixes:
        return _plain_trials(read_table(path, _REQUIRED, _OPTIONAL), path), "CSV", None
    one_document = head.startswith(b"{") and (".jsonl" not in suffixes or head.startswith((b"{\n", b"{\r")))
    if one_document and (export := harnesses.read_promptfoo(path)):
        return export[0], "promptfoo", export[1]
    rest = json_rows(path)
    first = next(rest, None)
    if first is None:
        return pd.DataFrame(), "JSON Lines", None
    rows = chain([first], rest)
    if harnesses.is_lm_eval_row(first[1]):
        table, written_s = harnesses.read_lm_eval(rows, path, settings)
        return table, "lm-evaluation-harness", written_s
    if harnesses.is_promptfoo_row(first[1]):
        return harnesses.read_promptfoo_rows(rows, path), "promptfoo", None
    return _read_plain_rows(rows, path), "JSON Lines", None


def _source(path: Path, tool: str, stated: Any) -> Source:
    made_s, dated = path.stat().st_mtime, False
    with suppress(ValueError):
        made_s, dated = parse_time(stated), True
    return Source(path.name, tool, file_sha256(path), made_s, dated)


def _read_plain_rows(rows: Iterable[tuple[int, Any]], path: Path) -> pd.DataFrame:
    """The trials in JSON objects, one for each."""
    columns: dict[tuple[str, ...], dict[str, str]] = {}
    records = {}
    for line, row in rows:
        keys = tuple(row) if isinstance(row, dict) else ()
        if keys not in columns:
            columns[keys] = {name: keys[at] for name, at in match_columns(keys, _REQUIRED | _OPTIONAL, path).items()}
        names = columns[keys]
        if "task_id" not in names or not names.keys() & {"passed", "error"}:
            raise CapkitError(
                f"{path}, line {line}: expected an object with `task_id` and `passed`. capkit also reads promptfoo's "
                "JSON, Inspect's logs and lm-evaluation-harness's samples files."
            )
        records[line] = {"passed": None} | {name: _cell(name, row[key]) for name, key in names.items()}
    return _plain_trials(pd.DataFrame(list(records.values()), index=list(records), dtype=object), path)


def _cell(name: str, value: Any) -> str | None:
    """A value as text. A list or an object becomes a word that is neither a score nor the absence of an error."""
    return "nested" if name in ("passed", "error") and value and isinstance(value, list | dict) else label(value)


def _plain_trials(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Check a table of text that is indexed by line, and give it the columns of a trial."""
    table = table.drop(columns=[name for name in _OPTIONAL if name in table and table[name].isna().all()])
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


def _combine(tables: list[pd.DataFrame]) -> pd.DataFrame:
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
