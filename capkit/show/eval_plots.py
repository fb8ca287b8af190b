"""The eval's two plots: gaps against the margin, and the runs of each route."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from capkit.evals.evaluation import Evaluation
from capkit.show.plots import COLOURS, GREY, figure, label, title

MAX_WORKLOADS = 15
MAX_ROUTES = 12
MAX_RUNS = 12


def forest(evaluation: Evaluation) -> Figure | None:
    """Each route's gap and interval, over all tasks and in its worst workloads. None if nothing is paired."""
    rows = []
    for index, (route, each) in enumerate(list(evaluation.comparisons.items())[:MAX_ROUTES], 1):
        workloads = sorted(each.workloads.items(), key=lambda item: item[1].mean or 0)[:MAX_WORKLOADS]
        named = [(f"{label(route)}: all", each.gap, True)]
        named += [(label(name), gap, False) for name, gap in workloads if len(workloads) > 1]
        rows += [(*row, COLOURS[index % len(COLOURS)]) for row in named if row[1].mean is not None]
    if not rows:
        return None
    plot, axes = figure(height_in=1.4 + 0.32 * len(rows))
    for place, (_, gap, overall, colour) in enumerate(rows):
        low, mean, high, worst_low = 100 * np.array([gap.low, gap.mean, gap.high, gap.worst_low], dtype=float)
        axes.plot([low, high], [place, place], color=colour, linewidth=3 if overall else 1.5, solid_capstyle="butt")
        axes.plot(mean, place, "D" if overall else "o", color=colour, markersize=8 if overall else 5)
        if worst_low < low - 1e-6:
            axes.plot([worst_low, low], [place, place], ":", color=GREY, label="if missing answers went against it")
    axes.axvline(0, color=GREY, linewidth=0.8)
    if rule := evaluation.rule:
        axes.axvline(-rule.margin_points, color="black", linestyle="--", linewidth=1, label="the rule's margin")
    if entries := dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True)):
        plot.legend(entries.values(), entries, loc="outside lower right", ncols=2, frameon=False, fontsize=9)
    axes.set_yticks(range(len(rows)), [f"{name} ({gap.tasks:,} tasks)" for name, gap, *_ in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel(f"points of pass rate against {label(evaluation.baseline)} (left is worse)")
    axes.set_title(title("Gap and 95% interval", evaluation.scores.simulated), loc="left", fontsize=11)
    return plot


def runs(evaluation: Evaluation) -> Figure:
    """Each run's pass rate and interval, beside those of its route."""
    rates = evaluation.rates.head(MAX_ROUTES)
    plot, axes = figure(height_in=1.3 + 0.75 * len(rates))
    by_route = evaluation.run_rates.sort_values("run").groupby("route")
    for place, rate in enumerate(rates.to_dict("records")):
        colour = COLOURS[place % len(COLOURS)]
        own = by_route.get_group(rate["route"]).head(MAX_RUNS)
        heights = place + np.linspace(0, 0.35, len(own))
        axes.hlines(heights, own["low"], own["high"], color=colour, linewidth=1, alpha=0.5)
        axes.plot(own["pass_rate"], heights, "o", color=colour, markersize=4)
        axes.hlines(place - 0.22, rate["low"], rate["high"], color=colour, linewidth=3)
        axes.plot(rate["pass_rate"], place - 0.22, "D", color=colour, markersize=8)
    axes.set_yticks(range(len(rates)), [label(route) for route in rates["route"]])
    axes.set_ylim(len(rates) - 0.4, -0.6)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("pass rate and 95% interval (diamond: all runs; dots: single runs)")
    axes.set_title(title("Runs of each route", evaluation.scores.simulated), loc="left", fontsize=11)
    return plot
