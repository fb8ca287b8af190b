"""The shareable files of an eval: summary.json, and each task's scores."""

from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from capkit.evals.compare import COUNTED, Gap
from capkit.evals.decision import Stay
from capkit.evals.evaluation import Comparison, Evaluation
from capkit.summary import write_csv, write_summary

TASK_SCORES = "task_scores.csv"


def write_outputs(evaluation: Evaluation) -> Path:
    """Write both files into the run folder, and return the path of summary.json."""
    scores, standing = evaluation.scores, evaluation.standing
    routes: dict[str, dict[str, Any]] = {
        row["route"]: _rate(row) | {"runs": []} for row in evaluation.rates.to_dict("records")
    }
    for row in evaluation.run_rates.sort_values("run").to_dict("records"):
        routes[row["route"]]["runs"].append({"run": row["run"]} | _rate(row))
    for route, comparison in evaluation.comparisons.items():
        routes[route] |= _comparison(comparison)
    workloads = []
    for row in evaluation.workload_rates.to_dict("records"):
        compared = evaluation.comparisons.get(row["route"])
        gap = _gap(compared.workloads[row["workload"]]) if compared else {}
        workloads.append({"route": row["route"], "workload": row["workload"]} | _rate(row) | gap)
    rule = {
        "timing": standing.timing,
        "sha256": standing.sha256,
        "settings": evaluation.rule,
        "in_force": standing.in_force,
    }
    write_csv(task_scores(evaluation), scores.folder / TASK_SCORES)
    return write_summary(
        scores.folder,
        scores.simulated,
        routes,
        evaluation.findings,
        baseline=evaluation.baseline,
        workloads=workloads,
        rule=None if standing.timing == "none" else rule,
    )


def task_scores(evaluation: Evaluation) -> pd.DataFrame:
    """Each task's mean score on the baseline and on each other route, the greatest loss first."""
    columns = ["route", "task", "workload", "where", "baseline", "routed", "gap", "simulated"]
    tables = [
        each.pairs.reset_index().assign(route=route, simulated=evaluation.scores.simulated)[columns]
        for route, each in evaluation.comparisons.items()
    ]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)
    return table.sort_values("gap", kind="stable")


def _rate(row: dict[Any, Any]) -> dict[str, Any]:
    counts = {"errors" if status == "error" else status: row[status] for status in COUNTED}
    interval = None if pd.isna(row["low"]) else [row["low"], row["high"]]
    return {"tasks": row["tasks"], "calls": row["calls"], **counts, "pass_rate": row["pass_rate"], "interval": interval}


def _gap(gap: Gap) -> dict[str, Any]:
    interval = None if gap.low is None else [gap.low, gap.high]
    return {"paired_tasks": gap.tasks, "gap": gap.mean, "gap_interval": interval, "worst_case_low": gap.worst_low}


def _comparison(comparison: Comparison) -> dict[str, Any]:
    decision = comparison.decision
    return _gap(comparison.gap) | {
        "gap_interval_among_routes": _gap(comparison.gap_among_routes)["gap_interval"],
        "holds_among_routes": comparison.holds_among_routes,
        "consistency": comparison.consistency,
        "decision": decision and decision.verdict,
        "migrate_workloads": decision and decision.workloads,
        "migrate_monthly_gap_usd": decision and decision.monthly_gap_usd,
        "exceptions": decision and [_exception(stay) for stay in decision.exceptions],
        "tasks_to_settle": decision and decision.tasks_to_settle,
        "decision_under_first_rule": comparison.first_decision and comparison.first_decision.verdict,
    }


def _exception(stay: Stay) -> dict[str, Any]:
    return msgspec.structs.asdict(stay) | _gap(stay.gap or Gap(0))
