"""The eval notebook's evidence: pass rates, gaps, flips, missing answers and provenance."""

import pandas as pd

from capkit.evals.compare import workload_level
from capkit.evals.evaluation import Comparison, Evaluation
from capkit.evals.findings import FLIP_LEVEL
from capkit.evals.outputs import TASK_SCORES, task_scores
from capkit.intervals import single_run_band
from capkit.show import page
from capkit.show.decision import gap_text, moment, points

MAX_FLIPPED = 10
MAX_RUNS = 10
MAX_FILES = 20


def pass_rates(evaluation: Evaluation) -> None:
    """Each route's pass rate and interval, its single runs, and the single-run band."""
    runs = evaluation.run_rates.sort_values("run").dropna(subset="pass_rate").groupby("route")["pass_rate"].agg(list)
    rows = [
        {
            "route": rate["route"],
            "tasks": rate["tasks"],
            "pass rate": rate["pass_rate"],
            "95% interval": _range(rate["low"], rate["high"]),
            "single runs": ", ".join(f"{each:.1%}" for each in runs.get(rate["route"], [])[:MAX_RUNS]) or None,
            "single-run band": single_run_band(rate["pass_rate"], rate["tasks"]) if rate["tasks"] else None,
        }
        for rate in evaluation.rates.to_dict("records")
    ]
    page.table(pd.DataFrame(rows), {"pass rate": ".1%", "single-run band": lambda band: f"±{100 * band:.1f} points"})


def gaps(evaluation: Evaluation) -> None:
    """Each route's gap in words, and a table of the workloads if there are several."""
    if not evaluation.comparisons:
        return page.say("There is only one route, so there is no gap.")
    page.say(*(_gap_sentence(route, each, evaluation.baseline) for route, each in evaluation.comparisons.items()))
    rates = evaluation.workload_rates
    if (count := rates["workload"].nunique()) == 1:
        return None
    rows = []
    for rate in rates.sort_values("workload", kind="stable").to_dict("records"):
        compared = evaluation.comparisons.get(rate["route"])
        rows.append(
            {
                "workload": rate["workload"],
                "route": rate["route"],
                "tasks": rate["tasks"],
                "pass rate": rate["pass_rate"],
                "interval": _range(rate["low"], rate["high"]),
                "gap (interval)": gap_text(compared.workloads[rate["workload"]]) if compared else "",
            }
        )
    page.table(pd.DataFrame(rows), {"pass rate": ".1%"})
    return page.say(
        f"With {count:,} workloads, one could look bad by chance, so each interval is a "
        f"{100 * workload_level(rates):.4g}% one. Together they hold 95% of the time."
    )


def flips(evaluation: Evaluation) -> None:
    """The tasks whose score differs between routes, and whether a route is less consistent."""
    for route, each in evaluation.comparisons.items():
        test, gap = each.consistency, each.pairs["gap"].round(9)
        steadiness = "No task has two fresh runs on both routes, so consistency cannot be tested."
        if test.p_value is not None:
            verdict = "is less consistent" if test.p_value < FLIP_LEVEL else "is not shown to be less consistent"
            chance = "p < 0.0001" if test.p_value < 0.0001 else f"p = {test.p_value:.2g}"
            steadiness = (
                f"Tasks whose runs disagree: {test.only_routed:,} only on {route}, {test.only_baseline:,} only on "
                f"{evaluation.baseline}. So {route} {verdict} ({chance})."
            )
        page.say(f"On {route}, {(gap < 0).sum():,} tasks scored lower and {(gap > 0).sum():,} higher. {steadiness}")
    scores = task_scores(evaluation)
    lower = scores[scores["gap"] < -1e-9].head(MAX_FLIPPED)
    names = {"where": "found at", "baseline": "on the baseline", "routed": "on the route"}
    table = lower[["task", "workload", "where", "route", "baseline", "routed"]].rename(columns=names)
    page.table(table, {"on the baseline": ".0%", "on the route": ".0%"})
    if len(lower):
        page.say(f"These lost the most. `{TASK_SCORES}` in the run folder lists every task.")


def missing_answers(evaluation: Evaluation) -> None:
    """Failed, unsent, cached and ungraded calls, unequal runs, and how far they could move each gap."""
    names = {"error": "failed", "missing": "never made", "cached": "from a cache", "ungraded": "ungraded"}
    counts = evaluation.rates[["route", "calls", *names]].rename(columns=names)
    unequal = {route: int(each.pairs["unequal_runs"].sum()) for route, each in evaluation.comparisons.items()}
    if not counts[list(names.values())].to_numpy().any() and not any(unequal.values()):
        return page.say(f"No. All {counts['calls'].sum():,} calls were answered, and every task ran equally often.")
    page.table(counts)
    for route, each in evaluation.comparisons.items():
        gap, unpaired = each.gap, len(each.pairs) - each.gap.tasks
        sentences = [
            f"{unpaired:,} of {len(each.pairs):,} tasks lack an answer on {route} or on {evaluation.baseline}, "
            f"and {unequal[route]:,} ran more often on one than on the other."
        ]
        if gap.low is not None and gap.worst_low is not None and gap.worst_low < gap.low - 1e-9:
            sentences.append(
                f"Had every call without a usable answer gone against {route}, its interval would reach down to "
                f"{points(gap.worst_low)} points instead of {points(gap.low)}. An approval has to survive that."
            )
        page.say(" ".join(sentences))
    return None


def provenance(evaluation: Evaluation) -> None:
    """Where the scores, the rule and the replay come from."""
    scores, replay = evaluation.scores, evaluation.replay
    facts = page.run_facts(scores.run) if scores.run else {"Run": scores.folder.name}
    if scores.run:
        facts["Left out"] = "; ".join(f"{count:,} tasks: {why}" for why, count in scores.run.skipped.items())
        facts["Dropped by capkit's translation"] = "; ".join(
            f"`{path}` for {route} ({count:,} tasks)"
            for route, paths in scores.run.not_carried.items()
            for path, count in paths.items()
        )
    for number, source in enumerate(scores.sources[:MAX_FILES], 1):
        dated = f"{'made' if source.dated else 'last saved'} {moment(source.made_s)}"
        name = f"Results {number} of {len(scores.sources)}" if len(scores.sources) > 1 else "Results"
        facts[name] = f"{source.name} ({source.tool}), {dated}, SHA-256 `{source.sha256}`"
    if evaluation.standing.sha256:
        facts["Rule"] = f"SHA-256 `{evaluation.standing.sha256}`"
    if replay:
        facts["Replay"] = f"begun {replay.created}, of {replay.sample_name}, SHA-256 `{replay.sample_sha256}`"
    page.provenance(facts)


def _range(low: float, high: float) -> str | None:
    return None if pd.isna(low) else f"{low:.1%} to {high:.1%}"


def _gap_sentence(route: str, each: Comparison, baseline: str) -> str:
    gap, wide = each.gap, each.gap_among_routes
    if wide.low is None or wide.high is None:
        return f"{route} and {baseline} have fewer than two answered tasks in common, so the gap is unknown."
    reading = "worse" if wide.high < 0 else "better" if wide.low > 0 else "not shown to differ"
    among = f", or {points(wide.low)} to {points(wide.high)} allowing for the number of routes" if wide != gap else ""
    return f"Over {gap.tasks:,} tasks that both answered, {route} is {reading}: the gap is {gap_text(gap)}{among}."
