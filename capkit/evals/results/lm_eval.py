"""lm-evaluation-harness's `--log_samples` files."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from capkit.config.sections import Eval
from capkit.errors import CapkitError
from capkit.evals.results.values import choose, digest, label, read_score
from capkit.evals.trials import Trial, trial_table

_FILE_NAME = re.compile(r"samples_(.+)_(\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d)")
_NOT_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}


def is_row(value: Any) -> bool:
    """Whether this is a line of a samples file."""
    return isinstance(value, dict) and "doc_id" in value and "filtered_resps" in value


def read_rows(rows: Iterable[tuple[int, Any]], path: Path, settings: Eval) -> tuple[pd.DataFrame, float | None]:
    """The trials of one run, under one filter and one metric, and the time in the file's name."""
    by_filter: dict[str, list[tuple[int, str | None, str | None, dict[str, Any]]]] = {}
    for line, row in rows:
        if not is_row(row):
            raise CapkitError(f"{path}, line {line}: not as lm-evaluation-harness writes it. Remove that line.")
        metrics = {name: row.get(name) for name in _metric_names(row)}
        kept = (line, label(row["doc_id"]), label(row.get("doc_hash")), metrics)
        by_filter.setdefault(label(row.get("filter")) or "none", []).append(kept)
    chosen = choose(by_filter, settings.filter, "filter", path)
    metric = choose({name for *_, metrics in by_filter[chosen] for name in metrics}, settings.score, "score", path)
    named = _FILE_NAME.match(path.name)
    task = named[1] if named else None
    trials = []
    for line, doc_id, doc_hash, metrics in by_filter[chosen]:
        try:
            score = read_score(metrics.get(metric))
        except ValueError:
            raise CapkitError(
                f"{path}, line {line}: `{metric}` is not a score from 0 to 1. Name another under [eval] with `score`."
            ) from None
        trials.append(
            Trial(
                # A renamed file no longer names its task, and every task numbers its documents from 0.
                task=f"{task}/{doc_id}" if task else f"{doc_id}/{(doc_hash or '')[:8]}",
                route=path.resolve().parent.name,  # the harness names the folder after the model
                run=1,
                workload=task,
                score=score,
                status="error" if score is None else "answered",
                where=f"line {line}",
                question=digest(doc_hash, chosen, metric),
            )
        )
    written_s = None
    with suppress(ValueError, OverflowError, OSError):
        written_s = datetime.strptime(named[2] if named else "", "%Y-%m-%dT%H-%M-%S").timestamp()  # local time
    return trial_table(trials), written_s


def _metric_names(row: dict[str, Any]) -> list[str]:
    """The keys that hold scores; older releases do not list them."""
    if isinstance(row.get("metrics"), list):
        return [name for name in row["metrics"] if isinstance(name, str)]
    return [name for name in row if name not in _NOT_METRICS and not name.endswith("_hash")]
