"""The eval notebook's evidence: its plots, and its sentences on gaps, flips, missing answers and provenance."""

from math import isnan

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from capkit.evals.compare import workload_level
from capkit.evals.evaluation import Comparison, Evaluation
from capkit.intervals import ROUNDING
from capkit.show import page
from capkit.show.decision import gap_text, moment, points
from capkit.show.plots import COLOURS, GREY, figure, label, title
from capkit.text import counted

# For `show.table`: scores in per cent, and gaps in points.
FORMATS: dict[str, page.Format] = {
    **dict.fromkeys(("low", "high", "baseline", "routed"), ".1%"),
    **dict.fromkeys(("gap", "gap_low", "gap_high", "worst_low", "worst_gap"), points),
    "single_run_band": lambda band: f"±{100 * band:.1f} points",
}
_MOST_FILES, _MOST_WORKLOADS, _MOST_ROUTES, _MOST_RUNS = 20, 15, 12, 12
_SMALLEST_P_SHOWN = 0.0001


def runs_plot(rates: pd.DataFrame, single_runs: pd.DataFrame, simulated: bool = False) -> Figure:
    """Each run's pass rate and interval, beside those of its route."""
    rates = rates.head(_MOST_ROUTES)
    plot, axes = figure(height_in=1.3 + 0.75 * len(rates))
    by_route = single_runs.sort_index().groupby("route")
    for place, (route, rate) in enumerate(rates.iterrows()):
        colour = COLOURS[place % len(COLOURS)]
        own = by_route.get_group(route).head(_MOST_RUNS)
        heights = place + np.linspace(0, 0.35, len(own))
        axes.hlines(heights, own["low"], own["high"], color=colour, linewidth=1, alpha=0.5)
        axes.plot(own["pass_rate"], heights, "o", color=colour, markersize=4)
        axes.hlines(place - 0.22, rate["low"], rate["high"], color=colour, linewidth=3)
        axes.plot(rate["pass_rate"], place - 0.22, "D", color=colour, markersize=8)
    axes.set_yticks(range(len(rates)), [label(route) for route in rates.index])
    axes.set_ylim(len(rates) - 0.4, -0.6)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("pass rate and 95% interval (diamond: all runs; dots: single runs)")
    axes.set_title(title("Runs of each route", simulated), loc="left", fontsize=11)
    return plot


def gaps_plot(evaluation: Evaluation) -> Figure | None:
    """Each route's gap and interval, over all tasks and in its worst workloads. None if nothing is paired."""
    rows = []
    for index, (route, each) in enumerate(list(evaluation.comparisons.items())[:_MOST_ROUTES], 1):
        workloads = sorted(each.workloads.items(), key=lambda item: np.nan_to_num(item[1].mean))[:_MOST_WORKLOADS]
        named = [(f"{label(route)}: all", each.gap, True)]
        named += [(label(name), gap, False) for name, gap in workloads if len(workloads) > 1]
        rows += [(*row, COLOURS[index % len(COLOURS)]) for row in named if not isnan(row[1].mean)]
    if not rows:
        return None
    plot, axes = figure(height_in=1.4 + 0.32 * len(rows))
    for place, (_, gap, overall, colour) in enumerate(rows):
        low, mean, high, worst_low = 100 * np.array([gap.low, gap.mean, gap.high, gap.worst_low])
        axes.plot([low, high], [place, place], color=colour, linewidth=3 if overall else 1.5, solid_capstyle="butt")
        axes.plot(mean, place, "D" if overall else "o", color=colour, markersize=8 if overall else 5)
        if gap.worst_low < gap.low - ROUNDING:
            axes.plot([worst_low, low], [place, place], ":", color=GREY, label="if missing answers went against it")
    axes.axvline(0, color=GREY, linewidth=0.8)
    if rule := evaluation.scores.rule:
        axes.axvline(-rule.margin_points, color="black", linestyle="--", linewidth=1, label="the rule's margin")
    if entries := dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True)):
        plot.legend(entries.values(), entries, loc="outside lower right", ncols=2, frameon=False, fontsize=9)
    axes.set_yticks(range(len(rows)), [f"{name} ({gap.tasks:,} tasks)" for name, gap, *_ in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel(f"points of pass rate against {label(evaluation.baseline)} (left is worse)")
    axes.set_title(title("Gap and 95% interval", evaluation.scores.simulated), loc="left", fontsize=11)
    return plot


def gaps(evaluation: Evaluation) -> None:
    """Each route's gap in words, and a table of the workloads if there are several."""
    if not evaluation.comparisons:
        return page.say("There is only one route, so there is no gap.")
    page.say(*(_gap_sentence(route, each, evaluation.baseline) for route, each in evaluation.comparisons.items()))
    workloads = evaluation.workloads.swaplevel().reset_index().sort_values("workload", kind="stable")
    if (count := workloads["workload"].nunique()) == 1:
        return None
    page.table(workloads.drop(columns=["paired_tasks", "worst_low"]), FORMATS, missing="–")
    return page.say(
        f"With {count:,} workloads, one could look bad by chance, so each interval is a "
        f"{100 * workload_level(workloads):.4g}% one. Together they hold 95% of the time."
    )


def _gap_sentence(route: str, each: Comparison, baseline: str) -> str:
    gap, wide = each.gap, each.gap_among_routes
    if isnan(wide.mean):
        return f"{route} and {baseline} have fewer than two answered tasks in common, so the gap is unknown."
    reading = "worse" if wide.high < 0 else "better" if wide.low > 0 else "not shown to differ"
    among = f", or {points(wide.low)} to {points(wide.high)} allowing for the number of routes" if wide != gap else ""
    return f"Over {gap.tasks:,} tasks that both answered, {route} is {reading}: the gap is {gap_text(gap)}{among}."


def flips(evaluation: Evaluation) -> None:
    """How many tasks scored lower and higher on each route, and whether it is less consistent."""
    for route, each in evaluation.comparisons.items():
        test, gap = each.consistency, evaluation.pairs.loc[evaluation.pairs["route"] == route, "gap"]
        consistency = "No task has two fresh runs on both routes, so consistency cannot be tested."
        if test.p_value is not None:
            verdict = "is less consistent" if test.is_worse else "is not shown to be less consistent"
            chance = f"p < {_SMALLEST_P_SHOWN}" if test.p_value < _SMALLEST_P_SHOWN else f"p = {test.p_value:.2g}"
            consistency = (
                f"Tasks whose runs disagree: {len(test.only_routed):,} only on {route}, {len(test.only_baseline):,} "
                f"only on {evaluation.baseline}. So {route} {verdict} ({chance})."
            )
        lower, higher = int((gap < -ROUNDING).sum()), int((gap > ROUNDING).sum())
        page.say(f"On {route}, {counted(lower, 'task')} scored lower and {higher:,} higher. {consistency}")


def missing_answers(evaluation: Evaluation) -> None:
    """Tasks that lack answers or runs, and how far that could move each gap."""
    if (evaluation.trials["status"] == "answered").all() and not evaluation.pairs["unequal_runs"].any():
        return page.say(f"No. All {len(evaluation.trials):,} calls were answered, and every task ran equally often.")
    for route, each in evaluation.comparisons.items():
        gap, pairs = each.gap, evaluation.pairs[evaluation.pairs["route"] == route]
        sentences = [
            f"{len(pairs) - gap.tasks:,} of {len(pairs):,} tasks lack an answer on {route} or on "
            f"{evaluation.baseline}, and {pairs['unequal_runs'].sum():,} ran more often on one than on the other."
        ]
        if gap.worst_low < gap.low - ROUNDING:
            sentences.append(
                f"Had every call without a usable answer gone against {route}, its interval would reach down to "
                f"{points(gap.worst_low)} points instead of {points(gap.low)}. An approval has to survive that."
            )
        page.say(" ".join(sentences))
    return None


def provenance(evaluation: Evaluation) -> None:
    """Where the scores, the rule and the replay come from."""
    scores, replay = evaluation.scores, evaluation.scores.others.plan
    facts = page.run_facts(scores.run) if scores.run else {"Run": scores.folder.name}
    if scores.run:
        facts["Left out"] = "; ".join(f"{count:,} tasks: {why}" for why, count in scores.run.skipped.items())
        facts["Dropped by capkit's translation"] = "; ".join(
            f"`{path}` for {route} ({count:,} tasks)"
            for route, paths in scores.run.not_carried.items()
            for path, count in paths.items()
        )
    for number, source in enumerate(scores.sources[:_MOST_FILES], 1):
        dated = f"{'made' if source.dated else 'last saved'} {moment(source.made_s)}"
        name = f"Results {number} of {len(scores.sources)}" if len(scores.sources) > 1 else "Results"
        facts[name] = f"{source.name} ({source.tool}), {dated}, SHA-256 `{source.sha256}`"
    if scores.rule_status.sha256:
        facts["Rule"] = f"SHA-256 `{scores.rule_status.sha256}`"
    if replay:
        facts["Replay"] = f"begun {replay.created}, of {replay.sample_name}, SHA-256 `{replay.sample_sha256}`"
    if probes := scores.others.manifest:
        sample = f"with the sample {probes.sample_name}" if probes.sample_name else "with no sample"
        kind = "a wire test" if probes.method == "wire" else "live probes"
        facts["Probes"] = f"{kind}, begun {probes.created}, {sample}{', unfinished' * (not probes.complete)}"
    page.provenance(facts)
