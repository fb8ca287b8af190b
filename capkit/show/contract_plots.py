"""The cached-input ratio over a contract's runs."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from capkit.contracts import Check
from capkit.contracts.record import Record
from capkit.contracts.threshold import cold_start_ratio
from capkit.show.plots import COLOURS, GREY, figure, title


def plot_ratios(check: Check, runs: list[Record]) -> Figure:
    """Each past run and the candidate against the minimum, with what each would have reached from a cold cache."""
    plot, axes = figure(height_in=3.4)
    numbers, last = range(1, len(runs) + 1), len(runs) + 1
    if runs:
        axes.plot(numbers, [run.totals.ratio for run in runs], "o", color=COLOURS[0], label="past runs")
        cold = [cold_start_ratio(run) for run in runs]
        axes.plot(numbers, cold, "_", color=GREY, markersize=11, label="from a cold cache")
    if (ratio := check.candidate.totals.ratio) is not None:
        colour = COLOURS[1] if check.report.verdict == "fail" else COLOURS[2]
        axes.plot([last], [min(ratio, 1)], "D", color=colour, markersize=8, label=f"this run, {ratio:.0%}")
    minimum = check.contract.minimum_cached_input_ratio
    axes.axhline(minimum, color="black", linestyle="--", linewidth=1, label=f"minimum, {minimum:.0%}")
    axes.set(xlim=(0.4, last + 0.6), ylim=(-0.04, 1.04), xlabel="run, oldest first")
    axes.set_title(title("Input read from the cache", check.report.simulated), loc="left")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plot.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return plot
