"""Cost against traffic density."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from capkit.cost import audit, working
from capkit.cost.study import Study
from capkit.plots.style import COLOURS, GREY, figure, label, title

MAX_ROUTES = 7


def density(study: Study) -> Figure | None:
    """Each route's cost as traffic goes from sparse to dense. None if no route has a known cost."""
    curves = working.density_curves(study)
    return _plot(curves, "calls a day, arriving at random", study.model.demand.calls_per_day, study.run.simulated)


def log_density(found: audit.Audit) -> Figure | None:
    """The logged calls' cost, delivered as asked, had they come closer together or further apart."""
    return _plot(audit.density_curves(found), "density of the traffic, as a multiple of the log's", 1, found.simulated)


def _plot(curves: pd.DataFrame, across: str, today: float | None, simulated: bool) -> Figure | None:
    curves = curves.dropna()
    if curves.empty:
        return None
    plot, axes = figure(height_in=3.8)
    for place, route in enumerate(curves["route"].unique()[:MAX_ROUTES]):
        for refresh, style in ((True, "-"), (False, "--")):
            curve = curves[(curves["route"] == route) & (curves["refresh"] == refresh)]
            name = label(route) if refresh else None
            # Later lines are thinner, so that routes which cost the same do not hide one another.
            width = max(1.0, 2.6 - 0.8 * place)
            axes.plot(
                curve.iloc[:, 2], curve["usd_per_1000_calls"], style, color=COLOURS[place], label=name, linewidth=width
            )
    axes.plot([], [], "--", color=GREY, label="if a read did not restart the lifetime")
    if today:
        axes.axvline(today, color=GREY, linewidth=1, linestyle=":", label="your traffic")
    axes.set(
        xscale="log",
        xlabel=across,
        ylabel="USD per 1,000 calls",
        ylim=(0, 1.08 * curves["usd_per_1000_calls"].max() or 1),
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}"))
    axes.set_title(title("Cost against traffic density", simulated), loc="left", fontsize=11)
    plot.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return plot
